"""Solvers and samplers. They see a `Problem`, and never ask which family it has."""
