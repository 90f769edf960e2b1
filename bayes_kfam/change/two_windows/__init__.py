"""The test of two windows."""
