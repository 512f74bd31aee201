"""Getting a sweep's chunks measured: here, by workers or from a checkpoint."""
