"""Figures. Importing these modules imports matplotlib, so results do it only when asked."""
