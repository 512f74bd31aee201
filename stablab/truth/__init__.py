"""Exact values of a graph, by enclosures at rising precision."""
