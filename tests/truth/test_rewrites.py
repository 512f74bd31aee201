"""Common spellings that cancel stay on the fast rungs, and are right there."""

import arb_oracle
import numpy as np
import pytest
from truth_checks import gradients, is_finite, traced, values, wrong

from stablab.formats import FLOAT64
from stablab.graph.build import exp, log, log1p
from stablab.truth.exact import KNOWN

SPELLINGS = {
    "log1mexp": lambda x: log(1 - exp(-abs(x))),
    "log1mexp by log1p": lambda x: log1p(-exp(-abs(x))),
    "tanh": lambda x: (exp(x) - exp(-x)) / (exp(x) + exp(-x)),
    "tanh of one exponential": lambda x: (exp(2 * x) - 1) / (exp(2 * x) + 1),
    "tanh of a falling exponential": lambda x: (1 - exp(-2 * x)) / (1 + exp(-2 * x)),
    "tanh of a sigmoid": lambda x: 2 / (1 + exp(-2 * x)) - 1,
    "coth": lambda x: (exp(x) + exp(-x)) / (exp(x) - exp(-x)),
    "log cosh": lambda x: log((exp(x) + exp(-x)) / 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_double_double_is_enough(name):
    function = SPELLINGS[name]
    x = np.outer([1e-100, 1e-20, 1e-3, 0.7, 30, 300], [1, -1]).ravel()
    _, output, batch = traced(function, x)
    goal = {"fmt": FLOAT64, "max_bits": 106}
    for exact, truth in [
        (values(function, x, **goal), arb_oracle.evaluate(output, batch, 3000)),
        (gradients(function, x, **goal), arb_oracle.slopes(output, batch, "x0", np.ones(12), 6000)),
    ]:
        assert (exact.state == KNOWN).all()
        assert is_finite(truth).all()
        assert not wrong(exact, truth.reshape(x.shape)).any()
