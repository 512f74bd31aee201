"""The PyTorch adapter. Importing this package imports torch."""

from importlib.util import find_spec

from stablab.errors import StablabError

if find_spec("torch") is None:
    raise StablabError("PyTorch is not installed. Install it with: pip install 'stablab[torch]'")

from stablab.tracing.torch.adapter import TorchAdapter

ADAPTER = TorchAdapter()

__all__ = ["ADAPTER", "TorchAdapter"]
