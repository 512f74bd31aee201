"""PyTorch and JAX functions from end to end, as their users write them."""

import cProfile
import ctypes
import json
import shutil
import subprocess
import sys
from functools import partial

import mpmath
import numpy as np
import pytest
from checks import TESTS, assert_exact, at_least, row_of

import stablab
from stablab.errors import StablabError
from stablab.formats import FORMATS

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
jnp, F = jax.numpy, torch.nn.functional

CASES = json.loads((TESTS / "bugs" / "cases.json").read_text())
each_bug = pytest.mark.parametrize(
    "case", [c for c in CASES if c["framework"] != "numpy"], ids=lambda case: case["name"]
)


def measured(command, case, function, **options):
    target = f"{TESTS / 'bugs' / case['name']}.py:{function}"
    result = command(target, dtype=case["dtype"], grad=bool(case["wrt"]), **options)
    assert case["framework"] in result.environment
    return row_of(result, case["quantity"], wrt=case["wrt"])


def swept(case, function, **options):
    options |= {"range": case["ranges"], "shape": case["shapes"]}
    return measured(stablab.sweep, case, function, **options)


@each_bug
def test_a_reported_bug_has_its_exact_values_and_verdict(case):
    row = measured(stablab.evaluate, case, "bad", at=case["inputs"])
    assert_exact(row.witness.exact, case["exact"], case["dtype"])
    assert at_least(row.verdict, case["verdict"])
    assert row.blame[0].line in case["culprit_lines"]


@each_bug
def test_a_sweep_flags_a_bug_and_passes_its_correction(case):
    assert at_least(swept(case, "bad").verdict, case["verdict"])
    good = swept(case, "good", samples=400)
    assert good.verdict in ("stable", "inaccurate"), good.reproduce


@pytest.mark.parametrize(("x", "verdict"), [(2.2e-38, "inaccurate"), (1.0, "stable")])
def test_a_step_that_xla_flushes_is_reported_but_is_not_unstable(x, verdict):
    result = stablab.evaluate(lambda x: jnp.log1p(x / 2) * 2, at={"x": x}, dtype="float32")
    assert row_of(result).verdict == verdict


def test_a_flush_that_is_magnified_is_still_unstable():
    result = stablab.evaluate(lambda x: jnp.log1p(x / 2) * 1e30, at={"x": 2e-38}, dtype="float32")
    assert row_of(result).verdict == "unstable"


@pytest.mark.parametrize("dtype", FORMATS)
def test_one_formula_has_one_truth_in_every_framework(dtype):
    def formula(xp, x):
        return xp.log(1 + xp.exp(0.999 * x)) / (x * x + 1e-12)

    at = [0.375, -(2.0**-7), 11.5]
    with mpmath.workdps(60):
        values = [formula(mpmath, mpmath.mpf(x)) for x in at]
        slopes = [mpmath.diff(partial(formula, mpmath), x) for x in at]
    for xp in (np, torch, jnp):
        result = stablab.evaluate(partial(formula, xp), at={"x": at}, dtype=dtype)
        assert_exact(row_of(result).witness.exact, values, dtype)
        assert_exact(row_of(result, "gradient").witness.exact, slopes, dtype)
        assert float(row_of(result).witness.exact[1]) == pytest.approx(float(values[1]), rel=1e-14)


def naive_softplus(x, beta):
    return (1 + (beta * x).exp()).log()


class NaiveSoftplus(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return naive_softplus(x, self.beta)


@pytest.mark.parametrize(
    "target",
    [
        lambda x: naive_softplus(x, 1),
        partial(naive_softplus, beta=1),
        NaiveSoftplus(),
        NaiveSoftplus,
        jax.jit(lambda x: jnp.log(1 + jnp.exp(x))),
    ],
    ids=["lambda", "partial", "module", "class", "jit"],
)
def test_any_callable_is_a_target(target):
    row = row_of(stablab.evaluate(target, at={"x": 12}, dtype="float16"))
    assert (row.verdict, row.witness.computed) == ("unstable", ["inf"])
    assert_exact(row.witness.exact, ["12.000006144193477733"], "float16")
    assert row.blame[0].file.endswith("test_frameworks.py")


def test_a_class_that_takes_no_guessed_arguments_asks_for_them():
    result = stablab.evaluate("torch.nn:Linear", at={"input": [1] * 20}, dtype="float32")
    assert result.settings["torch.nn:Linear"]["self"].value == "Linear(20, 30)"  # as in its example
    with pytest.raises(StablabError, match=r"nn:TransformerEncoder is a class.*Give its arguments"):
        stablab.sweep("torch.nn:TransformerEncoder")


@pytest.mark.parametrize("xp", [torch, jnp], ids=["torch", "jax"])
def test_dicts_and_tuples_give_a_row_for_each_output_in_order(xp):
    def function(x):
        return {"z": xp.exp(x), "a": (xp.tanh(x), x * 2)}

    result = stablab.evaluate(function, at={"x": 12}, dtype="float16")
    rows = [row_of(result, output=n) for n in range(3)]
    with mpmath.workdps(30):
        for row, expected in zip(rows[1:], [mpmath.tanh(12), 24], strict=True):
            assert_exact(row.witness.exact, [expected], "float16")
    assert rows[0].witness.computed == ["inf"]


def torch_sine(factor):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.sin(x)

        @staticmethod
        def backward(ctx, g):
            return g * torch.cos(*ctx.saved_tensors) * factor

    return Sine.apply


def vjp_sine(factor):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x) * factor,))
    return sine


def jvp_sine(factor):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvps(lambda dx, y, x: dx * jnp.cos(x) * factor)
    return sine


@pytest.mark.parametrize("make", [torch_sine, vjp_sine, jvp_sine])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "stable"), (1.01, "unstable")])
def test_a_custom_backward_is_judged_against_the_true_derivative(make, factor, verdict):
    result = stablab.sweep(make(factor), dtype="float32", range={"x": (-3, 3)}, samples=64)
    assert (row_of(result).verdict, row_of(result, "gradient").verdict) == ("stable", verdict)


def test_a_silently_missing_term_of_a_gradient_is_caught():
    result = stablab.evaluate(
        lambda x: torch.special.bessel_j0(x) + x, at={"x": 2}, dtype="float32"
    )
    row = row_of(result, "gradient")
    assert (row.verdict, row.witness.computed) == ("unstable", [1])
    assert_exact(row.witness.exact, [1 - mpmath.besselj(1, 2)], "float32")


def test_a_built_in_is_not_blamed_on_its_caller():
    for target in ("torch:tanh", "jax.numpy:tanh", "numpy:tanh"):
        row = row_of(stablab.evaluate(target, at={"x": 10}, dtype="float32"), "gradient")
        assert (row.kinds[0], row.blame) == ("cancellation", [])


def test_the_framework_flag_overrides_detection():
    def half(x):
        return x / 2

    computed = {
        name: row_of(stablab.evaluate(half, at={"x": 2.0**-126}, dtype="float32", framework=name))
        for name in ("numpy", "torch", "jax")
    }
    # Only XLA flushes subnormals.
    assert [row.witness.computed for row in computed.values()] == [[2.0**-127], [2.0**-127], [0]]
    assert computed["jax"].reproduce.endswith("--framework jax")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("softmax:torch", "'cuda' is not available"),
        ("softmax:jax", "no device 'cuda'"),
        ("softmax:naive", "needs a PyTorch or JAX target"),
    ],
)
def test_a_missing_device_is_a_clear_error(target, message):
    with pytest.raises(StablabError, match=message):
        stablab.sweep(target, device="cuda")


def in_a_fresh_python(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_numpy_targets_import_neither_framework():
    script = """
import sys, stablab
from stablab.cli.app import app
stablab.sweep("softmax", samples=8, dtype="float32")
stablab.sweep("softmax:scipy", samples=8, dtype="float32")
stablab.sweep(lambda x: x * x, samples=8, dtype="float32")
app(["list", "softmax"], standalone_mode=False)
print([name for name in ("torch", "jax") if name in sys.modules])
"""
    assert in_a_fresh_python(script)[-1] == "[]"


def test_a_missing_framework_names_its_extra(tmp_path):
    (tmp_path / "loss.py").write_text("import jax.numpy as jnp\nloss = jnp.tanh\n")
    script = """
import sys
sys.modules.update(torch=None, jax=None)
import stablab
from stablab.errors import StablabError
options = {"at": {"x": 1}, "dtype": "float32"}
for target in ("exp:torch", "torch.nn.functional:gelu", lambda x: x, "exp:jax", sys.argv[1]):
    try:
        stablab.evaluate(target, framework="torch", **options)
    except StablabError as error:
        print(error)
result = stablab.evaluate("exp:stable", libraries=True, grad=False, **options)
print(*result.notes, [row.target for row in result.results], sep="\\n")
"""
    *messages, targets = in_a_fresh_python(script, f"{tmp_path / 'loss.py'}:loss")
    extras = ["torch", "torch", "torch", "jax", "jax", "torch", "jax"]
    for message, extra in zip(messages, extras, strict=True):
        assert f"pip install '.[{extra}]'" in message
    assert targets == "['exp:stable', 'exp:numpy']"


KERNELS = """
#include <math.h>
void naive(const float *x, float *y, long n) {
    for (long i = 0; i < n; i++) y[i] = logf(1 + expf(x[i]));
}
void careful(const float *x, float *y, long n) {
    for (long i = 0; i < n; i++) y[i] = fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])));
}
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not (compiler := shutil.which("gcc") or shutil.which("cc")):
        pytest.skip("there is no C compiler")
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "softplus.c").write_text(KERNELS)
    command = [compiler, "-O2", "-shared", "-fPIC", "softplus.c", "-o", "softplus.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "softplus.so"))
    for kernel in (library.naive, library.careful):
        kernel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]
    return library


def for_numpy(kernel):
    def softplus(x):
        x = np.array(x, np.float32)
        y = np.empty_like(x)
        kernel(x.ctypes.data, y.ctypes.data, x.size)
        return y

    return softplus


def for_torch(kernel):
    class Softplus(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x := x.contiguous())
            y = torch.empty_like(x)
            kernel(x.data_ptr(), y.data_ptr(), x.numel())
            return y

        @staticmethod
        def backward(ctx, g):
            return g * torch.sigmoid(*ctx.saved_tensors)

    return Softplus.apply


def for_jax(kernel):
    def softplus(x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(for_numpy(kernel), like, x, vmap_method="expand_dims")

    return softplus


@pytest.mark.parametrize(
    ("wrap", "reference"),
    [
        (for_numpy, "jax.nn:softplus"),
        (for_torch, "softplus"),
        (for_jax, lambda x: torch.log(1 + torch.exp(x))),
    ],
    ids=["numpy-by-jax", "torch-by-numpy", "jax-by-torch"],
)
def test_a_compiled_kernel_is_judged_through_a_reference(compiled, wrap, reference):
    options = {"dtype": "float32", "samples": 200}
    with pytest.raises(StablabError, match=r"test_frameworks\.py:\d+.*--reference"):
        stablab.sweep(wrap(compiled.naive), **options)
    naive, careful = (
        stablab.sweep(wrap(kernel), reference=reference, **options)
        for kernel in (compiled.naive, compiled.careful)
    )
    assert (row_of(naive).verdict, careful.verdict) == ("unstable", "stable")
    assert any(row.wrt for row in careful.results) == (wrap is for_torch)
    witness = row_of(naive).witness
    with mpmath.workdps(60):
        x = np.ravel(witness.inputs["x"])[0]
        assert_exact(witness.exact[:1], [mpmath.log1p(mpmath.exp(x))], "float32")


def test_a_gradient_is_blamed_under_a_profiler():
    with cProfile.Profile():
        result = stablab.evaluate(lambda x: torch.tanh(x), dtype="float32", at={"x": 10})
    assert row_of(result, "gradient").blame


def test_a_norm_that_computes_in_float32_can_be_traced_in_float64():
    torch = pytest.importorskip("torch")

    def rms_norm(x):
        h = x.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    result = stablab.sweep(rms_norm, dtype="float64", range={"x": (1, 2)}, samples=8, grad=False)
    assert (result.verdict, result.results[0].max_ulp < 4) == ("stable", True)  # float32's ulps
