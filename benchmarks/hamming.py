"""The cancellation exercises of chapter 3 of Hamming's Numerical Methods for Scientists and
Engineers, as commonly quoted, with ranges that reach their cancellations."""

import numpy as np

LARGE, SMALL, STEP = (1, 1e15), (-1, 1), (1e-15, 1e-2)
COEFFICIENTS = {"a": (1e-3, 1e3), "b": (-1e9, 1e9), "c": (-1e3, 1e3)}


def sqrt_step(x):
    return np.sqrt(x + 1) - np.sqrt(x)


def rsqrt_step(x):
    return 1 / np.sqrt(x) - 1 / np.sqrt(x + 1)


def cbrt_step(x):
    return np.cbrt(x + 1) - np.cbrt(x)


def nth_root_step(x, n):
    return (x + 1) ** (1 / n) - x ** (1 / n)


def log_step(x):
    return np.log(x + 1) - np.log(x)


def atan_step(x):
    return np.arctan(x + 1) - np.arctan(x)


def reciprocal_step(x):
    return 1 / (x + 1) - 1 / x


def second_difference(x):
    return 1 / (x + 1) - 2 / x + 1 / (x - 1)


def log_integral(n):
    return (n + 1) * np.log(n + 1) - n * np.log(n) - 1


def sin_step(x, h):
    return np.sin(x + h) - np.sin(x)


def cos_step(x, h):
    return np.cos(x + h) - np.cos(x)


def tan_step(x, h):
    return np.tan(x + h) - np.tan(x)


def versine_over_sine(x):
    return (1 - np.cos(x)) / np.sin(x)


def versine_over_square(x):
    return (1 - np.cos(x)) / (x * x)


def cotangent_gap(x):
    return 1 / x - 1 / np.tan(x)


def sine_gap_over_tangent_gap(x):
    return (x - np.sin(x)) / (x - np.tan(x))


def exp_less_one(x):
    return np.exp(x) - 1


def scaled_exp_less_one(a, x):
    return np.exp(a * x) - 1


def exp_second_difference(x):
    return np.exp(x) - 2 + np.exp(-x)


def exp_ratio(x):
    return np.exp(x) / (np.exp(x) - 1)


def root_of_exp_ratio(x):
    return np.sqrt((np.exp(2 * x) - 1) / (np.exp(x) - 1))


def exp_quotient(a, b, h):
    return h * (np.exp((a + b) * h) - 1) / ((np.exp(a * h) - 1) * (np.exp(b * h) - 1))


def ratio_of_logs(x):
    return np.log(1 - x) / np.log(1 + x)


def log_of_ratio(h):
    return np.log((1 - h) / (1 + h))


def quadratic_plus(a, b, c):
    return (-b + np.sqrt(b * b - 4 * a * c)) / (2 * a)


def quadratic_minus(a, b, c):
    return (-b - np.sqrt(b * b - 4 * a * c)) / (2 * a)


def half_quadratic_plus(a, b, c):
    return (-b + np.sqrt(b * b - a * c)) / a


def half_quadratic_minus(a, b, c):
    return (-b - np.sqrt(b * b - a * c)) / a


RANGES = {
    "sqrt_step": {"x": LARGE},
    "rsqrt_step": {"x": LARGE},
    "cbrt_step": {"x": LARGE},
    "nth_root_step": {"x": LARGE, "n": (2, 20)},
    "log_step": {"x": LARGE},
    "atan_step": {"x": LARGE},
    "reciprocal_step": {"x": LARGE},
    "second_difference": {"x": (2, 1e15)},
    "log_integral": {"n": LARGE},
    "sin_step": {"x": (-10, 10), "h": STEP},
    "cos_step": {"x": (-10, 10), "h": STEP},
    "tan_step": {"x": (-1.5, 1.5), "h": STEP},
    "versine_over_sine": {"x": SMALL},
    "versine_over_square": {"x": SMALL},
    "cotangent_gap": {"x": SMALL},
    "sine_gap_over_tangent_gap": {"x": SMALL},
    "exp_less_one": {"x": SMALL},
    "scaled_exp_less_one": {"a": (-10, 10), "x": SMALL},
    "exp_second_difference": {"x": SMALL},
    "exp_ratio": {"x": SMALL},
    "root_of_exp_ratio": {"x": SMALL},
    "exp_quotient": {"a": (0.1, 10), "b": (0.1, 10), "h": STEP},
    "ratio_of_logs": {"x": (-0.9, 0.9)},
    "log_of_ratio": {"h": (-0.9, 0.9)},
    "quadratic_plus": COEFFICIENTS,
    "quadratic_minus": COEFFICIENTS,
    "half_quadratic_plus": COEFFICIENTS,
    "half_quadratic_minus": COEFFICIENTS,
}
