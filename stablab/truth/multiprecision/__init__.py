"""The last rung: intervals on mpmath's raw numbers, at any precision."""
