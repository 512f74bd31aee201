"""Evaluating targets against their exact values: the part that every command shares."""
