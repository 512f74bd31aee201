"""Binary focal loss of positive examples, from logits."""

import torch
import torch.nn.functional as F


def bad(logits, gamma=0.5):
    p = torch.sigmoid(logits)
    miss = 1 - p
    weight = miss.pow(gamma)
    return -weight * F.logsigmoid(logits)


def good(logits, gamma=0.5):
    log_miss = F.logsigmoid(-logits)
    weight = torch.exp(gamma * log_miss)
    return -weight * F.logsigmoid(logits)
