"""Recognises the buffers in which a quantized model keeps its weights. They are too large to copy in each step."""

from typing import Any

import torch
from torch import Tensor

_NAMES = ("qweight", "qzeros", "weight_packed")  # as in GPTQ, AWQ and compressed-tensors


def is_weight(name: str, buffer: Any) -> bool:
    """Whether a module's buffer of that name holds packed weights, which no training changes."""
    is_dense = name in _NAMES and isinstance(buffer, Tensor) and buffer.layout == torch.strided
    return is_dense and buffer.is_contiguous() and not (buffer.is_floating_point() or buffer.is_meta)
