"""The adapter for a function that runs under autocast."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from stablab.formats import Array, is_narrow
from stablab.tracing.adapter import Computed, Trace
from stablab.tracing.torch.adapter import TorchAdapter
from stablab.tracing.torch.autocast import autocast, cudas_rules


class AutocastAdapter(TorchAdapter):
    """Arguments come in the format, as activations do, and a module stays in float32."""

    def prepare(self, function: Callable[..., Any], dtype: DTypeLike) -> Callable[..., Any]:
        return super().prepare(function, np.float32 if is_narrow(dtype) else dtype)

    def with_weights(
        self, function: Callable[..., Any], weights: Mapping[str, Any]
    ) -> Callable[..., Any]:
        wide = {k: x.to(torch.promote_types(x.dtype, torch.float32)) for k, x in weights.items()}
        return super().with_weights(function, wide)

    def run(
        self,
        function: Callable[..., Any],
        batch: Mapping[str, Array],
        cotangents: Sequence[Array] | None = None,
    ) -> Computed:
        with cudas_rules():
            return super().run(self._under_autocast(function), batch, cotangents)

    def _trace(self, recording: Any, function: Callable[..., Any], *others: Any) -> Trace:
        with cudas_rules():
            return super()._trace(recording, self._under_autocast(function), *others)

    def _under_autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Only its forward pass is, as in training."""

        def called(*tensors: torch.Tensor) -> Any:
            floats = (x.dtype for x in tensors if x.is_floating_point())
            if (dtype := next((x for x in floats if x.itemsize == 2), None)) is None:
                return function(*tensors)
            with autocast(self.device, dtype):
                return function(*tensors)

        return called
