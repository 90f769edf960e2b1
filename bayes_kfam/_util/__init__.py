"""Helpers that know nothing of models: arrays, arguments, memory and parallel work."""
