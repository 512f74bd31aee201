"""One adapter for each framework: call, differentiate, trace."""
