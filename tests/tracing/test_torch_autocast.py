"""Autocast by CUDA's rules on the CPU, against CUDA's own kernels for it on fake tensors."""

import pytest
from checks import row_of

torch = pytest.importorskip("torch")

from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402

import stablab  # noqa: E402
from stablab.errors import StablabError  # noqa: E402
from stablab.tracing.torch import autocast as ours  # noqa: E402
from stablab.tracing.torch.devices import precision_settings, tensors_follow  # noqa: E402

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_lists_have_every_operation_that_cudas_autocast_has_a_kernel_for():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = {x.removeprefix("aten::") for x in registered if x.startswith("aten::")}
    assert {x for x in names if not x.startswith("cudnn_")} == {*ours.policies()}


def called(name, make):
    """An operation's result, on the first of a few kinds of argument that it takes."""
    packet, _, overload = name.partition(".")
    operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
    required = [x for x in operation._schema.arguments if not x.has_default_value()]
    return operation(*(make(x.name, str(x.type)) for x in required))


def arguments(name, device, dtypes):
    """Arguments for most schemas: tensors of twos, with as many axes as the name asks for."""
    packet, count = name.partition(".")[0], iter(range(99))
    spatial = next((n for n in (1, 2, 3) if f"{n}d" in packet), 0)
    batched = packet.endswith("bmm") or packet in ("conv_tbc", "convolution", "_convolution")
    rank = spatial + 2 if spatial else 3 if batched else 1 if packet.endswith("dot") else 2
    spatial = spatial or 1

    def make(argument, kind):
        own = 1 if argument in ("bias", "vec", "vec1", "vec2") else rank
        if (packet, argument) in RANKS:
            own = RANKS[packet, argument]
        labels = argument == "index" or (argument == "target" and packet in LABELLED)
        dtype = torch.int64 if labels else dtypes[next(count) % len(dtypes)]
        tensor = torch.ones((3,) * own, dtype=dtype, device=device)
        if argument == "indices":
            return [torch.ones(3, dtype=torch.int64, device=device)]
        if kind in ("Tensor", "List[Tensor]"):
            return tensor if kind == "Tensor" else [tensor, tensor]
        if kind == "List[int]":
            return {
                "normalized_shape": [3],
                "dim": [0, 1],
                "dims_self": [0],
                "dims_other": [0],
            }.get(argument, [int("padding" not in argument)] * spatial)
        texts = {"equation": "ij,jk", "ord": "fro"}
        return texts[argument] if kind == "str" else SIMPLE.get(kind)

    return make


SIMPLE = {"int": 1, "float": 1.0, "bool": False, "number": 2, "Optional[number]": 2}
LABELLED = {"nll_loss", "nll_loss2d", "multi_margin_loss", "multilabel_margin_loss"}
RANKS = {
    **{(k, "target"): 1 for k in ("nll_loss", "multi_margin_loss", "cosine_embedding_loss")},
    **{("grid_sampler", k): 5 for k in ("input", "grid")},
    ("nll_loss2d", "target"): 3,
    ("addbmm", "self"): 2,
    ("addmv", "self"): 1,
    ("prelu", "weight"): 1,
    ("bilinear", "weight"): 3,
}
# These have no kernel for a CPU.
NOT_CALLED = {
    "_thnn_fused_lstm_cell",
    "_thnn_fused_gru_cell",
    "_scaled_dot_product_flash_attention",
}


@pytest.mark.parametrize(
    "name", sorted(ours.policies().keys() - NOT_CALLED - {"binary_cross_entropy"})
)
def test_each_result_has_the_type_that_cuda_gives(name):
    half, single = torch.float16, torch.float32
    for dtypes in ([half], [single], [half, single]):
        with FakeTensorMode(), ours.autocast(CPU, half):
            expected = result(name, "cuda", dtypes)
        with ours.cudas_rules(), ours.autocast(CPU, half):
            assert result(name, "cpu", dtypes) == expected


def result(name, device, dtypes):
    make = arguments(name, device, dtypes)
    if name == "lstm_cell":
        x, w = make("x", "Tensor"), torch.ones(12, 3, dtype=dtypes[-1], device=device)
        bias = torch.ones(12, dtype=w.dtype, device=device)
        return torch.lstm_cell(x, [x, x], w, w, bias, bias)[0].dtype
    if name == "gru_cell":
        x, w = make("x", "Tensor"), torch.ones(9, 3, dtype=dtypes[-1], device=device)
        # On CUDA it is fused, and that kernel has no fake. It is listed with the plain cell.
        cell = torch.gru_cell if device == "cpu" else torch.rnn_tanh_cell
        return cell(x, x, *[w if device == "cpu" else x] * 2).dtype
    try:
        found = called(name, make)
    except RuntimeError as error:
        assert "Low precision dtypes not supported" in str(error)  # as on CUDA
        return None
    return (found[0] if isinstance(found, tuple) else found).dtype


def test_the_cpus_own_rules_go_and_come_back():
    x = torch.ones(2, 2, dtype=torch.float16)
    with ours.cudas_rules(), ours.autocast(CPU, torch.float16):
        assert (x.exp().dtype, x.trace().dtype) == (torch.float32, torch.float16)
        with torch.autocast("cuda", enabled=False):
            assert x.exp().dtype == torch.float16
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            torch.nn.functional.binary_cross_entropy(x, x)
    with torch.autocast("cpu", torch.float16):
        assert (x.exp().dtype, x.trace().dtype) == (torch.float16, torch.float32)


def softplus(x):
    return torch.log1p(torch.exp(x))


def test_a_function_under_autocast():
    options = {"at": {"x": 12}, "dtype": "float16"}
    assert stablab.evaluate(softplus, **options).verdict == "unstable"
    result = stablab.evaluate(softplus, mode="autocast", **options)
    assert result.verdict == "stable" and "--mode autocast" in row_of(result).reproduce
    with pytest.raises(StablabError, match="needs a PyTorch target"):
        stablab.evaluate("softplus:naive", mode="autocast", **options)


def test_a_recorded_call_remembers_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "amp_losses.py").write_text("def softplus(x):\n    return x.exp().log1p()\n")
    import amp_losses

    with stablab.record(out="calls"), torch.autocast("cpu", torch.float16):
        amp_losses.softplus(torch.tensor([1, 12], dtype=torch.float16))
    options = {"calls": "calls", "dtype": "float16", "reach": "typical", "samples": 16}
    verdicts = [
        stablab.sweep("amp_losses.py:softplus", mode=x, **options).verdict for x in (None, "cast")
    ]
    assert verdicts == ["stable", "unstable"]


def test_a_cpu_tensor_follows_the_others_to_their_device():
    table, x = torch.ones(3), torch.ones(3, device="meta")
    with pytest.raises(RuntimeError):
        torch.cat([x, table])
    with tensors_follow(x.device):
        assert (torch.cat([x, table]).is_meta, (table * 2).is_cpu) == (True, True)


def test_the_switches_of_a_gpu_are_recorded():
    assert precision_settings("cuda:1")["convolution float32 precision"] == "tf32"
    assert precision_settings("cpu") == {}
