"""The search of a series for changes at unknown positions."""
