"""A rung that recognises equal values, which no enclosure of inexact numbers can.

Beside its enclosure, each value carries a fingerprint: the same expression, evaluated modulo a
prime. Arithmetic is that of the field, and every other function is a hash of its operands
(Gonnet's signature functions). Two values whose enclosures overlap and whose fingerprints agree
are taken to be equal. Unequal values agree with a probability of about 2⁻⁵⁰.
"""

import zlib
from collections.abc import Callable
from functools import cache, partial, reduce

import numpy as np

from stablab.formats import Array, Format
from stablab.truth.enclosure import choose
from stablab.truth.rung import WHOLE_ARRAYS, Parts, Rung

# A safe prime, so that no two powers of 2 in reach agree; below 2⁵⁰, as `_product` needs.
PRIME = 985_174_764_169_199
_UNKNOWN = -1
_LEAST_EXPONENT, _GREATEST_EXPONENT = -1073, 1024  # of `np.frexp`
_EVEN, _ODD = {"abs", "cos", "i0e"}, {"sin", "atan", "tanh", "erf", "erfinv", "i1e"}


def _product(a: Array, b: Array) -> Array:
    """The quotient in float64 is off by one at most, so the wrapped difference is exact."""
    quotient = (a.astype(np.float64) * b / PRIME).astype(np.int64)
    return (a * b - quotient * PRIME) % PRIME


def _inverse(a: Array) -> Array:
    """By Fermat's little theorem."""
    result = a
    for bit in f"{PRIME - 2:b}"[1:]:
        result = _product(result, result)
        if bit == "1":
            result = _product(result, a)
    return result


@cache
def _powers_of_two() -> Array:
    return np.array([pow(2, n - 53, PRIME) for n in range(_LEAST_EXPONENT, _GREATEST_EXPONENT + 1)])


def _of_floats(values: Array) -> Array:
    fraction, exponent = np.frexp(values)
    whole = (fraction * 2.0**53).astype(np.int64)
    return _product(whole % PRIME, _powers_of_two()[exponent - _LEAST_EXPONENT])


def _hash(name: str, *operands: Array) -> Array:
    state = np.array([zlib.crc32(name.encode())], np.uint64)
    for operand in operands:  # SplitMix64's mixing function
        state = state + operand.astype(np.uint64)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return (state % np.uint64(PRIME)).astype(np.int64)


_FIELD: dict[str, Callable[..., Array]] = {
    "add": lambda a, b: (a + b) % PRIME,
    "sub": lambda a, b: (a - b) % PRIME,
    "neg": lambda a: -a % PRIME,
    "mul": _product,
    "square": lambda a: _product(a, a),
    "div": lambda a, b: _product(a, _inverse(b)),
}


def _fingerprint(op: str, operands: list[Array], params: dict[str, int]) -> Array:
    if op in _FIELD:
        return _FIELD[op](*operands)
    if op in _EVEN | _ODD:
        even = _hash(op, _product(operands[0], operands[0]))
        return even if op in _EVEN else _product(operands[0], even)
    return _hash(f"{op}{params}", *operands)


def gram(a: Array) -> Array:
    """The fingerprints of AᵀA, from those of matrices as (rows, columns, points)."""
    products = reduce(_FIELD["add"], _product(a[:, :, None], a[:, None]))
    return np.where((a == _UNKNOWN).any(axis=(0, 1)), _UNKNOWN, products)


def spectrum(a: Array) -> tuple[Array, Array]:
    """How many eigenvalues of each symmetric matrix are zero, and how many are distinct; or −1.

    The second is the rank of v, A·v, A²·v, … for a vector v in general position.
    """
    powers = [_hash("vector", np.indices(a.shape[1:])[0])]
    for _ in range(1, len(a)):
        powers.append(reduce(_FIELD["add"], _product(a, powers[-1][:, None])))
    known = (a != _UNKNOWN).all(axis=(0, 1))
    return np.where(known, len(a) - _rank(a), -1), np.where(known, _rank(np.array(powers)), -1)


def _rank(a: Array) -> Array:
    """By elimination without division, which clears each pivot's own row too."""
    rank = np.zeros(a.shape[-1], np.int64)
    for _ in range(a.shape[1]):
        row = np.take_along_axis(a, a[None, :, 0].argmax(axis=1)[None], 0)
        pivot = row[:, :1]
        reduced = (_product(a[:, 1:], pivot) - _product(a[:, :1], row[:, 1:])) % PRIME
        a, rank = np.where(pivot != 0, reduced, a[:, 1:]), rank + (pivot[0, 0] != 0)
    return rank


def of_eigenpairs(a: Array, names: Array, is_zero: Array) -> Array:
    """Fingerprints for a row of eigenvalues, equal for equal `names`, above their vectors."""
    own = np.where(is_zero, 0, _hash("eigenvalue", *a.reshape(-1, a.shape[-1]), names))
    own = np.where((a == _UNKNOWN).any(axis=(0, 1)), _UNKNOWN, own)
    return np.concatenate([own[None], np.full(a.shape, _UNKNOWN)])


class Fingerprinted:
    """Another rung, with the fingerprint as one more part, at the end."""

    def __init__(self, rung: Rung) -> None:
        self.inner, self.bits = rung, rung.bits
        self._zero = self.exact(np.zeros(1))
        self.functions = {
            op: partial(self._apply, op) for op in rung.functions.keys() - WHOLE_ARRAYS
        }

    def _apply(self, op: str, *operands: Parts, **params: int) -> Parts:
        parts = self.inner.functions[op](*(x[:-1] for x in operands), **params)
        prints = [x[-1] for x in operands]
        known = reduce(np.minimum, prints) != _UNKNOWN
        found = np.where(known, _fingerprint(op, prints, params), _UNKNOWN)
        if op in ("abs", "maximum", "minimum"):  # which give an operand, if it is certain which
            first = operands[0]
            second = self._apply("neg", first) if op == "abs" else operands[1]
            below, _, above = self.order(first, second)
            loses, wins = (above, below) if op == "minimum" else (below, above)
            found = np.where(loses, np.where(wins, found, second[-1]), first[-1])
        result = (*parts, np.broadcast_to(found, parts[0].shape).copy())
        if (zero := found == 0).any():
            return choose(zero & self.inner.order(parts, self._zero[:-1])[1], self._zero, result)
        return result

    def exact(self, values: Array) -> Parts:
        return (*self.inner.exact(values), _of_floats(values))

    def pi(self) -> Parts:
        return (*self.inner.pi(), _hash("pi", np.zeros(1, np.int64)))

    def anything(self, like: Parts) -> Parts:
        return (*self.inner.anything(like[:-1]), np.full(like[-1].shape, _UNKNOWN))

    def hull(self, a: Parts, b: Parts) -> Parts:
        return (*self.inner.hull(a[:-1], b[:-1]), np.where(a[-1] == b[-1], a[-1], _UNKNOWN))

    def order(self, a: Parts, b: Parts) -> tuple[Array, Array, Array]:
        below, equal, above = self.inner.order(a[:-1], b[:-1])
        same = equal & (a[-1] == b[-1]) & (a[-1] != _UNKNOWN)
        return below & ~same, equal, above & ~same

    def centre(self, a: Parts) -> Parts:
        return (*self.inner.centre(a[:-1]), np.full(a[-1].shape, _UNKNOWN))

    def keys(self, a: Parts) -> Array:
        """Equal values get one key, though their enclosures differ, so a sort keeps their order."""
        keys, prints = self.inner.keys(a[:-1]), a[-1].ravel()
        _, first, same = np.unique(prints, return_index=True, return_inverse=True)
        return np.where(a[-1] == _UNKNOWN, keys, keys.ravel()[first[same]].reshape(keys.shape))

    def measure(self, a: Parts, fmt: Format) -> tuple[Array, Array, Array]:
        return self.inner.measure(a[:-1], fmt)
