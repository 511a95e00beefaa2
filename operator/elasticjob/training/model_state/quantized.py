"""Recognizes quantized layers, and the buffers that hold their weights, which are too large to copy in each step."""

from typing import Any

import torch
from torch import Tensor, nn

_NAMES = ("qweight", "qzeros", "weight_packed")  # as in GPTQ, AWQ and compressed-tensors


def has_layers(model: nn.Module) -> bool:
    """Whether transformers or bitsandbytes has quantized any part of the model."""
    return any(getattr(m, "is_quantized", False) is True or hasattr(m, "quant_state") for m in model.modules())


def is_weight(name: str, buffer: Any) -> bool:
    """Whether a module's buffer of that name holds packed weights, which no training changes."""
    is_dense = name in _NAMES and isinstance(buffer, Tensor) and buffer.layout == torch.strided
    return is_dense and buffer.is_contiguous() and not (buffer.is_floating_point() or buffer.is_meta)
