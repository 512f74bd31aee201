"""Targets as people write them: in packages, as instances and methods, with any containers."""

import json
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from checks import ROOT, assert_exact, row_of

import stablab
from stablab.cli import main

QUICK = {"dtype": "float16", "samples": 96}
TRAINLIB = ROOT / "examples" / "training" / "trainlib"


def replayed(row, capfd):
    with pytest.raises(SystemExit):
        main([*shlex.split(row.reproduce)[1:], "--json"])
    rows = json.loads(capfd.readouterr().out)["results"]
    return next(x for x in rows if (x["wrt"], x["output"]) == (row.wrt, row.output))


def test_a_file_in_a_package_has_its_relative_imports():
    row = row_of(
        stablab.evaluate(
            f"{TRAINLIB}/losses.py:grpo_kl",
            dtype="float64",
            at={"logp": [0, -5], "ref_logp": [-1, 0], "mask": [True, False]},
        )
    )
    assert_exact(row.witness.exact, ["0.36787944117144232159552377016146"], "float64")


def test_two_checkouts_of_one_package_are_told_apart(tmp_path):
    for name, body in (("old", "np.log1p(x)"), ("new", "np.log(1 + x)")):
        (package := tmp_path / name / "twin_package").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "inner.py").write_text(f"import numpy as np\ndef g(x): return {body}\n")
        (package / "outer.py").write_text("from .inner import g\ndef f(x): return g(x)\n")
    targets = [f"{tmp_path}/{name}/twin_package/outer.py:f" for name in ("old", "new")]
    result = stablab.compare(targets, at={"x": 1e-10}, dtype="float32", grad=False)
    assert [row.witness.computed for row in result.results] == [[np.float32(1e-10)], [0]]


def test_an_instance_is_made_from_literals_and_its_weights_get_gradients():
    x = np.array([3.0, 4.0])
    result = stablab.evaluate(
        f"{TRAINLIB}/layers.py:RMSNorm(2, eps=3.5)", at={"x": x}, dtype="float64"
    )
    assert_exact(row_of(result).witness.exact, x / 4, "float64")
    assert_exact(row_of(result, "gradient", wrt="weight").witness.exact, x / 4, "float64")


def test_a_method_gets_no_row_for_a_weight_that_it_does_not_use(capfd):
    result = stablab.sweep(f"{TRAINLIB}/layers.py:RMSNorm(8)._norm", **QUICK)
    assert [row.wrt for row in result.results] == [None, "x"]
    assert replayed(row_of(result), capfd)["verdict"] == "unstable"


def test_a_fault_in_only_a_weights_gradient_is_found():
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return x + (self.gain * self.gain).sqrt()

    result = stablab.sweep(Gate(), **QUICK)
    assert {row.wrt: row.verdict for row in result.results} == {
        None: "stable",
        "x": "stable",
        "gain": "unstable",
    }


def test_a_jax_module_that_is_a_pytree_has_weights_too():
    @jax.tree_util.register_pytree_with_keys_class
    class Scale:
        def __init__(self, w):
            self.w = w

        def __call__(self, x):
            return jnp.sum(self.w * x)

        def tree_flatten_with_keys(self):
            return [(jax.tree_util.GetAttrKey("w"), self.w)], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    result = stablab.evaluate(Scale(jnp.array([2.0, 3.0])), at={"x": [5, 7]}, dtype="float16")
    assert [row.witness.computed for row in result.results] == [[31], [2, 3], [5, 7]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RMSNorm(dim)", "must be Python literals"),
        ("RMSNorm(__import__('os').getpid())", "must be Python literals"),
        ("RMSNorm(8, 1, 2)", "creating .* raised TypeError"),
        ("RMSNorm(8", "is not a name"),
        ("RMSNorm(8)._nrm", "unknown function '_nrm'"),
    ],
)
def test_a_bad_instance_is_an_error_that_names_the_cause(name, message):
    with pytest.raises(stablab.StablabError, match=message):
        stablab.sweep(f"{TRAINLIB}/layers.py:{name}")


def test_a_list_of_tensors_has_a_gradient_for_each(capfd):
    target = f"{TRAINLIB}/utils.py:global_grad_norm"
    result = stablab.evaluate(target, at={"grads[0]": [3], "grads[1]": [[0, 4]]}, dtype="float32")
    assert [(row.wrt, row.witness.exact[-1][:3]) for row in result.results] == [
        (None, "5.0"),
        ("grads[0]", "0.6"),
        ("grads[1]", "0.8"),
    ]
    row = row_of(stablab.sweep(target, range={"grads": "0:1000"}, **QUICK))
    assert (row.verdict, list(row.witness.inputs)) == ("unstable", ["grads[0]", "grads[1]"])
    assert replayed(row, capfd)["witness"]["computed"] == row.witness.computed


def test_a_dict_has_the_keys_that_the_source_reads():
    def affine(params, x):
        return jnp.dot(params["w"], x) + params["b"].sum()

    result = stablab.sweep(affine, dtype="float32", samples=8, assume="params['w'] > 0")
    assert [row.wrt for row in result.results] == [None, "params[w]", "params[b]", "x"]
    assert min(result.results[0].witness.inputs["params[w]"]) > 0


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_outputs_of_an_update_in_place_are_the_arguments_that_it_changed(framework):
    def step(param, grad, momentum):
        momentum += grad
        param -= 0.5 * momentum

    at = {"param": [8, 8], "grad": [1, 2], "momentum": [1, 4]}
    result = stablab.evaluate(step, at=at, dtype="float32", framework=framework)
    assert [(row.output, [*map(float, row.witness.exact)]) for row in result.results] == [
        (0, [7, 5]),
        (1, [2, 6]),
    ]


def test_a_boolean_argument_selects_where_integers_would_index(tmp_path, capfd):
    np.save(tmp_path / "keep.npy", np.array([True, False, True]))
    (tmp_path / "pick.py").write_text("def pick(x, keep):\n    return x[keep].sum()\n")
    at = {"x": [1, 2, 4], "keep": tmp_path / "keep.npy"}
    row = row_of(stablab.evaluate(f"{tmp_path}/pick.py:pick", at=at, dtype="float32"))
    assert row.witness.computed == replayed(row, capfd)["witness"]["computed"] == [5]


def test_a_constant_that_a_format_cannot_hold_is_a_fault_with_its_line():
    options = {"shape": {"mask": (4, 4)}, "domain": {"mask": "mask"}, **QUICK, "samples": 8}
    options["shape"] |= dict.fromkeys("qkv", (4, 2))
    row = row_of(stablab.sweep(f"{TRAINLIB}/layers.py:attention", **options))
    assert (row.verdict, row.reach, row.kinds) == ("unstable", "typical", ["overflow"])
    assert "-1e9" in row.blame[0].source
