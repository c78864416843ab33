"""The arrays of a `Quantized` as PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch

from kernfold._core.errors import ValidationError
from kernfold._core.torch.context import as_tensor, device_named
from kernfold._matmul.problems.formats import Packed


def moved(packed: Packed, device: torch.device | str | int, non_blocking: bool) -> Packed:
    device = device_named(device)

    def move(array: Any) -> torch.Tensor:
        if isinstance(array, jax.core.Tracer):
            raise ValidationError("These weights are traced, so they have no values yet. Move them outside jit.")
        array = array if isinstance(array, torch.Tensor) else as_tensor(np.asarray(array))
        return array.to(device, non_blocking=non_blocking)

    return jax.tree.map(move, packed)
