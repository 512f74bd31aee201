"""A binomial model's link, from the linear predictor to the mean."""

import numpy as np


class LogitLink:
    def __init__(self, trials=1):
        self.trials = trials

    def mean(self, predictor):
        odds = np.exp(predictor)
        return self.trials * odds / (odds + 1)
