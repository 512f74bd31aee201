"""Every value of a format, and resuming from a checkpoint."""

import os
import pickle
import signal
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stablab
from stablab.commands.sweep import checkpoint
from stablab.evaluation.bins import Bins
from stablab.options.studyfile import read_studies

EVERY = {"exhaustive": True, "grad": False, "jobs": 1}
SOURCE = """
import numpy as np

def softplus(x, beta=1.0):
    return np.log(1 + np.exp(beta * x))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STABLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def finite(dtype):
    """From the bit patterns, with zero once."""
    with np.errstate(invalid="ignore"):
        values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float64)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_finite_value_is_tried(dtype):
    seen = []

    def recorded(x):
        seen.append(x.astype(np.float64).ravel())
        return x

    result = stablab.sweep(recorded, reference=lambda x: x, dtype=dtype, **EVERY)
    assert result.results[0].points == len(finite(dtype))
    np.testing.assert_array_equal(np.unique(np.concatenate(seen)), finite(dtype))


def test_counts_agree_with_a_plain_loop():
    value, gradient = stablab.sweep("softplus:naive", dtype="half", exhaustive=True).results
    with np.errstate(all="ignore"):
        overflows = np.isinf(np.exp(finite(np.float16).astype(np.float16)))
    assert value.nonfinite == gradient.nonfinite == overflows.sum() - value.excluded
    assert value.excluded < 25  # within the slack of the largest float16
    assert value.witness.inputs["x"] == finite(np.float16)[overflows][0]


@pytest.mark.parametrize("bad", [1.0, 1 + 65536 * 2.0**-23, 1 + 12345 * 2.0**-23, 1.03125])
def test_one_wrong_float32_is_found(bad):
    def nearly_exp(x):
        return np.where(x == np.float32(bad), 0, np.exp(x))

    (row,) = stablab.sweep(
        nearly_exp, reference=np.exp, dtype="float32", range={"x": (1, 1.03125)}, **EVERY
    ).results
    assert (row.points, row.verdict, row.witness.inputs["x"]) == (2**18 + 1, "unstable", bad)


def test_default_formats_are_those_that_take_seconds():
    wide = stablab.sweep("exp:direct", **EVERY)
    assert [row.dtype for row in wide.results] == ["float16", "bfloat16"]
    assert f"{2 * (255 * 2**23 - 1) + 1:,} values" in wide.notes[0]
    narrow = stablab.sweep("exp:direct", range={"x": (1, 1.001)}, **EVERY)
    assert [row.points for row in narrow.results] == [2, 1, int(0.001 * 2**23) + 1]


def test_scalar_code_and_fixed_arguments():
    def scalar(x):
        return x * x if x > 1.5 else x

    options = {"dtype": "float16", "range": {"x": (1, 2)}, **EVERY}
    assert stablab.sweep(scalar, **options).results[0].points == 1025
    (row,) = stablab.sweep(lambda x, y: x * y, at={"y": 60000}, **options).results
    assert row.excluded == sum((1 + n / 1024) * 60000 >= 65520 for n in range(1025))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("exp", {"dtype": "float16,float64"}, "float64 has too many values"),
        ("exp", {"samples": 10}, "does not go with --samples"),
        ("exp", {"data": {"x": [1.0]}}, "does not go with --data"),
        ("exp", {"at": {"x": 1}}, "none left to vary"),
        ("softmax:naive", {}, "needs an elementwise function"),
        (lambda x: np.sum(x), {}, "needs an elementwise function"),
        (lambda x: x * np.arange(8, dtype=x.dtype), {}, "needs an elementwise function"),
        (lambda x, y: x + y, {}, "has x and y"),
        (lambda n: n * 0.5, {"integer": "n"}, "n holds integers"),
    ],
)
def test_what_cannot_be_exhausted_is_refused(target, options, message):
    with pytest.raises(stablab.StablabError, match=message):
        stablab.sweep(target, **{"dtype": "float16", **EVERY, **options})


def test_it_is_a_study_key(tmp_path):
    file = tmp_path / "studies.toml"
    file.write_text('[[study]]\ntarget = "exp"\nexhaustive = true\njobs = 2\n')
    assert read_studies([file])[0].options == {"exhaustive": True, "jobs": 2}


def run(target, stop_at=2.0, **options):
    """The result and the share that it started from; interrupted once `stop_at` is done."""
    shares = []

    def progress(done, what):
        shares.append(done)
        if done >= stop_at:
            raise KeyboardInterrupt

    try:
        result = stablab.sweep(target, progress=progress, **{"dtype": "half", **EVERY, **options})
    except KeyboardInterrupt:
        return None, shares[0]
    return result.to_dict(), shares[0]


@pytest.fixture
def target(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return f"{tmp_path / 'mine.py'}:softplus"


def test_a_resumed_run_is_identical(target, cache):
    options = {"grad": True, "dtype": "float16,bfloat16", "set": {"beta": 2.0}}
    whole, _ = run(target, **options)
    run(target, 0.2, **options)
    assert 0.2 <= run(target, 0.7, **options)[1] < 0.3
    resumed, start = run(target, **options)
    assert start >= 0.7
    assert resumed == whole
    assert not list(cache.iterdir())


def test_a_checkpoint_is_for_one_source_options_and_version(target, tmp_path, monkeypatch):
    run(target, 0.4)
    for options in ({"set": {"beta": 2.0}}, {"grad": True}, {"range": {"x": (-6e4, 6e4)}}):
        assert run(target, 0, **options)[1] == 0
    with monkeypatch.context() as patch:
        patch.setattr("stablab.evaluation.evaluators.VERSION", "99")
        assert run(target, 0)[1] == 0
    (tmp_path / "mine.py").write_text(SOURCE + "# a remark\n")
    assert run(target, 0)[1] == 0
    (tmp_path / "mine.py").write_text(SOURCE)
    assert run(target, 0, jobs=2)[1] > 0.4


def test_a_checkpoint_is_for_one_closure():
    def clipped_at(limit):
        return lambda x: np.minimum(x, limit)

    run(clipped_at(100.0), 0.4)
    assert run(clipped_at(200.0), 0)[1] == 0
    assert run(clipped_at(100.0), 0)[1] > 0.4


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-9], lambda raw: raw[:-20] + bytes(20), pickle.dumps]
)
def test_a_damaged_checkpoint_is_ignored(target, cache, damage):
    run(target, 0.4)
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert run(target, 0)[1] == 0


def test_a_run_goes_on_where_it_cannot_be_saved(target, cache, monkeypatch):
    cache.write_text("a file, not a folder")
    monkeypatch.setattr(checkpoint, "SAVE_EVERY", 0)
    told = []
    result = stablab.sweep(target, dtype="half", progress=lambda _, x: told.append(x), **EVERY)
    assert result.results[0].points == 63487
    assert "cannot write" in told[-1]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_killed_run_resumes(target, cache):
    script = (
        "import sys, time, stablab, stablab.commands.sweep.checkpoint as c; c.SAVE_EVERY = 0\n"
        f"stablab.sweep(sys.argv[1], dtype='half', **{EVERY}, "
        "progress=lambda done, _: done and time.sleep(60))"
    )
    with subprocess.Popen([sys.executable, "-c", script, target]) as process:
        while process.poll() is None and not list(cache.glob("[!.]*")):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, start = run(target)
    assert start > 0
    assert resumed["results"] == run(target)[0]["results"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 99), st.sampled_from([0, 5, 300, 20000]), st.floats(0, 1), st.booleans())
def test_bins_are_the_same_however_points_are_ordered_or_split(seed, count, share, in_order):
    rng = np.random.default_rng(seed)
    x = np.round(rng.normal(size=count), 1) * 10.0 ** rng.integers(-3, 4, count)
    x = np.sort(x) if in_order else x
    y = np.where(rng.random(count) < 0.3, np.nan, rng.random(count))

    def binned(part):
        return Bins.of(x[part], 0, {"count": None, "least x": x[part], "greatest y": y[part]})

    cut = int(share * count)
    bins = binned(slice(cut)) + binned(slice(cut, None))
    octaves = np.sign(x) * (np.frexp(x)[1] + 100)
    members = [octaves == octave for octave in np.unique(octaves)]
    np.testing.assert_array_equal(bins["count"], [m.sum() for m in members])
    np.testing.assert_array_equal(bins["least x"], [x[m].min() for m in members])
    np.testing.assert_array_equal(bins["greatest y"], [np.fmax.reduce(y[m]) for m in members])
