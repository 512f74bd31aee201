import math
import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stablab.errors import StablabError
from stablab.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    Format,
    convert,
    format_named,
    format_of,
)

each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
finite = st.floats(allow_nan=False, allow_infinity=False)


def spacing(x, fmt):
    exponent = max(math.frexp(x)[1] - 1 if x else -math.inf, 1 - fmt.max_exponent)
    return Fraction(2) ** (exponent + 1 - fmt.precision)


def rounded(x, fmt):
    nearest = round(Fraction(x) / spacing(x, fmt)) * spacing(x, fmt)  # Fraction ties to even
    return math.copysign(math.inf if abs(nearest) >= 2 ** (fmt.max_exponent + 1) else nearest, x)


def members(fmt, count=300):
    last = int(fmt.ordinal(fmt.max))
    drawn = np.random.default_rng(0).integers(-last, last, count)
    return fmt.at_ordinal([*drawn, -last, -1, 0, 1, 2 ** (fmt.precision - 1), last])


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16, FLOAT32], ids=lambda fmt: fmt.name)
def test_rounding_is_done_once(fmt):
    halfway = members(fmt) + np.copysign(fmt.ulp(members(fmt)) / 2, members(fmt))
    x = np.concatenate([halfway, *(np.nextafter(halfway, end) for end in (-np.inf, np.inf))])
    expected = [rounded(value, fmt) for value in x]
    assert fmt.round(x).tolist() == expected
    assert fmt.cast(x).astype(float).tolist() == expected
    assert convert(x, fmt.dtype).astype(float).tolist() == expected


@each_format
@quick
@given(x=finite)
def test_rounding_and_ulps_match_rational_arithmetic(fmt, x):
    assert fmt.round(x) == rounded(x, fmt)
    assert Fraction(float(fmt.ulp(x))) == spacing(x, fmt)


@each_format
def test_rounding_keeps_what_is_not_finite_and_the_sign_of_zero(fmt):
    np.testing.assert_array_equal(fmt.round([np.inf, -np.inf, np.nan]), [np.inf, -np.inf, np.nan])
    assert np.signbit(fmt.round(-0.0))


@each_format
def test_limits_match_the_library(fmt):
    import ml_dtypes

    info = ml_dtypes.finfo(fmt.dtype)
    for name in ("eps", "max", "smallest_normal", "smallest_subnormal"):
        assert getattr(fmt, name) == float(getattr(info, name))


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16], ids=lambda fmt: fmt.name)
def test_ordinals_count_every_value_in_order(fmt):
    with np.errstate(invalid="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(fmt.dtype).astype(float)
    every = np.unique(every[np.isfinite(every)])
    positions = np.arange(len(every)) - len(every) // 2
    np.testing.assert_array_equal(fmt.ordinal(every), positions)
    np.testing.assert_array_equal(fmt.at_ordinal(positions), every)


@each_format
def test_steps_reach_neighbours_and_stop_at_the_ends(fmt):
    x = members(fmt)
    for direction in (-1, 1):
        toward = fmt.cast(np.full(len(x), direction * fmt.max))
        np.testing.assert_array_equal(
            fmt.step(x, direction), np.nextafter(fmt.cast(x), toward).astype(float)
        )
    np.testing.assert_array_equal(fmt.step([np.inf, np.nan], -3), [np.inf, np.nan])
    assert fmt.step([fmt.max, -fmt.max], [2**62, -(2**62)]).tolist() == [fmt.max, -fmt.max]


@quick
@given(
    ends=st.lists(
        st.floats(-7e4, 7e4) | st.floats(-1e-6, 1e-6) | st.floats(allow_nan=False),
        min_size=2,
        max_size=2,
    )
)
def test_inside_finds_the_first_and_last_value(ends):
    every = FLOAT16.at_ordinal(np.arange(-0x7BFF, 0x7C00))
    held = every[(every >= ends[0]) & (every <= ends[1])]
    assert FLOAT16.inside(*ends) == ((held[0], held[-1]) if len(held) else None)


def test_inside_at_the_edges():
    assert FLOAT16.inside(1.0001, 1.0002) is None
    assert FLOAT16.inside(1e5, np.inf) is None
    assert FLOAT64.inside(-np.inf, np.inf) == (-FLOAT64.max, FLOAT64.max)


@each_format
def test_shortest_decimals_read_back(fmt):
    assert all(fmt.round(float(fmt.shortest(x))) == x for x in members(fmt))
    assert fmt.shortest(float(fmt.round(0.1))) == "0.1"
    assert [fmt.shortest(x) for x in (2048.0, -np.inf, np.nan)] == ["2048", "-inf", "nan"]


def test_shortest_decimals_are_as_short_as_numpy_finds():
    for x in members(FLOAT32):
        if not (x == int(x) and abs(x) < 1e6):
            assert float(FLOAT32.shortest(x)) == float(str(np.float32(x)))


def test_names():
    assert [format_named(n) for n in ("bf16", " Half", "torch.float32")] == [
        BFLOAT16,
        FLOAT16,
        FLOAT32,
    ]
    assert (format_of(np.float64), format_of(np.int32)) == (FLOAT64, None)
    with pytest.raises(StablabError, match="float16"):
        format_named("flaot16")


E4M3 = Format("float8_e4m3fn", 8, 4, 448.0, 2.0**-6, seed=99, has_infinity=False)


def test_a_format_need_not_be_ieee():
    """Every value and every midpoint of E4M3, against ml_dtypes."""
    values = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(float)
    assert E4M3.at_ordinal(np.arange(127)).tolist() == values.tolist()
    assert E4M3.ulp(values[:-1]).tolist() == np.diff(values).tolist()
    tried = np.concatenate([values, (values[1:] + values[:-1]) / 2, [464, 465, -1e3]])
    expected = tried.astype(ml_dtypes.float8_e4m3fn).astype(float)
    np.testing.assert_array_equal(E4M3.round(tried), expected)


def test_a_new_format_is_one_record():
    """In a process of its own, since the lookups of formats are cached."""
    script = (
        "import stablab, stablab.formats as f\n"
        "new = f.Format('float8_e4m3fnuz', 8, 4, 240.0, 2.0**-7, seed=4, has_infinity=False)\n"
        "f.FORMATS[new.name] = new\n"
        "square = lambda x: x * x / x\n"
        "options = dict(dtype=new.name, range={'x': (1, 99)}, exhaustive=True)\n"
        "row = stablab.sweep(square, **options).results[0]\n"
        "print(row.verdict, row.witness.inputs['x'], row.witness.computed)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout == "unstable 16.0 ['nan']\n", printed.stderr  # 16² is above 240
