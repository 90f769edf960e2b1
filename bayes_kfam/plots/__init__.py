"""Figures of arrays. They know no result class, and import matplotlib only when they draw."""
