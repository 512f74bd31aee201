"""The graph that a function is traced into, and its transformations."""
