"""Recorded calls: how their values are encoded, and the files that hold them."""
