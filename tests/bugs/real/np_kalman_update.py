"""Covariance after a Kalman measurement update."""

import numpy as np


def _gain(cov, sensor, noise):
    innovation = np.dot(sensor, np.dot(cov, sensor.T)) + noise
    return np.dot(cov, np.dot(sensor.T, np.linalg.pinv(innovation)))


def bad(cov, sensor, noise):
    gain = _gain(cov, sensor, noise)
    return cov - np.dot(gain, np.dot(sensor, cov))


def good(cov, sensor, noise):
    gain = _gain(cov, sensor, noise)
    rest = np.eye(len(cov), dtype=cov.dtype) - gain @ sensor
    return rest @ cov @ rest.T + gain @ noise @ gain.T
