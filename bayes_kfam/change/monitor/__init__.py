"""The monitor of a live stream."""
