"""Running work in other processes: one at a time in isolation, or many in a pool."""
