"""Weights of a Gaussian process's basis functions, from its spectral density."""

import math

import torch


def spectral_density(frequencies, scale, length):
    constant = scale**2 * math.sqrt(2 * math.pi) * length
    return constant * torch.exp(-0.5 * (length * frequencies) ** 2)


def basis_weights(frequencies, scale, length):
    return torch.sqrt(spectral_density(frequencies, scale, length))
