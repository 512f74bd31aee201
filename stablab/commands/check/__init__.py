"""The gate: whether a study passes, by itself, beside another target or against a baseline."""
