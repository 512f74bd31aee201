"""Where inputs come from: families of hard cases, and users' files."""
