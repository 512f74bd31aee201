"""What a command found: the result documents, as typed and versioned values."""
