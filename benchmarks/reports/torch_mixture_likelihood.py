"""The likelihood of each pixel under a mixture of templates."""

import torch


class TemplateMixture(torch.nn.Module):
    def __init__(self, std=0.1):
        super().__init__()
        self.std = std

    def forward(self, pixels, templates, logits):
        log_weights = torch.log_softmax(logits, dim=0)
        terms = [
            log_weight - 0.5 * ((pixels - template) / self.std) ** 2
            for log_weight, template in zip(log_weights, templates, strict=True)
        ]
        return torch.log(torch.exp(torch.stack(terms)).sum(dim=0))
