"""Rewriting a function so that it is stable, and verifying the result."""
