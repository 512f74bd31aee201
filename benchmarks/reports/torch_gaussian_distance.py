"""A box loss: the Wasserstein distance between two axis-aligned Gaussians."""

import torch


def _postprocess(distance, tau):
    return 1 - 1 / (tau + torch.log1p(distance))


def wasserstein_loss(pred, target, tau=1.0):
    centres = (pred[..., :2] - target[..., :2]).square().sum(dim=-1)
    sizes = (pred[..., 2:] - target[..., 2:]).square().sum(dim=-1) / 4
    distance = (centres + sizes).sqrt()
    return _postprocess(distance, tau)
