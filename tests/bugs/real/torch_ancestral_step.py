"""One ancestral diffusion step between two noise levels."""

import torch


class Sampler:
    def split(self, now, nxt):
        fresh = (nxt**2 * (now**2 - nxt**2) / now**2) ** 0.5
        kept = (nxt**2 - fresh**2) ** 0.5
        return fresh, kept

    def step(self, sample, eps, noise, now, nxt):
        fresh, kept = self.split(now, nxt)
        return torch.addcmul(sample + eps * (kept - now), noise, fresh)


class SafeSampler(Sampler):
    def split(self, now, nxt):
        share = nxt / now
        return nxt * ((1 - share) * (1 + share)) ** 0.5, nxt * share


bad = Sampler().step
good = SafeSampler().step
