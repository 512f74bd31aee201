"""The libraries' built-ins as targets, and the faults that they are known to have."""

import inspect

import mpmath
import numpy as np
import pytest
from checks import ROOT, row_of

import stablab
from stablab.cli import main
from stablab.errors import StablabError
from stablab.ops import CATALOGUE, libraries
from stablab.options.studyfile import read_studies

pytest.importorskip("torch")
pytest.importorskip("jax")

BUILT_INS = [(op, library) for library, calls in libraries.CALLS.items() for op in calls]
ROWS = [[0.3, -1.2, 2.1], [0.9, 0.4, -0.7]]
SHARES = [[0.3, 0.2, 0.1], [0.9, 0.4, 0.7]]
OTHER_INPUTS = {
    "cross_entropy": {"logits": ROWS, "labels": [1, 0, 1]},
    "categorical_from_probs": {"probs": SHARES},
    "attention": {"q": ROWS, "k": SHARES, "v": [[0.5], [-2]]},
    "matrix_power": {"g": [[2, 0.5], [0.25, 1]]},
}
OTHER_SETTINGS = {
    "axis": 0, "eps": 0.95, "reduction": "sum", "exclusive": True, "reverse": True,
    "lo": 0.35, "hi": 1.5, "gain": 2, "alpha": 0.3,
}  # fmt: skip


@pytest.mark.parametrize(("name", "library"), BUILT_INS)
def test_a_built_in_is_the_ops_function_under_other_settings_too(name, library):
    op, function = CATALOGUE[name], libraries.load(name, library)
    own, defined = (inspect.signature(f).parameters.values() for f in (function, op.definition))
    assert [(p.name, p.default) for p in own] == [(p.name, p.default) for p in defined]
    at = OTHER_INPUTS.get(name) or dict(zip(op.arguments, [ROWS, SHARES, ROWS], strict=False))
    settings = {key: OTHER_SETTINGS[key] for key in op.settings}
    result = stablab.evaluate(f"{name}:{library}", at=at, set=settings, dtype="float32", grad=False)
    for row in result.results:
        exact = np.array(row.witness.exact, float)
        np.testing.assert_allclose(row.witness.computed, exact, rtol=1e-5, atol=1e-6)


def test_the_libraries_flag_adds_each_built_in_once():
    result = stablab.compare(
        "exp:torch", "exp:stable", libraries=True, samples=8, dtype="float32", grad=False
    )
    names = ["torch", "stable", "jax", "numpy"]
    assert [row.target for row in result.results] == [f"exp:{name}" for name in names]


def test_the_libraries_flag_needs_an_op():
    options = {"libraries": True, "at": {"x": [1, 2]}, "dtype": "float32", "grad": False}
    with pytest.raises(StablabError, match="name one as the target or --reference"):
        stablab.evaluate("numpy:exp", **options)
    assert len(stablab.evaluate("numpy:exp", reference="exp", **options).results) == 4
    assert stablab.evaluate("sparsemax", **options).notes == ["no library has a built-in sparsemax"]
    with pytest.raises(StablabError, match="scipy has no built-in gelu"):
        stablab.sweep("gelu:scipy")


def test_a_format_that_a_built_in_lacks_is_skipped_with_a_note():
    options = {"samples": 8, "dtype": "float16,float32", "grad": False}
    result = stablab.compare("squared_distance:torch", "squared_distance:stable", **options)
    rows = [(row.target.partition(":")[2], row.dtype) for row in result.results]
    assert rows == [("torch", "float32"), ("stable", "float16"), ("stable", "float32")]
    assert result.notes[0].startswith("squared_distance:torch is skipped in float16")
    assert [r.dtype for r in stablab.sweep("torch.special:erfcx", **options).results] == ["float32"]
    with pytest.raises(StablabError, match="skipped in float16: it raised NotImplementedError"):
        stablab.sweep("squared_distance:torch", dtype="float16")


def test_a_users_function_that_lacks_a_format_is_an_error():
    import torch

    def log_ndtr(x):
        return torch.special.log_ndtr(x)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return log_ndtr(x)

    for function in (log_ndtr, torch.nn.Sequential(Layer())):
        with pytest.raises(StablabError, match="does not run in float16"):
            stablab.sweep(function, dtype="float16,float32", samples=8)


def test_list_shows_the_built_ins(capsys):
    with pytest.raises(SystemExit):
        main(["list", "layer_norm"])
    assert "jax.nn.standardize" in capsys.readouterr().out


def test_the_experiment_covers_every_op_that_has_a_built_in():
    studies = read_studies([ROOT / "experiments" / "libraries.toml"])
    assert all(study.options["libraries"] for study in studies)
    covered = {target.partition(":")[0] for study in studies for target in study.targets}
    assert covered == {op for op, _ in BUILT_INS}


def standardized(row):
    mean = mpmath.fsum(row) / len(row)
    return (row[0] - mean) / mpmath.sqrt(
        mpmath.fsum((x - mean) ** 2 for x in row) / len(row) + 1e-5
    )


FAR = [9000.25, 9000.5, 9001, 9001.75]
NAN, HALF, DOUBLE = float("nan"), {"dtype": "float16"}, {"dtype": "float64"}
LAST = {"set": {"dim": -1}}
# The target, its input, the gradient's argument, what comes out first, and what should.
FAULTS = [
    ("torch.special:log_ndtr", {"x": -1e4}, "x", None, mpmath.npdf(-1e4) / mpmath.ncdf(-1e4), {}),
    ("torch:expm1", {"x": -20}, "x", 0, mpmath.exp(-20), {}),
    ("jax.numpy:expm1", {"x": -20}, "x", 0, mpmath.exp(-20), {}),
    ("torch:tanh", {"x": 10}, "x", 0, mpmath.sech(10) ** 2, {}),
    ("jax.numpy:tanh", {"x": 10}, "x", 0, mpmath.sech(10) ** 2, {}),
    ("torch.nn.functional:gelu", {"x": -6}, None, 0, -6 * mpmath.ncdf(-6), {}),
    ("logsumexp:torch", {"x": [0, -20]}, None, 0, mpmath.log1p(mpmath.exp(-20)), {}),
    ("torch.nn.functional:normalize", {"input": [0, 0]}, None, NAN, 0, HALF | LAST),
    ("torch.linalg:vector_norm", {"x": [3 * 2.0**70, 4 * 2.0**70]}, None, np.inf, 5 * 2.0**70, {}),
    ("torch:cdist", {"x1": [[1000]] * 26, "x2": [[1000.0625]]}, None, 0, 0.0625, {}),
    ("jax.nn:standardize", {"x": FAR}, None, -197.6, standardized(FAR), {}),
    ("jax.numpy:logaddexp", {"x": 1e8, "y": 1e8}, "x", 1, 0.5, {}),
    ("scipy.special:log_softmax", {"x": [0, -40]}, None, 0, -mpmath.exp(-40), DOUBLE),
]


@pytest.mark.parametrize(
    ("target", "at", "wrt", "gives", "exact", "options"), FAULTS, ids=[f[0] for f in FAULTS]
)
def test_a_known_fault_of_a_built_in_is_rediscovered(target, at, wrt, gives, exact, options):
    result = stablab.evaluate(target, at=at, grad=bool(wrt), **{"dtype": "float32", **options})
    row = row_of(result, "gradient" if wrt else "value", wrt=wrt)
    np.testing.assert_allclose(float(row.witness.exact[0]), float(exact), rtol=1e-6)
    if gives is not None:  # else it is garbage that varies with the CPU
        np.testing.assert_allclose(float(row.witness.computed[0]), gives, rtol=1e-3)
    assert row.verdict in ("unstable", "inaccurate") or "ill-conditioned" in row.kinds


@pytest.mark.parametrize(
    ("target", "wrt", "options"),
    [(f[0], f[2], f[-1]) for f in FAULTS if len(f[1]) == 1]
    + [
        ("torch:cdist", None, {"shape": {"x1": (26, 1), "x2": (1, 1)}}),
        ("jax.numpy:logaddexp", "x", {"range": {"x": "full", "y": "full"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sweep_finds_the_fault_unaided(target, wrt, options):
    options = {"dtype": "float32", "samples": 190 if "jax" in target else 1024, **options}
    row = row_of(
        stablab.sweep(target, grad=bool(wrt), **options), "gradient" if wrt else "value", wrt=wrt
    )
    assert row.verdict in ("unstable", "inaccurate") or "ill-conditioned" in row.kinds
