"""The steps of SciPy and scikit-learn that their source does not show."""

from typing import Any

import numpy as np

from stablab.graph import build as b
from stablab.graph.node import REAL, Node, apply
from stablab.tracing.numpy.dispatch import Function, handles, rule, writable
from stablab.tracing.numpy.elementwise import ufunc_handler
from stablab.tracing.numpy.patching import on_entry
from stablab.tracing.numpy.values import concrete, lift, wrap

_NEAR_A_HALF = 0.5001  # a half itself is met exactly, where no precision decides a comparison


class _SplitByCdf:
    """A distribution whose "median" only tells on which side of the middle `x` lies."""

    def __init__(self, distribution: Any, x: Any) -> None:
        self._distribution, self._x = distribution, x

    def __getattr__(self, name: str) -> Any:
        return getattr(self._distribution, name)

    def _ppf(self, half: float, *shapes: Any) -> Any:
        return np.where(self._cdf(self._x, *shapes) < _NEAR_A_HALF, np.inf, -np.inf)


@on_entry("scipy.stats._distn_infrastructure", "rv_continuous._logcdf rv_continuous._logsf")
def _without_the_median(variables: dict[str, Any]) -> None:
    """The median, which rarely has a formula, only chooses between log(cdf) and log1p(−sf)."""
    variables["self"] = _SplitByCdf(variables["self"], variables["x"])


def _log_gauss_mass(low: Node, high: Node) -> Node:
    """log(Φ(high) − Φ(low)). SciPy asks which of three cases occur, and each answer is a path."""
    is_right = apply("lt", 0, low, at_point=True)
    first, last = (
        apply("log_ndtr", b.where(is_right, -mirror, own))
        for own, mirror in ((low, high), (high, low))
    )
    return last + b.log1p(-b.exp(first - last))


handles("_log_gauss_mass", "scipy.stats._continuous_distns.")(ufunc_handler(_log_gauss_mass))


@handles("cy_isfinite", "sklearn.utils._isfinite.")
def _is_finite(function: Function, a: Any, allow_nan: bool = False) -> Any:
    found = [value for value, test in ((np.nan, np.isnan), (np.inf, np.isinf)) if test(a).any()]
    return function(np.array(found, float), allow_nan)


@handles("_chi2_kernel_fast", "sklearn.metrics._pairwise_fast.")
def _chi2_kernel(function: Function, X: Any, Y: Any, result: Any) -> None:
    value = np.empty_like(writable(result).value)
    function(concrete(X), concrete(Y), value)
    x, y = b.expand_dims(lift(X), 1), lift(Y)
    empty = b.eq(x + y, 0)
    terms = b.where(empty, 0, b.square(x - y) / b.where(empty, 1, x + y))
    result[...] = wrap(-b.reduce("sum", terms, -1), value)


@rule("haversine_distances", "sklearn.metrics.pairwise.")
def _haversine(result: Any, X: Any, Y: Any = None) -> Node:
    x, y = b.expand_dims(lift(X, REAL), 1), lift(X if Y is None else Y, REAL)
    across, along = (b.index(b.square(b.sin((x - y) / 2)), (..., n)) for n in (0, 1))
    cosines = b.cos(b.index(x, (..., 0))) * b.cos(b.index(y, (..., 0)))
    return 2 * apply("asin", b.sqrt(across + cosines * along))
