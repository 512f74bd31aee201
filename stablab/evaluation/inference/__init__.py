"""Working out the shapes, domains and settings that a study does not state."""
