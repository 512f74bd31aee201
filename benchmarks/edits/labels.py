"""Loads the cases and confirms their labels with plain library calls, without stablab.

A case is a table in one of the TOML files beside this one. The cases are model-written and
model-labelled, and were committed before the gate ran on any of them.

    flags              What a user would pass to `stablab check`
    original           Source that defines `f`
    harmful.replace    The edit: a piece of the original, and what takes its place
    harmful.harms      The format in which it does harm, and "value" or "gradient"
    harmful.at         An input that shows the harm; each argument is repeated to fill its shape
    harmless.source    The other edit, in full
    harmless.flags     Its flags, if it renames an argument that they mention
"""

import argparse
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch

CLOSE, GROSS = 0.02, 0.25  # errors, as a share of the largest element


def load_cases() -> dict[str, dict]:
    """Return the cases by name, each with its `library` and the `sources` of its three versions."""
    cases = {}
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        tables = tomllib.loads(path.read_text())
        imports = tables.pop("imports") + "\n\n"
        for name, case in tables.items():
            sources = {
                "original": imports + case["original"],
                "harmful": imports + case["original"].replace(*case["harmful"]["replace"]),
                "harmless": imports + case["harmless"]["source"],
            }
            cases[name] = case | {"library": path.stem, "sources": sources}
    return cases


def recorded_input(case: dict) -> list[np.ndarray]:
    """Return the arguments that show the harm, having checked that the flags allow them."""
    parser = argparse.ArgumentParser()
    for flag in ("--dtype", "--range", "--shape", "--integer"):
        parser.add_argument(flag, action="append", default=[])
    flags = parser.parse_args(case["flags"].split())
    ranges, shapes = (dict(f.split("=") for f in given) for given in (flags.range, flags.shape))
    assert case["harmful"]["harms"].split()[0] in flags.dtype[0].split(","), "format not in flags"
    arrays = []
    for name, values in case["harmful"]["at"].items():
        integer = name in flags.integer
        shape = [int(n) for n in shapes.get(name, "8").split(",") if n != "scalar"]
        low, high = map(float, ranges.get(name, "0:7" if integer else "-1e4:1e4").split(":"))
        array = np.resize(np.array(values, int if integer else float), shape)
        assert low <= array.min() <= array.max() <= high, f"{name} is out of range"
        arrays.append(array)
    return arrays


def evaluate(case: dict, version: str, arrays: list, dtype: str, quantity: str) -> np.ndarray:
    """Return the outputs, or the gradients of their sum, as one flat float64 array."""
    scope = {}
    exec(case["sources"][version], scope)
    f = scope["f"]
    real = [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]
    if case["library"] == "torch":
        args = [torch.tensor(a) for a in arrays]
        for i in real:
            args[i] = args[i].to(getattr(torch, dtype)).requires_grad_()
        out = [f(*args)]
        if quantity == "gradient":
            out = torch.autograd.grad(out[0].sum(), [args[i] for i in real])
        out = [o.detach().double().numpy() for o in out]
    elif case["library"] == "jax":
        with jax.enable_x64(dtype == "float64"):
            args = [jnp.asarray(a, dtype if i in real else int) for i, a in enumerate(arrays)]
            total = jax.grad(lambda *a: sum(o.sum() for o in jax.tree.leaves(f(*a))), real)
            out = jax.tree.leaves((total if quantity == "gradient" else f)(*args))
    else:
        with np.errstate(all="ignore"):
            out = [f(*(a.astype(dtype) if i in real else a for i, a in enumerate(arrays)))]
    return np.concatenate([np.asarray(o, np.float64).ravel() for o in out])


def confirm(name: str, case: dict) -> None:
    """Raise unless, at the recorded input, only the harmful edit strays from the float64 result."""
    arrays = recorded_input(case)
    dtype, quantity = case["harmful"]["harms"].split()
    expected = evaluate(case, "original", arrays, "float64", quantity)
    scale = np.abs(expected).max()
    assert np.isfinite(scale), f"{name}: the original is not finite in float64"
    for version in case["sources"]:
        error = np.abs(evaluate(case, version, arrays, dtype, quantity) - expected).max()
        if version == "harmful":
            assert np.isnan(error) or error > GROSS * scale, f"{name}: no harm at its input"
        else:
            assert error <= CLOSE * scale, f"{name}: the {version} version is off by {error}"
