"""Lower Cholesky factor of a Gaussian's covariance, given its precision matrix."""

import torch


def bad(precision):
    covariance = torch.linalg.inv(precision)
    return torch.linalg.cholesky(covariance)


def good(precision):
    backwards = torch.linalg.cholesky(precision.flip(-2, -1))
    inverse_factor = backwards.flip(-2, -1).mT
    unit = torch.eye(precision.shape[-1], dtype=precision.dtype)
    return torch.linalg.solve_triangular(inverse_factor, unit, upper=False)
