"""Nouns that agree with their counts."""


def counted(count: int, noun: str) -> str:
    """A phrase such as "1 input" or "4,096 inputs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
