"""A distillation loss between two rows of log-probabilities."""

import torch


class JSD(torch.nn.Module):
    def __init__(self, beta=0.5):
        super().__init__()
        self.beta = beta

    def forward(self, log_q, log_p):
        q, p = log_q.exp(), log_p.exp()
        mixture = self.beta * p + (1 - self.beta) * q
        log_m = torch.log(mixture)
        loss = self.beta * p * log_p + (1 - self.beta) * q * log_q - mixture * log_m
        return loss.sum(dim=-1).mean()
