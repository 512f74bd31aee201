"""The angle through which a quaternion (w, x, y, z) turns."""

import numpy as np


class Quaternion:
    def __init__(self, parts):
        self.w, self.vector = parts[0], parts[1:]

    @property
    def magnitude(self):
        return np.sqrt(self.w**2 + np.sum(self.vector**2))

    @property
    def angle(self):
        return 2 * np.arccos(self.w / self.magnitude)


def angle_of(q):
    return Quaternion(q).angle
