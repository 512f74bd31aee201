"""`eval`, `sweep` and `compare`: evaluating every chunk of a study's inputs."""
