"""A Triton softmax beside its reference. `softmax_unmasked` has a bug in its last tile."""

import torch
import triton
import triton.language as tl

BLOCK = 128


def reference(x):
    return torch.softmax(x, dim=-1)


@triton.jit
def _softmax(source, target, length, padding, BLOCK: tl.constexpr, TILES: tl.constexpr):
    start = tl.program_id(0) * length
    peak, total = -float("inf"), 0.0
    for tile in tl.static_range(TILES):
        columns = tile * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + start + columns, columns < length, padding).to(tl.float32)
        top = tl.maximum(peak, tl.max(x))
        peak, total = top, total * tl.exp(peak - top) + tl.sum(tl.exp(x - top))
    for tile in tl.static_range(TILES):
        columns = tile * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(source + start + columns, columns < length).to(tl.float32)
        tl.store(target + start + columns, tl.exp(x - peak) / total, columns < length)


def _launch(x, padding):
    y, (rows, length) = torch.empty_like(x), x.shape
    _softmax[(rows,)](x.detach(), y, length, padding, BLOCK, triton.cdiv(length, BLOCK))
    return y


def softmax(x):
    return _launch(x, -float("inf"))


def softmax_unmasked(x):
    return _launch(x, 0.0)  # so that each column past the row's end adds exp(0) to the sum
