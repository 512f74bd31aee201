"""Comparing the exact value of a trace with its library's own float64 result."""

import warnings

import numpy as np

from stablab.formats import FLOAT32, FLOAT64
from stablab.truth.exact import UNRESOLVED
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program, cotangent_name, exact_gradients

INF = np.inf
FINITE = np.array(
    [
        [0.3, 0.7, 1.2, 2.9],
        [-11.5, -2, 0.6, 0.6],
        [-60, -70, -3, -1],
        [0, 0, 0, 0],
        [2, 30, 1, 1],
        [300.5, -200.25, 3, -0.6],
    ]
)
ROWS = np.vstack([FINITE, [-INF, 1, 0, -INF], [-INF] * 4, [INF, 0, 1, -2]])


def function_of(case, **namespace):
    """Source text as a function of `x`. Its last statement gives the results."""
    *steps, result = case.strip().split("; ")
    body = "".join(f"    {line}\n" for line in [*steps, f"return ({result},)"])
    exec(compile(f"def f(x):\n{body}", "case.py", "exec"), namespace)
    return namespace["f"]


def exact_values(nodes, **batch):
    return enclose(Program(nodes), batch, Goal(FLOAT64, max_bits=512)).outputs


def assert_agrees(adapter, function, rows, call=None):
    """One trace serves every row, unless it has conditions. A NaN has to be undefined."""
    trace = adapter.trace(function, {"x": rows[0]})
    for group in rows[:, None] if trace.conditions else [rows]:
        if trace.conditions:
            trace = adapter.trace(function, {"x": group[0]})
        with warnings.catch_warnings(action="ignore"):
            results = zip(*((call or function)(x.copy()) for x in group), strict=True)
        exact = exact_values(trace.outputs, x=group)
        for place, (truth, result) in enumerate(zip(exact, results, strict=True)):
            expected = np.array(result, float)
            found = truth.closest(expected, FLOAT64)
            assert (found.state != UNRESOLVED).all()
            np.testing.assert_allclose(
                found.near, expected, 1e-11, 1e-14, err_msg=f"output {place}"
            )


def assert_same_with_gradients(adapter, function, rows):
    """One trace gives the values at every row, and the gradient for random cotangents."""
    trace = adapter.trace(function, {"x": rows[0]})
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(len(rows), *y.shape)) for y in trace.outputs]
    real = adapter.run(function, {"x": rows}, weights)
    assert real.complex_outputs == trace.complex_outputs
    batch = {"x": rows} | {cotangent_name(n): x for n, x in enumerate(weights)}
    nodes = [*trace.outputs, *exact_gradients(trace.inputs, trace.outputs)]
    found = enclose(Program(nodes), batch, Goal(FLOAT32, max_bits=256)).outputs
    slopes = real.gradients.get("x", np.zeros(rows.shape))
    for place, (exact, computed) in enumerate(zip(found, [*real.values, slopes], strict=True)):
        np.testing.assert_allclose(
            exact.near, computed.astype(float), 1e-6, 1e-9, err_msg=f"output {place}"
        )
