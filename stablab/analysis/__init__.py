"""Measuring a function against the truth, and judging what is found."""
