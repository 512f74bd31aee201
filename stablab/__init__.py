"""A numerical-stability lab: find overflow, cancellation and NaN gradients before a run does."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stablab.errors import StablabError
from stablab.fenv import ieee_mode
from stablab.version import VERSION as __version__

if TYPE_CHECKING:
    from stablab.api import (
        audit,
        compare,
        evaluate,
        explain,
        fix,
        hunt,
        keep_in_float32,
        record,
        scan,
        sweep,
    )
    from stablab.results.audit import Audit
    from stablab.results.result import Result
    from stablab.testing import assert_stable

# Imported on first use, so that `stablab --help` need not load NumPy.
_HOMES = {
    "audit": "api",
    "keep_in_float32": "api",
    "compare": "api",
    "evaluate": "api",
    "explain": "api",
    "fix": "api",
    "hunt": "api",
    "record": "api",
    "scan": "api",
    "sweep": "api",
    "Audit": "results.audit",
    "Result": "results.result",
    "assert_stable": "testing",
}

__all__ = [
    "Audit",
    "Result",
    "StablabError",
    "__version__",
    "assert_stable",
    "audit",
    "compare",
    "evaluate",
    "explain",
    "fix",
    "hunt",
    "keep_in_float32",
    "record",
    "scan",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stablab' has no attribute {name!r}")
    with ieee_mode():  # modules work out subnormal constants as they load
        return getattr(import_module(f"stablab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
