"""The second rung: vectorised balls of about 106 bits, with every error bound derived."""
