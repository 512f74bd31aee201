"""Reflectance of absorbing layers in air; depths are in wavelengths."""

import numpy as np


def bad(index, loss, depth):
    stack = np.eye(2, dtype=complex)
    for n, d in zip(index + 1j * loss, depth, strict=True):
        phase = 2 * np.pi * n * d
        c, s = np.cos(phase), np.sin(phase)
        stack = stack @ np.array([[c, -1j * s / n], [-1j * n * s, c]])
    electric, magnetic = stack.sum(axis=1)
    return np.abs((electric - magnetic) / (electric + magnetic)) ** 2


def good(index, loss, depth):
    echo, below = 0j, 1.0
    for n, d in zip((index + 1j * loss)[::-1], depth[::-1], strict=True):
        face = (n - below) / (n + below)
        echo = (face + echo) / (1 + face * echo) * np.exp(4j * np.pi * n * d)
        below = n
    face = (1 - below) / (1 + below)
    return np.abs((face + echo) / (1 + face * echo)) ** 2
