"""The rewrites for masks, matrices and moved origins, the spelling of casts, and offers."""

import ast
import math
from functools import partial

import mpmath as mp
import msgspec
import numpy as np
import pytest
from rich.console import Console

import stablab
from stablab.commands.fix import dialects
from stablab.commands.fix.editing import Edit, apply
from stablab.commands.fix.moves import moves
from stablab.commands.fix.reading import Reading, Scope
from stablab.commands.fix.template import build
from stablab.commands.fix.terms import AxisArguments
from stablab.commands.fix.widening import Widening, plainer, widenings
from stablab.formats import FLOAT32, FLOAT64
from stablab.graph.rules import ON_ARRAYS
from stablab.report.fix import show

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ALIASES = {"numpy": "np special sla", "torch": "torch F", "jax": "jax jnp jsp jla"}
INF = math.inf


def read(framework, parameters, body):
    scope = Scope(framework, dialects.MODULES, {"c": 2.0}, frozenset("c"), frozenset())
    lines = "".join(f"    {line}\n" for line in body.split("; "))
    return Reading(f"def f({parameters}):\n{lines}", scope)


def defined(framework, text):
    names = ["math", *ALIASES[framework].split()]
    exec(text, space := {name: pytest.importorskip(dialects.MODULES[name]) for name in names})
    return space["f"]


def called(framework, text, *values):
    module = {"numpy": "numpy", "torch": "torch", "jax": "jax.numpy"}[framework]
    array = pytest.importorskip(module).asarray
    arrays = (x if isinstance(x, float) else array(np.asarray(x)) for x in values)
    return np.array(defined(framework, text)(*arrays).tolist())


def rewrites(framework, parameters, body, rule):
    return [x.text for x in moves(read(framework, parameters, body), ()) if x.rule == rule]


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_the_sides_of_each_rule_on_matrices_and_masks_agree(framework):
    a = np.float32([[2, 0.5, 0.25], [0.5, 3, 1], [0.25, 1, 1.5]]) / 4
    b, m = np.float32([[-1, 2, -3], [0.5, 4, 1], [2, 1, 0.25]]), np.tri(3, dtype=bool)
    for rule in ON_ARRAYS:
        reading = read(framework, "a, b, m, c", "return a, b, m, c")
        bound = dict(zip("abmc", (site.term for site in reading.returns), strict=True))
        is_table = "mean(" in rule.before
        bound["axis"] = AxisArguments("0") if is_table else AxisArguments("-1", "True")
        vectors = rule.before.startswith("outer")
        found = []
        for side in (rule.before.replace("count(p)", "rows(a)"), rule.after):
            edit = Edit({reading.returns[0]: build(side, bound, reading.make, {})})
            text = apply(reading, edit).replace(", b, m, c\n", "\n")
            found.append(called(framework, text, *(x[0] if vectors else x for x in (a, b)), m, 2.0))
        assert found[0].shape == found[1].shape, rule
        assert np.allclose(*found, 1e-4, 1e-5), rule


FAR = 2.0**40
SQUARE = np.add([[0, 0], [3, 0], [3, 2], [0, 2]], FAR + 0.125)
KINDS = [
    (
        "mask first",
        "x, y, mask",
        "d = x - y; return ((np.exp(d) - d - 1) * mask).sum()",
        [[1.0, 900], [0.0, 0], [1, 0]],
        math.e - 2,
    ),
    (
        "finite shift",
        "x, old, peak",
        "top = np.maximum(peak, x.max()); return old * np.exp(peak - top) + np.exp(x - top).sum()",
        [[-INF, -INF], 0.0, -INF],
        0,
    ),
    (
        "log-softmax",
        "s",
        "e = np.exp(s / 0.5); return np.log(e.diagonal() / e.sum(axis=1))",
        [[[500.0, 501], [0, 0]]],
        [-math.log1p(math.e**2), -math.log(2)],
    ),
    (
        "filling that fits",
        "s, mask",
        "return np.where(mask, s, -1e9)",
        [np.float16([1, 2]), [True, False]],
        [1, -65504],
    ),
    (
        "saturating cast",
        "x, scale",
        "scale = scale.astype(x.dtype); return x * scale / scale",
        [np.float16([0, 0.5]), np.float32([1e6])],
        [0, 0.5],
    ),
    (
        "differences of exponents, in quadratic memory",
        "x, d",
        "return np.exp(d) * np.cumsum(x * np.exp(-d), axis=-1)",
        [[1.0, 2], [-1000.0, -1001]],
        [1, 2 + 1 / math.e],
    ),
    (
        "tanh",
        "x",
        "e = np.exp(2 * x / 30); return 30 * (e - 1) / (e + 1)",
        [[1e5, 3e-20]],
        [30, 3e-20],
    ),
    (
        "distance by differences",
        "x, y",
        "s = (x * x).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T; return s.clip(0) ** 0.5",
        [SQUARE[:1], SQUARE[1:]],
        [[3, math.sqrt(13), 2]],
    ),
    (
        "move the origin",
        "p",
        "q = np.roll(p, -1, axis=0); w = p[:, 0] * q[:, 1] - p[:, 1] * q[:, 0]; return w.sum() / 2",
        [SQUARE],
        6,
    ),
    (
        "move the origin",
        "p",
        "q = np.roll(p, -1, axis=0); w = p[:, 0] * q[:, 1] - p[:, 1] * q[:, 0]; "
        "return (w @ (p + q)) / (3 * w.sum())",
        [SQUARE],
        SQUARE[0] + [1.5, 1],
    ),
    *(
        (
            "Joseph's form",
            "p, h, r",
            f"k = p @ h.T @ np.linalg.inv(h @ p @ h.T + r); return {update}",
            [[[2.0**40]], [[1.0]], [[2.0**-20]]],
            [[1 / (2.0**-40 + 2.0**20)]],
        )
        for update in ("p - np.dot(k, np.dot(h, p))", "(np.eye(len(p)) - k @ h) @ p")
    ),
    (
        "scaled Bessel function",
        "k",
        "return np.log(2 * np.pi * special.i0(k))",
        [[1000.0]],
        [float(mp.log(2 * mp.pi * mp.besseli(0, 1000)))],
    ),
    (
        "difference of CDFs in log space",
        "a, b",
        "cdf = 0.5 * (1 + special.erf(a / np.sqrt(2))); return np.log(cdf - special.ndtr(b))",
        [[41.0], [40.0]],
        [float(mp.log(mp.ncdf(-40) - mp.ncdf(-41)))],
    ),
]


@pytest.mark.parametrize(("rule", "parameters", "body", "inputs", "exact"), KINDS)
def test_a_kind_of_fault_has_a_rewrite_that_is_right_where_it_failed(
    rule, parameters, body, inputs, exact
):
    def is_right(text):
        return np.allclose(called("numpy", text, *inputs), exact, rtol=1e-14, atol=0)

    assert not is_right(read("numpy", parameters, body).text)
    assert any(map(is_right, rewrites("numpy", parameters, body, rule)))


def test_a_norm_over_a_list_does_not_overflow():
    torch = pytest.importorskip("torch")
    body = "total = sum((g * g).sum() for g in grads); return torch.sqrt(total)"
    texts = rewrites("torch", "grads", body, "norm of a list")
    grads = [torch.tensor([300.0, 400]).half(), torch.tensor([[1200.0]]).half()]
    assert [defined("torch", text)(grads) for text in texts] == [1300, 1300]


def test_an_untaken_branch_gets_a_harmless_divisor_that_the_test_does_not_mention():
    torch = pytest.importorskip("torch")
    body = "series = 2 / w - s / w**3; return torch.where(s < 0.1, series, torch.atan2(s, w))"
    slopes = []
    for text in rewrites("torch", "w, s", body, "double where"):
        w = torch.zeros((), requires_grad=True)
        defined("torch", text)(w, torch.tensor(2.0)).backward()
        slopes.append(w.grad.item())
    assert -0.5 in slopes


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_casts_are_as_plain_as_the_callers_allow(framework):
    reading = read(framework, "x, y", "return ((x - y) ** 2).mean()")
    *_, whole = widenings(reading, (), Widening(FLOAT32))
    assert plainer(whole.text, reading.text, lambda text: False) == whole.text
    plain = plainer(whole.text, reading.text, lambda text: True)
    module, cast = {"numpy": ("np", "astype"), "torch": ("torch", "to")}[framework]
    assert list(map(ast.unparse, ast.parse(plain).body[0].body)) == [
        f"dtype = {module}.result_type(x, y)",
        f"wide = {module}.promote_types(dtype, {module}.float32)",
        f"x, y = (x.{cast}(wide), y.{cast}(wide))",
        f"return ((x - y) ** 2).mean().{cast}(dtype)",
    ]
    assert called(framework, plain, np.float16([300, 0, 0]), np.float16([0, 0, 0])) == 30000


def test_an_operand_beside_a_wide_one_gets_no_cast_and_float64_is_the_last_resort():
    line = "return torch.exp(x) * y + z"
    steps = partial(widenings, read("torch", "x, y, z", line), [line])
    assert all(step.is_last_resort for step in steps(Widening(FLOAT64)))
    assert not any(step.is_last_resort for step in steps(Widening(FLOAT32)))
    parts = [step.text for step in steps(Widening(FLOAT64)) if step.widens == "part"]
    assert len(parts) > 2
    assert all(text.count("float64") + text.count("double") == 1 for text in parts)


def test_a_clamp_is_offered_with_its_bias_and_not_written(tmp_path, capsys):
    source = "import numpy as np\n\n\ndef gate(x, y):\n    return np.arctan(np.exp(x) * y)\n"
    (file := tmp_path / "gates.py").write_text(source)
    study = {"dtype": "float64", "range": {"x": (-5, 900), "y": (0, 1)}, "samples": 128}
    result = stablab.fix(f"{file}:gate", budget=1e-9, write=True, **study)
    offer = result.offer
    assert result.fix is None
    assert file.read_text() == source
    assert "+    return np.arctan(np.exp(np.minimum(x, 80)) * y)" in offer.diff
    exec(offer.source, space := {})
    assert space["gate"](np.float64(800), np.float64(0)) == 0
    # Ordinary inputs are far from the clamp; at x = 800 and y = 1e-300 a right angle becomes 0.
    assert offer.bias == 0
    assert 0 < offer.changed < 1
    assert offer.largest_change == pytest.approx(math.pi / 2)
    assert msgspec.to_builtins(result)["offer"]["bias"] == 0
    show(result, Console(width=200))
    printed = capsys.readouterr().out
    assert "changes the function, never written" in printed
    assert "+0 of the RMS on typical inputs" in printed
