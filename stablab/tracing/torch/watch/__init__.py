"""Watching a whole model run: every operation, forward and backward, beside its float64 shadow."""
