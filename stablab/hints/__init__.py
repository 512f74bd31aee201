"""What a function's annotations, docstring and names say of its parameters. Nothing is called."""
