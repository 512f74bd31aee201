"""Real calls that loop, change the processor's mode, or are not what their trace says."""

import json
import shutil
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from checks import FAULTS, assert_exact, row_of

import stablab
from stablab import StablabError
from stablab.formats import BFLOAT16
from stablab.graph import build
from stablab.tracing import loops
from stablab.tracing.numpy import dispatch
from stablab.tracing.numpy.values import concrete, lift, wrap

NEWTON = f"{FAULTS}/loops.py:newton_sqrt"


def command(*words, folder):
    line = [sys.executable, "-m", "stablab", *words, "--json"]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=240)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_loop_that_needs_positive_inputs():
    result = stablab.evaluate(NEWTON, at={"x": 2}, dtype="float32")
    third = Fraction(577, 408)  # 2, 3/2, 17/12, 577/408
    assert_exact(row_of(result).witness.exact, [float(third)], "float32")
    assert stablab.sweep(NEWTON, range={"x": (1, 100)}, dtype="f32", samples=64).verdict == "stable"


def test_a_loop_that_ends_only_by_rounding_is_refused_by_its_line():
    with pytest.raises(StablabError, match=r"the loop at loops\.py:10 .*--reference"):
        stablab.evaluate(f"{FAULTS}/loops.py:series_exp", at={"x": 1}, dtype="float32")
    judged = stablab.evaluate(
        f"{FAULTS}/loops.py:series_exp", at={"x": 1}, dtype="float32", reference="exp"
    )
    assert row_of(judged).verdict == "stable"


def test_a_loop_that_never_ends_in_a_format_is_stopped(monkeypatch):
    """Some numbers are the square of no bfloat16, and neighbours are 0.4% apart."""
    monkeypatch.setattr(loops, "MAX_LOOP_SECONDS", 0.2)

    def newton(x):
        y = x
        while abs(y * y - x) > 1e-3 * x:
            y = (y + x / y) / x.dtype.type(2)
        return y

    steps = 1 + np.arange(128) / 128
    stuck = np.setdiff1d(2 * steps, BFLOAT16.round(steps**2))[0]
    with pytest.raises(StablabError, match=r"does not return in bfloat16: the loop at test_real"):
        stablab.evaluate(newton, at={"x": stuck}, dtype="bfloat16")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_openmp_in_a_users_kernel(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    shutil.copy(FAULTS / "openmp.py", tmp_path)
    build = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", FAULTS / "openmp.c", "-o", "openmp.so"]
    if subprocess.run([*build, "-lm"], cwd=tmp_path).returncode:
        pytest.skip("needs OpenMP")
    words = "sweep openmp.py:softplus --reference softplus --dtype float16,float32 --samples 64"
    code, result = command(*words.split(), folder=tmp_path)
    assert (code, [row["verdict"] for row in result["results"]]) == (0, ["stable"] * 2)


def test_flushed_subnormals_are_the_functions_and_not_the_truths(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "flush.py").write_text(
        "import torch\ntorch.set_flush_denormal(True)\ndef half(x): return torch.mul(x, 0.5)"
    )
    words = "sweep flush.py:half --dtype float64 --range x=-3e-308:3e-308 --samples 64"
    code, result = command(*words.split(), folder=tmp_path)
    row = result["results"][0]
    (x,), (computed,) = np.ravel(row["witness"]["inputs"]["x"]), row["witness"]["computed"]
    assert (code, row["verdict"], computed) == (0, "stable", 0) and x != 0
    assert Fraction(row["witness"]["exact"][0]) / Fraction(x) == pytest.approx(0.5)


def test_the_callers_mode_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    torch.set_flush_denormal(True)
    try:
        row = row_of(stablab.evaluate(lambda x: x * 0.5, at={"x": 2.0**-1022}, dtype="float64"))
        flushes = np.float64(2.0**-1022) / 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert flushes and row.witness.computed == [0]
    assert float(row.witness.exact[0]) == np.ldexp(1.0, -1023)


def test_a_witness_that_needs_its_batch_is_the_batch():
    lazy, options = f"{FAULTS}/softplus.py:lazy", {"dtype": "float32", "grad": False}
    row = row_of(stablab.sweep(lazy, **options))
    again = row_of(stablab.evaluate(lazy, at=row.witness.inputs, **options))
    assert row.verdict == again.verdict == "unstable"


def test_a_rare_effect_of_the_batch_gives_no_false_witness():
    def spoiled(x):
        return x * (3 if type(x) is np.ndarray and x.size > 600 else 1)

    assert stablab.sweep(spoiled, dtype="float32", samples=1024, grad=False).verdict == "stable"


@pytest.mark.parametrize("threshold", [20, 7000.5])
def test_a_trace_that_differs_beyond_a_threshold_is_refused_by_its_step(threshold, monkeypatch):
    def misread(function, condition, chosen, other):
        real = function(*concrete([condition, chosen, other]))
        return wrap(build.where(lift(condition), lift(chosen), 1.0), real)

    def capped(x):
        return np.where(x < threshold, np.tanh(x), 0) * 2

    monkeypatch.setitem(dispatch.HANDLERS, "np.where", misread)
    with pytest.raises(StablabError, match=r"does not reproduce .* np\.where at test_real_calls"):
        stablab.sweep(capped, dtype="float16", samples=8, range={"x": (0, threshold * 1.01)})


def test_an_explicit_float32_is_judged_as_float32_and_the_rest_as_float64():
    def both(x):
        return np.exp(x.astype(np.float32)).astype(x.dtype), (1e9 + x) - 1e9

    result = stablab.evaluate(both, at={"x": 0.1}, dtype="float64", grad=False)
    cast, cancelled = result.results
    error = abs(float(np.exp(np.float32(0.1))) - np.exp(0.1)) / np.spacing(np.float32(1.1))
    assert (cast.verdict, cast.max_ulp) == ("stable", pytest.approx(error, abs=0.02))
    assert cancelled.verdict == "unstable" and "judged by float32's" in result.notes[0]


def test_a_cast_to_float32_excuses_no_overflow_and_a_default_buffer_is_no_cast():
    torch = pytest.importorskip("torch")

    def buffered(x):
        out = torch.zeros(x.shape)
        out[...] = x / 3
        return out.to(x.dtype)

    def softplus(x):
        return torch.log1p(x.float().exp())

    options = {"at": {"x": [100.1]}, "dtype": "float64", "grad": False}
    assert {stablab.evaluate(f, **options).verdict for f in (buffered, softplus)} == {"unstable"}


def test_one_samples_infinity_does_not_spoil_a_convolution_of_another():
    jnp = pytest.importorskip("jax.numpy")
    data = {"v": [[0.25, 0.5, 1, 3], [-np.inf, 0, 1, 1]], "w": np.ones((2, 4))}
    result = stablab.sweep(lambda v, w: jnp.convolve(v, w), data=data, dtype="f32", grad=False)
    assert (result.verdict, result.results[0].nonfinite) == ("stable", 0)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_jax_witness_is_that_of_a_plain_call(seed):
    jnp = pytest.importorskip("jax.numpy")

    def variance(x):
        return jnp.mean(x * x) - jnp.mean(x) ** 2

    row = row_of(stablab.sweep(variance, dtype="float32", seed=seed, grad=False, samples=190))
    plain = variance(jnp.asarray(row.witness.inputs["x"], "float32"))
    assert (row.verdict, row.witness.computed) == ("unstable", [float(plain)])


def test_a_function_that_returns_a_scalar_for_one_element():
    """As optax's dice loss does."""
    jnp = pytest.importorskip("jax.numpy")

    def squeezed(x):
        return jnp.squeeze(1 - 1 / (1 + x * x))

    row = row_of(stablab.sweep(squeezed, dtype="float32", samples=64))
    (x,) = np.ravel(row.witness.inputs["x"])
    assert_exact(row.witness.exact, [x * x / (1 + x * x)], "float32")
