"""Searching for failures, for the simplest input of each, and for the range that has none."""
