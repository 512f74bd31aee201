"""A result, for people: terminal, plots and files."""
