"""Two small feed-forward blocks. The second has an outlier channel, as trained transformers do.

stablab audit examples/audit/outliers.py:build --dtype float16,float8_e4m3fn
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(Block(64), Block(64))
    with torch.no_grad():  # one hidden channel is huge, and the next layer scales it back
        model[1].up.weight[0] *= 1e5
        model[1].down.weight[:, 0] /= 1e5
    return model, torch.randn(32, 64)
