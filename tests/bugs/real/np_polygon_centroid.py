"""Centroid of a polygon from its corners."""

import numpy as np


def bad(corners):
    following = np.roll(corners, -1, axis=0)
    wedge = corners[:, 0] * following[:, 1] - corners[:, 1] * following[:, 0]
    if wedge.sum() == 0:
        return corners.mean(axis=0)
    return np.average((corners + following) / 3, axis=0, weights=wedge)


def good(corners):
    local = corners - corners[0]
    following = np.roll(local, -1, axis=0)
    wedge = local[:, 0] * following[:, 1] - local[:, 1] * following[:, 0]
    if wedge.sum() == 0:
        return corners.mean(axis=0)
    return corners[0] + np.average((local + following) / 3, axis=0, weights=wedge)
