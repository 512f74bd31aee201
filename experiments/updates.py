"""Updates that training repeats, as they are usually written and with the two usual cures."""

import numpy as np

DECAY, BETA2, SHRINK = 0.999, 0.999, 1e-4


def ema(average, weights):
    return (DECAY * average + (1 - DECAY) * weights).astype(average.dtype)


def ema_kahan(average, lost, weights):
    step = ((1 - DECAY) * (weights - average)).astype(average.dtype) + lost
    new_average = average + step
    new_lost = step - (new_average - average)
    return new_average, new_lost


def ema_float32_copy(average, weights):
    return ema(average.astype(np.float32), weights.astype(np.float32))


def second_moment(moment, grad):
    return (BETA2 * moment + (1 - BETA2) * grad * grad).astype(moment.dtype)


def second_moment_kahan(moment, lost, grad):
    new_moment, new_lost = ema_kahan(moment, lost, grad * grad)
    return new_moment, new_lost


def second_moment_float32_copy(moment, grad):
    return second_moment(moment.astype(np.float32), grad.astype(np.float32))


def weight_decay(weights):
    return (weights - SHRINK * weights).astype(weights.dtype)


def weight_decay_kahan(weights, lost):
    step = lost - (SHRINK * weights).astype(weights.dtype)
    new_weights = weights + step
    new_lost = step - (new_weights - weights)
    return new_weights, new_lost


def weight_decay_float32_copy(weights):
    return weight_decay(weights.astype(np.float32))
