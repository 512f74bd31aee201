"""The library versions on which the test suite passes."""

import logging
from collections.abc import Mapping
from functools import cache

# Tracing leans on these libraries' internals, which change between minor releases.
LIBRARIES = {"numpy": ("2.4",), "torch": ("2.13",), "jax": ("0.10",)}


def note_untested(environment: Mapping[str, str]) -> None:
    """Log a line for each untested library that a result used, once in a process."""
    for library, tested in LIBRARIES.items():
        version = environment.get(library)
        if version and ".".join(version.split(".")[:2]) not in tested:
            _note(library, version)


@cache
def _note(library: str, version: str) -> None:
    tested = ", ".join(LIBRARIES[library])
    logging.getLogger("stablab").warning(
        "note: stablab is tested with %s %s, and this is %s", library, tested, version
    )
