"""PyTorch's rules at their edges: the truth against PyTorch's own float64."""

import math

import numpy as np
import pytest
from checks import TESTS, assert_exact, row_of
from differential import assert_same_with_gradients

import stablab
from stablab.errors import TraceError
from stablab.formats import FORMATS
from stablab.graph.emulate import emulate

torch = pytest.importorskip("torch")
F = torch.nn.functional

from stablab.tracing.torch import ADAPTER  # noqa: E402
from stablab.tracing.torch.rules import RULES  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = np.array([[0.3, -1.7, 2.6, 0.55, 0.9, -0.45], [1.2, 0.45, -2.2, 0.1, -0.8, 3.4]])
PLACES = torch.tensor([0, 0, 1, 1, 1, 3])
INFINITIES = torch.tensor([math.inf, -math.inf, 2.0] * 2, dtype=torch.float64)


def whole(x):
    return (x * 3).long()


def factor(x):
    return x[:4].view(2, 2) + 4 * torch.eye(2)


def ctc(x, **options):
    return F.ctc_loss(x.view(3, 1, 2), torch.tensor([[1]]), [2], [1], **options)


def with_nans(x):
    return torch.where(x < 0, math.nan, x)


def biased_in_inference_mode(x):
    with torch.inference_mode():
        return x.var(False), x.std(False)


CASES = {
    "embedding by frequency": lambda x: (
        F.embedding(PLACES, x[:, None], scale_grad_by_freq=True),
        F.embedding((x > 0).long(), x.view(3, 2), padding_idx=0, scale_grad_by_freq=True),
    ),
    "cast before reducing": lambda x: (
        x.sum(dtype=torch.int64),
        x.cumsum(0, dtype=torch.int32),
        (x + 4).prod(dtype=torch.int64),
        torch.sum(x.detach(), 0, out=torch.zeros((), dtype=torch.int64)),
        torch.stack([x, -x]).sum(0, dtype=torch.bool),
    ),
    "narrower integers": lambda x: (
        (whole(x) * 50).to(torch.int8),
        torch.zeros(6, dtype=torch.uint8).copy_(whole(x)),
        ~whole(x).abs().to(torch.uint8),
    ),
    "factors of integer kernels": lambda x: (
        torch.addmv(whole(x)[:2], whole(x).view(2, 3), whole(x)[:3], beta=2.5, alpha=1.5),
        whole(x).index_add(0, PLACES, whole(x), alpha=1.5),
        F.pad(whole(x), (1, 0), value=1.7),
        F.threshold(whole(x), -1.5, 7.7),
    ),
    "integer reductions": lambda x: (
        *(
            whole(x).scatter_reduce(0, PLACES, whole(x), how, include_self=own)
            for how in ("mean", "amin", "amax")
            for own in (False, True)
        ),
        whole(x).logsumexp(0),
    ),
    "linspace": lambda x: (
        x[:3] * torch.linspace(x[0], x[1], 3, dtype=x.dtype),
        torch.linspace(x[0] * 9, x[2] * 9, 3, dtype=torch.int64),
    ),
    "logit": lambda x: (
        *(torch.logit(x, eps) for eps in (0.2, 0.5, 0.6)),
        torch.logit(x.detach().clamp(0, 1)),
    ),
    "infinite operands": lambda x: (
        torch.remainder(x.detach(), INFINITIES),
        torch.fmod(x.detach(), INFINITIES),
        x.detach() // INFINITIES,
        torch.xlogy((x > 0.5).double(), INFINITIES.abs()).nan_to_num(0, 7),
    ),
    "NaN sorts last": lambda x: (
        with_nans(x).topk(2, largest=False),
        with_nans(x).sort(descending=True).values,
        with_nans(x).kthvalue(3),
        with_nans(x).nanquantile(0.4),
    ),
    "cholesky_solve": lambda x: [
        torch.cholesky_solve(x[4:, None], factor(x), upper) for upper in (False, True)
    ],
    "ctc_loss": lambda x: (ctc(x), ctc(x.view(3, 2).log_softmax(1), zero_infinity=True)),
    "layer norm's statistics": lambda x: torch.native_layer_norm(x, [6], None, None, 1e-5),
    "variance in inference mode": biased_in_inference_mode,
}


@pytest.mark.parametrize("name", CASES)
def test_the_truth_is_pytorchs_own(name):
    assert_same_with_gradients(ADAPTER, CASES[name], ROWS)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_resampling_takes_the_kernels_own_indices(dtype, mode):
    def resampled(x):
        short, image = x[None, None, :2], x.view(1, 1, 100, 2)
        return F.interpolate(short, 82, mode=mode), F.interpolate(image, (77, 82), mode=mode)

    x = FORMATS[dtype].cast(np.arange(200.0))
    traced = emulate(ADAPTER.trace(resampled, {"x": x}).outputs, {"x": x[None]})
    for ours, real in zip(traced, ADAPTER.run(resampled, {"x": x[None]}).values, strict=True):
        assert ours.tolist() == real.tolist()


def test_an_argument_that_a_rule_does_not_take_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(RULES, "softplus", lambda x, beta=1: x)
    monkeypatch.setitem(RULES, "gelu", lambda x, **options: x)
    ADAPTER.trace(lambda x: F.gelu(F.softplus(x, 2, 20)), {"x": ROWS[0]})
    for function, name in [
        (lambda x: F.softplus(x, 2, 5), "threshold"),
        (lambda x: F.gelu(x, approximate="tanh"), "approximate"),
    ]:
        with pytest.raises(TraceError, match=f"with its argument `{name}`"):
            ADAPTER.trace(function, {"x": ROWS[0]})


@pytest.mark.parametrize(
    ("name", "x", "quantity", "expected"),
    [
        ("by_frequency", [1.0, 2.0], "gradient", [1, 1]),
        ("integer_sum", [0.6] * 3, "value", [float(np.float32(0.6))] * 3),
    ],
)
def test_the_exact_values_of_two_misread_calls(name, x, quantity, expected):
    result = stablab.evaluate(f"{TESTS}/faults/semantics.py:{name}", at={"x": x}, dtype="float32")
    assert row_of(result, quantity).verdict == "stable"
    assert_exact(row_of(result, quantity).witness.exact, expected, "float32")
