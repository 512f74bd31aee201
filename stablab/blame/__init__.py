"""Which step of a function is at fault, and what kind of failure it is."""
