"""Finds out which rank has stalled or died, and where."""
