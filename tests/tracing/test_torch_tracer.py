"""The PyTorch adapter: traces against PyTorch's own float64, and against closed forms."""

import copy
import math
import re
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stablab.errors import StablabError, TraceError
from stablab.formats import BFLOAT16, FLOAT16, FORMATS
from stablab.graph.emulate import emulate
from stablab.graph.gradients import EXACT, differentiate
from stablab.graph.node import constant, toposort
from stablab.tracing.frameworks import adapter_for
from stablab.truth.exact import UNDEFINED
from stablab.truth.ladder import Goal, enclose
from stablab.truth.program import Program

torch = pytest.importorskip("torch")
F, D, nn = torch.nn.functional, torch.distributions, torch.nn

from stablab.tracing.torch import ADAPTER, TorchAdapter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def validating_distributions(monkeypatch):
    """The compiler turns validation off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def point(seed):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(3, 4)), "y": rng.normal(size=(3, 4)), "i": rng.integers(0, 3, 3)}


def batch_of(arguments):
    return {name: np.asarray(values)[None] for name, values in arguments.items()}


def replay(trace, arguments, cotangents=None):
    """The graph's values, and its gradient for each float argument."""
    weights = cotangents or [np.ones(node.shape) for node in trace.outputs]
    wrt = [node for node in trace.inputs.values() if node.is_float]
    gradients = differentiate(trace.outputs, [constant(w) for w in weights], wrt, EXACT)
    return [[x[0] for x in emulate(n, batch_of(arguments))] for n in (trace.outputs, gradients)]


def assert_replays(function, trace, arguments):
    rng = np.random.default_rng(0)
    cotangents = [rng.normal(size=node.shape) for node in trace.outputs]
    real = ADAPTER.run(function, batch_of(arguments), [np.asarray(c)[None] for c in cotangents])
    values, gradients = replay(trace, arguments, cotangents)
    for ours, theirs in zip(
        [*values, *gradients], [*real.values, *real.gradients.values()], strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs[0].shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs[0], rtol=1e-9, atol=1e-11)


def through_views(x, y, i):
    row = x[1]
    x.T[2].mul_(y[:, 0].exp())
    x[:, :2] += 1
    return row.sin(), x


def masks(x, y, i):
    x[y > 0] = 0.1
    x[y[:, 0] < 0] = y[1]
    x[:, y[0] > 0.5] = -2
    return x.masked_fill_(x > y, 3.0)


def varying_subscripts(x, y, i):
    row = x[i[0]]
    x[i[1], 1:] *= y[0, 1:].clone()
    y[i[2]][i[0]] = row.sum()
    y[torch.arange(3), i] -= 1
    return row, x, y, x[x[:, 0].argmax()], x[[i[0], i[2]]], x[:, [i[0], 3]]


def unseen_writes(x, y, i):
    a, b, c = x * 2, x * 3, x * 4
    a.data.clamp_(-1, 1)
    with torch.no_grad():
        b += y
        scale = y.abs().max()
    c.data = c.data.sign()
    d = (x * 5).detach()
    d.mul_(y)
    return a, b * scale, c, d


def into_buffers(x, y, i):
    out, resized = torch.empty_like(x), x.new_empty(0)
    out[y > 0] = 1.0
    out[y <= 0] = 2.0
    torch.mul(x.detach(), y.detach(), out=resized)
    z = x.clone().t_().unsqueeze_(0)
    return {"out": out * x, "rest": (resized, [z, 2.5])}


def inner_gradient(x, y, i):
    x = x if x.requires_grad else x.requires_grad_()
    (slope,) = torch.autograd.grad((x.exp() * y).sum(), x, create_graph=True)
    return slope


def inference(x, y, i):
    with torch.inference_mode():
        weights = F.normalize(F.softmax(y, -1))
    return x * weights.clone()


def heads(x):
    return x.reshape(1, 2, 3, 2)


def scripted(x):
    return x * x.detach().exp()


FUNCTIONS = {
    **{
        f.__name__: f
        for f in [
            through_views,
            masks,
            varying_subscripts,
            unseen_writes,
            into_buffers,
            inner_gradient,
            inference,
        ]
    },
    "recurrent": lambda x, y, i: torch.gru_cell(x, y[:, :1], y, x[:, :1]),
    "detach": lambda x, y, i: (x * x.detach(), y * y.data[0], x + (x.round() - x).detach()),
    "copies": lambda x, y, i: (torch.tensor(x) * x, torch.tensor([x[0, 0], 2.0], dtype=x.dtype)),
    "script": lambda x, y, i: torch.jit.script(scripted)(x),
    "vmap": lambda x, y, i: torch.vmap(lambda p, q: p.dot(q) * q.detach())(x, y),
    "checkpoint": lambda x, y, i: torch.utils.checkpoint.checkpoint(
        lambda v: v.tanh() * v, x, use_reentrant=False
    ),
    "gathers": lambda x, y, i: (
        x[i],
        x[:, -i],
        x[i, i[:, None]],
        x.reshape(3, 2, 2)[i, :, i % 2],
        x.gather(1, i[:2, None]),
        x.index_select(1, i),
        x.take(i),
        F.embedding(i, y),
        F.embedding(i, y, padding_idx=1),
        F.one_hot(i, 4) * x,
    ),
    "scatters": lambda x, y, i: (
        x.scatter(1, i[:, None], y[:, :1]),
        x.scatter(1, i[:, None], 0.3),
        x.scatter_add(0, i[:, None].expand(3, 4), y),
        x.index_add(0, i, y, alpha=2),
        x.index_fill(1, i, -1),
        x.index_put((i,), y, accumulate=True),
        *(
            x.scatter_reduce(0, i[:, None].expand(3, 4), y, how, include_self=False)
            for how in ("amax", "amin", "mean", "prod")
        ),
    ),
    "moves": lambda x, y, i: (
        torch.cat([x, y.flip(0)], 1).roll(1, 1).triu(1).repeat(2, 1),
        F.pad(x, (2, -1), value=0.1),
        F.pad(x, (1, 2), "reflect"),
        torch.diag(x[0]),
        x.unfold(1, 2, 1),
        x.repeat_interleave(2, 1),
        x.T.contiguous().view(-1).split(5),
        (x.T * 2).T[1:],
    ),
    "order": lambda x, y, i: (x.sort(0, True), x.topk(2), x.min(0), x.cummin(1), x.median()),
    "options": lambda x, y, i: (
        torch.add(x, y, alpha=3),
        torch.div(x, y, rounding_mode="floor"),
        x.round(decimals=1),
        x.var(0, correction=0),
        torch.std_mean(x, 1, keepdim=True),
        x.norm(3, dim=0),
        (x > 0).sum(0) * y,
        x[0, 0].sum(0).softmax(0),
        2**x,
        torch.frexp(x.detach()).mantissa,
        x.detach().histc(3, -1, 1),
        x.clamp(y, y + 1),
        F.softplus(x, 2, 1),
        F.gelu(x, approximate="tanh"),
        F.elu(x, 0.5),
        torch.logit(x.sigmoid(), 0.3),
        torch.linspace(0, 1, 4, dtype=x.dtype) * torch.arange(0.5, 2.5, 0.5, dtype=x.dtype),
    ),
    "rarer": lambda x, y, i: (
        F.glu(x) * F.hardswish(y[:, :2]) * F.rrelu(y[:, 2:]),
        torch.logaddexp2(x, y) + torch.special.entr(x.abs()) + torch.mvlgamma(x.abs() + 1, 2),
        torch.special.legendre_polynomial_p(x.detach(), 3),
        torch.nan_to_num(x.detach().log(), 2.0) + x.detach().sqrt().nanmedian(),
        torch.bucketize(x, y[0].sort().values),
        x.masked_scatter(torch.eye(3, 4, dtype=torch.bool), y),
        F.group_norm(x, 2, y[0], y[1]),
        F.cosine_similarity(x, y),
    ),
    "products": lambda x, y, i: (
        torch.einsum("ij,kj->ik", x, y),
        F.linear(x, y, y[:, 0]),
        F.bilinear(x, y, (x.T @ y)[None]),
        torch.addr(x, y[:, 0], y[0]),
        torch.linalg.slogdet(torch.stack([x, y])[..., :3]),
        torch.cdist(x.repeat(9, 1), y),
        torch.cholesky_solve(x, torch.linalg.cholesky(y @ y.T + torch.eye(3))),
    ),
    "windows": lambda x, y, i: (
        F.conv1d(x[None], y[:, None, :2], y[:, 3], padding=1, dilation=2, groups=3),
        F.conv2d(x[None, None], y[None, None, :2, :2], stride=2),
        F.avg_pool2d(x[None], 2, 1, 1, count_include_pad=False),
        F.max_pool2d(x[None], 2),
    ),
    "losses": lambda x, y, i: (
        F.cross_entropy(x, i, label_smoothing=0.1, ignore_index=1),
        F.cross_entropy(x, i, y[0].detach().exp()),
        F.cross_entropy(x[0], i[0]),
        F.cross_entropy(x.T[None], i[None], reduction="none"),
        F.cross_entropy(x, y.softmax(-1)),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].detach().exp()),
        F.multi_margin_loss(x, i, p=2),
        F.multilabel_margin_loss(x, torch.stack([i, i - 1, i + 1, i * 0], 1)),
        F.ctc_loss(
            torch.cat([x, y]).view(4, 2, 3).log_softmax(2), torch.tensor([1, 1, 2]), [4, 3], [2, 1]
        ),
        F.smooth_l1_loss(x, y, beta=0.5, reduction="sum"),
        F.gaussian_nll_loss(x, y, y.abs(), eps=0.5),
    ),
    "attention": lambda x, y, i: (
        F.scaled_dot_product_attention(heads(x), heads(y), heads(x * y), is_causal=True),
        F.scaled_dot_product_attention(x, y, y, attn_mask=y[:, :3] > 0.3, scale=0.7),
        F.scaled_dot_product_attention(x, y, y, attn_mask=x[:, :3]),
    ),
    "distributions": lambda x, y, i: (
        D.Normal(x, 0.1).log_prob(y),
        D.Categorical(logits=x).log_prob(i),
        D.kl_divergence(D.Beta(x.exp(), 2.0), D.Beta(y.exp(), 3.0)),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_trace_holds_at_other_inputs(name):
    import torch.utils.checkpoint  # noqa: F401

    trace = ADAPTER.trace(FUNCTIONS[name], point(0))
    for seed in (1, 2, 3):
        assert_replays(FUNCTIONS[name], trace, point(seed))


VIEWS = [
    lambda t: t,
    lambda t: t.transpose(0, -1),
    lambda t: t[..., ::2],
    lambda t: t[-1:],
    lambda t: t.unsqueeze(0),
    lambda t: t.detach(),
]
WRITES = [
    lambda t, v: t.mul_(v),
    lambda t, v: t.add_(v * v),
    lambda t, v: t.fill_(v),
    lambda t, v: t.copy_(t.clone().sin()),
]
steps = st.tuples(st.lists(st.sampled_from(VIEWS), max_size=3), st.sampled_from(WRITES))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(steps, min_size=1, max_size=4))
def test_writes_through_any_views_match_autograd(program):
    def function(x, y, i):
        for step, (views, write) in enumerate(program):
            view = x = x.clone()
            for move in views:
                view = move(view)
            write(view, y[0, step])
        return x, view

    assert_replays(function, ADAPTER.trace(function, point(0)), point(1))


@pytest.mark.parametrize("training", [False, True])
def test_modules(training):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 4),
        nn.BatchNorm1d(4),
        nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, activation="gelu"),
        nn.RMSNorm(4),
    )
    module = ADAPTER.prepare(model.train(training), np.float64)
    trace = ADAPTER.trace(module, {"x": point(0)["x"]})
    assert_replays(module, trace, {"x": point(1)["x"]})


def test_prepare_leaves_the_users_module_alone():
    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout()).eval()
    before = copy.deepcopy(model.state_dict())
    x = BFLOAT16.cast(point(0)["x"])[None]
    targets = [model, model.forward, partial(model), partial(lambda m, x: m(x), model)]
    for target in [*targets, partial(lambda x, m: m(x), m=model)]:
        (values,) = ADAPTER.run(ADAPTER.prepare(target, BFLOAT16.dtype), {"x": x}).values
        expected = x.astype(float) @ before["0.weight"].numpy().T + before["0.bias"].numpy()
        assert values.dtype == BFLOAT16.dtype
        np.testing.assert_allclose(values.astype(float), expected, atol=0.02)
    assert model[0].weight.dtype == torch.float32
    assert torch.equal(model[0].weight, before["0.weight"])
    assert ADAPTER.prepare(torch.exp, np.float16) is torch.exp


def assigned(x):
    x[0] = 1e-12
    return x


def masked(x):
    x[x > 0] = 1e-12
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1e-12,
        lambda x: 1e-12 - x,
        lambda x: 1e-12 / x,
        lambda x: x.clamp_min(1e-12),
        lambda x: F.normalize(x, dim=0),
        lambda x: torch.where(x > 0, x, 1e-12),
        lambda x: x.masked_fill(x > 0, 1e-12),
        lambda x: torch.full_like(x, 1e-12),
        lambda x: torch.full((2,), 1e-12, dtype=x.dtype),
        lambda x: torch.scalar_tensor(1e-12, dtype=x.dtype),
        lambda x: torch.tensor(1e-12, dtype=x.dtype),
        lambda x: torch.as_tensor([1.0, 1e-12]).to(x),
        lambda x: x.new_tensor([[1e-12]]),
        lambda x: x.fill_(1e-12),
        assigned,
        masked,
    ],
)
def test_python_numbers_keep_their_full_value(function):
    (output,) = ADAPTER.trace(function, {"x": np.ones(2, np.float16)}).outputs
    assert output.dtype == np.float16
    assert any((n.params["value"] == 1e-12).any() for n in toposort([output]) if n.op == "const")


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_dtypes_and_observed_values_are_the_real_ones(fmt):
    def function(x):
        wide = x.float()
        unit = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + torch.finfo(x.dtype).eps)
        return unit, F.gelu(unit.to(x.dtype)), F.layer_norm(x, [4]), x / 1e5

    arguments = {"x": fmt.cast(point(0)["x"])}
    trace, real = ADAPTER.trace(function, arguments), ADAPTER.run(function, batch_of(arguments))
    emulated = emulate(trace.outputs, batch_of(arguments))
    for node, ours, theirs in zip(trace.outputs, emulated, real.values, strict=True):
        assert node.dtype == theirs.dtype
        assert trace.observed[node].tobytes() == theirs.tobytes()
        tolerance = max(8 * fmt.eps, 1e-6)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), tolerance, 1e-7)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (F.gelu, -9.0, -9 * math.erfc(9 / math.sqrt(2)) / 2),
        (torch.special.ndtr, -9.0, math.erfc(9 / math.sqrt(2)) / 2),
        (F.softplus, 21.0, 21.0),
        (lambda p: F.binary_cross_entropy(p, torch.ones_like(p)), 1e-60, 100.0),
        (lambda x: F.soft_margin_loss(x, torch.ones_like(x)), -1000.0, 1000.0),
        (lambda k: D.VonMises(0 * k, k).log_prob(0 * k), 2.0, 2 - math.log(math.tau * np.i0(2))),
    ],
)
def test_built_ins_are_their_definitions(function, x, expected):
    (value,), _ = replay(ADAPTER.trace(function, {"x": np.array(0.5)}), {"x": np.array(x)})
    assert value == pytest.approx(expected, rel=1e-13, abs=0)


def test_a_custom_function_has_its_forwards_derivative():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.no_grad():
                return x.detach() ** 3

        @staticmethod
        def backward(ctx, g):
            return 7 * g

    def function(x):
        with torch.no_grad():
            frozen = Cube.apply(x)
        return Cube.apply(x) + frozen

    arguments = {"x": np.array(2.0)}
    assert replay(ADAPTER.trace(function, arguments), arguments) == [[16], [12]]
    assert ADAPTER.run(function, batch_of(arguments), [np.ones(1)]).gradients["x"] == 7


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: x.exp() if x.sum() > 0 else x.sin(), [-1.0, -2.0, 0.5]),
        (lambda x: x.exp() if x[0] else x.sin(), [0.0, 1.0, 2.0]),
        (lambda x: x + 1 if torch.equal(x, x.abs()) else x, [-1.0, 1.0, 2.0]),
        (lambda x: x[x > 0].exp().sum(), [-1.0, 2.0, -3.0]),
        (lambda x: x.index_put((x > 0,), x[x > 0].log()), [-1.0, 2.0, 3.0]),
        (lambda x: x.masked_select(x > 1).sum() + x[x.nonzero()].sum(), [0.0, 2.0, 0.5]),
        (lambda x: x * (int(x.argmin()) - 1) * (-x.argmax()).item(), [1.0, 5.0, -3.0]),
        (lambda x: x.tensor_split((x > 0).sum()[None])[0].sum(), [1.0, -5.0, -3.0]),
        (lambda x: x * sum((x > 0).tolist()), [1.0, -5.0, -3.0]),
    ],
)
def test_forced_answers_give_the_other_inputs_trace(function, other):
    here, there = {"x": np.array([1.0, 2.0, 3.0])}, {"x": np.array(other)}
    first = ADAPTER.trace(function, here)
    tests = [condition.node for condition in first.conditions]
    for condition, holds in zip(first.conditions, emulate(tests, batch_of(here)), strict=True):
        assert np.array_equal(condition.answer, holds[0])
    answers = [holds[0] for holds in emulate(tests, batch_of(there))]
    assert not np.array_equal(answers[0], first.conditions[0].answer)
    assert_replays(function, ADAPTER.trace(function, here, answers), there)


def test_masked_writes_and_varying_subscripts_need_no_conditions():
    for name in ("masks", "varying_subscripts", "gathers", "scatters"):
        assert ADAPTER.trace(FUNCTIONS[name], point(0)).conditions == []


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda x: x * Decimal(x.max().__float__()).exp().__float__(), "__float__"),
        (lambda x: torch.as_tensor(np.from_dlpack(x)), "__dlpack__"),
        (lambda x: torch.Tensor([x[0], x[1]]), "Tensor.__"),
        (lambda x: x + torch.randn_like(x), "randn_like"),
        (lambda x: F.dropout(x), "F.dropout"),
        (lambda x: torch.nextafter(x, x + 1) + 1, "nextafter"),
        (lambda x: x.view(torch.int64) + 1, "bits"),
        (lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,)), "cond"),
        (lambda x: torch.linalg.eigvals(x.diag()).abs(), "eigvals"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(function, operation):
    with pytest.raises(TraceError) as caught:
        ADAPTER.trace(function, {"x": np.array([1.0, 2.0])})
    for part in (
        operation,
        f"test_torch_tracer.py:{function.__code__.co_firstlineno}",
        "--reference",
    ):
        assert part in str(caught.value)


def test_an_escape_is_an_error_even_if_it_is_caught_or_unseen():
    def caught(x):
        try:
            return x * x.sum().__float__()
        except Exception:
            return x

    def unseen(x):
        out = torch.zeros_like(x)
        out.numpy()[:] = 1
        out[0] = 2
        return out + x

    for function in (caught, unseen):
        with pytest.raises(TraceError):
            ADAPTER.trace(function, {"x": np.ones(2)})


def test_the_result_of_an_operation_that_also_writes_is_no_constant():
    def function(x):
        statistics = x.new_zeros(1), x.new_ones(1)
        return torch._native_batch_norm_legit(x, None, None, *statistics, True, 0.1, 1e-5)[0]

    with pytest.raises(TraceError, match="batch_norm_legit"):
        ADAPTER.trace(function, {"x": np.array([[1.0], [2.0]])})


def test_harmless_escapes_are_allowed():
    def function(x):
        assert f"{x.sum():.1f} {x}"
        torch.rand(2)
        return x * torch.tensor([3.0]).item()

    arguments = {"x": np.array(2.0)}
    assert replay(ADAPTER.trace(function, arguments), arguments) == [[6], [3]]


def test_the_functions_own_exception_passes_through():
    with pytest.raises(ValueError, match="scale"):
        ADAPTER.trace(lambda x: D.Normal(0.0, x).entropy(), {"x": np.array(-1.0)})


def test_nodes_name_the_users_call():
    def function(x):
        return F.normalize(x, dim=0) * 2

    (output,) = ADAPTER.trace(function, {"x": np.ones(2)}).outputs
    origins = {node.origin for node in toposort([output]) if node.op != "input"}
    line = function.__code__.co_firstlineno + 1
    assert {(o.file, o.line) for o in origins} == {(__file__, line)}
    assert {(o.call, o.columns) for o in origins} == {
        ("F.normalize", (15, 36)),
        ("Tensor.mul", (15, 40)),
    }


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_run_gives_real_values_and_gradients(fmt):
    def function(x, unused, n):
        if x[0] == 5:
            raise ValueError("five")
        return x.mul_(3), {"wide": x.double() * n, "test": x > 4}

    x = fmt.cast([[1, 2], [5, 5], [3, 4]])
    batch = {"x": x.copy(), "unused": x, "n": np.array([1, 2, 4])}
    computed = ADAPTER.run(function, batch, [np.full((3, 2), w) for w in (0.5, 2.0, 1.0)])
    assert np.array_equal(batch["x"], x)
    assert list(computed.raised) == [1]
    assert [v.dtype for v in computed.values[:2]] == [fmt.dtype, np.float64]
    assert computed.values[1][[0, 2]].tolist() == [[3, 6], [36, 48]]
    assert list(computed.gradients) == ["x", "unused"]
    assert computed.gradients["x"].dtype == fmt.dtype
    assert computed.gradients["x"][[0, 2]].tolist() == [[7.5, 7.5], [25.5, 25.5]]
    assert not computed.gradients["unused"][[0, 2]].any()


def test_run_measures_the_real_autograd():
    x = {"x": FLOAT16.cast([12.0])}
    computed = ADAPTER.run(lambda x: torch.where(x > 0, x, x.exp()), x, [np.ones(1)])
    assert computed.values[0] == 12
    assert np.isnan(computed.gradients["x"])


def test_the_callers_inference_mode_hides_no_gradient():
    with torch.inference_mode():
        computed = ADAPTER.run(torch.square, {"x": np.array([3.0])}, [np.ones(1)])
    assert computed.gradients == {"x": 6}


def test_no_backward_differs_from_a_zero_gradient():
    batch, ones = {"x": np.array([2.0])}, [np.ones(1)]
    for opaque in (
        lambda x: torch.as_tensor(x.numpy() * 2),
        lambda x: torch.as_tensor(x.detach().numpy() * 2),
        lambda x: torch.special.zeta(x, 1) * 24 / math.pi**2,
        lambda x: torch.special.bessel_j0(x - 2) * 4,
    ):
        computed = ADAPTER.run(opaque, batch, ones)
        assert (computed.values[0], computed.gradients) == (pytest.approx(4), {})
    for flat in (torch.zeros_like, lambda x: x.detach().exp(), lambda x: (x > 0).double()):
        assert ADAPTER.run(flat, batch, ones).gradients == {"x": 0}


def test_a_compiled_function_is_traced_and_still_runs_compiled():
    calls = []

    def backend(graph, example):
        return lambda *args: calls.append(1) or graph(*args)

    function = torch.compile(lambda x: x.sin() * x, backend=backend)
    arguments = {"x": np.array([1.0, 2.0])}
    trace = ADAPTER.trace(function, arguments)
    assert not calls
    assert_replays(function, trace, {"x": np.array([3.0, 4.0])})
    assert calls


@pytest.mark.parametrize("returned", [None, "text", torch.eye(1).to_sparse()])
def test_results_must_be_dense_arrays_of_numbers(returned):
    with pytest.raises(StablabError, match="the function returned"):
        ADAPTER.run(lambda x: returned, {"x": np.ones(1)})


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_a_missing_device_is_named(device):
    with pytest.raises(StablabError, match=re.escape(repr(device))):
        TorchAdapter(device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, label: x[torch.arange(2), label].sum(),
        lambda x, label: x.scatter_add(1, label[:, None], torch.ones_like(x[:, :1])).square().sum(),
    ],
)
def test_an_index_beyond_its_axis_has_no_exact_value(function):
    x, labels = np.arange(1.0, 7).reshape(2, 3), np.array([[2, 0], [4, 0]])
    trace = adapter_for("torch").trace(function, {"x": x, "label": labels[0]}, ())
    batch = {"x": np.stack([x, x]), "label": labels}
    (exact,) = enclose(Program(trace.outputs), batch, Goal(FLOAT16)).outputs
    assert exact.near[0] == function(torch.tensor(x), torch.tensor(labels[0]))
    assert exact.state[1] == UNDEFINED
