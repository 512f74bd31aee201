"""Clipped policy objective over padded completions."""

import torch


def _per_sequence(values, mask):
    return (values * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)


def bad(logp, old_logp, advantage, mask, width=0.2):
    drift = logp - old_logp
    ratio = drift.exp()
    gain = advantage.unsqueeze(-1)
    surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - width, 1 + width) * gain)
    return -_per_sequence(surrogate, mask).mean()


def good(logp, old_logp, advantage, mask, width=0.2):
    drift = (logp - old_logp).clamp(max=20.0)
    ratio = drift.exp()
    gain = advantage.unsqueeze(-1)
    surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - width, 1 + width) * gain)
    return -_per_sequence(surrogate, mask).mean()
