"""A numerical-stability lab."""
