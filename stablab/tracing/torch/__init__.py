"""The PyTorch adapter. Importing this package imports torch."""

from stablab.tracing.torch.adapter import TorchAdapter

ADAPTER = TorchAdapter()

__all__ = ["ADAPTER", "TorchAdapter"]
