"""Which modules of a PyTorch model break in low precision. Its modules import torch."""
