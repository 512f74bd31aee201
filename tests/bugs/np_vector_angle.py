"""Angle in radians between two vectors in three dimensions."""

import numpy as np


def bad(u, v):
    inner = np.dot(u, v)
    lengths = np.linalg.norm(u) * np.linalg.norm(v)
    cosine = np.clip(inner / lengths, -1, 1)
    return np.arccos(cosine)


def good(u, v):
    inner = np.dot(u, v)
    area = np.linalg.norm(np.cross(u, v))
    return np.arctan2(area, inner)
