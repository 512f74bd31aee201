"""Small models with one planted fault each, in the module `suspect`, and their corrected twins."""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class RMSNorm(nn.Module):
    def __init__(self, widen):
        super().__init__()
        self.weight, self.widen = nn.Parameter(torch.ones(16)), widen

    def forward(self, x):
        y = x.float() if self.widen else x
        mean_square = y.pow(2).mean(-1, keepdim=True)
        return self.weight * (y * torch.rsqrt(mean_square + 1e-6)).to(x.dtype)


class Normalize(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return x / (x.abs().sum(-1, keepdim=True) + self.eps)


class Attention(nn.Module):
    def __init__(self, late):
        super().__init__()
        self.late, self.softmax = late, nn.Softmax(-1)

    def forward(self, x):
        root = math.sqrt(x.shape[-1])
        scores = (x @ x.mT) / root if self.late else (x / root) @ x.mT
        return self.softmax(scores) @ x


class Softplus(nn.Module):
    def __init__(self, clamp):
        super().__init__()
        self.clamp = clamp

    def forward(self, x):
        inner = x.clamp(max=10) if self.clamp else x
        return torch.where(x > 10, x, torch.log1p(torch.exp(inner)))


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class Sum(nn.ModuleList):
    def __init__(self, *branches):
        super().__init__(branches)

    def forward(self, x):
        return sum(branch(x) for branch in self)


class Experts(nn.Module):
    """A sound top-k mixture, whose routing flips at near ties."""

    def __init__(self, k, dropout):
        super().__init__()
        self.k, self.router = k, nn.Linear(16, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.Dropout(dropout)) for _ in range(4)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(self.k)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, rank = torch.where(chosen == number)
            mixed.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, rank, None])
        return mixed


def around(suspect, x):
    """The first layer passes `x` on as it is, so that tests know what the suspect sees."""
    width = x.shape[-1]
    first = nn.Linear(width, width, bias=False)
    nn.init.eye_(first.weight)
    return nn.Sequential(OrderedDict(first=first, suspect=suspect, last=nn.Linear(width, 8))), x


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def rmsnorm(fixed=False):
    return around(RMSNorm(widen=fixed), 200 * noise(4, 16))


def epsilon(fixed=False):
    x = noise(4, 16)
    x[2] = 0
    return around(Normalize(1e-3 if fixed else 1e-12), x)


def attention(fixed=False):
    return around(Attention(late=not fixed), 35 + noise(2, 12, 64))


def backward_only(fixed=False):
    return around(Softplus(clamp=fixed), 10 * noise(4, 16))


def hidden_overflow(peak=50.0):
    x = noise(4, 16)
    x[1, 3] = peak
    return around(Gelu(), x)
