"""Reads and writes the global RNG states of torch, CUDA, `random` and NumPy, each as a byte tensor (a *row*).

A generator that the process does not use, or has not imported, has a row of zeros.
"""

import hashlib
import json
import random
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

KINDS = ("torch", "cuda", "python", "numpy")

_TWISTER = struct.Struct("<625I?d")  # Mersenne Twister: its words, its index, and any cached normal variate
_CUDA_BYTES = 16  # a seed and an offset
# It stands for the seed 0 before any draw, whose row would be all zeros. A real offset is a multiple of 4.
_CUDA_AT_SEED_0 = bytes([0] * 8 + [1] + [0] * 7)


def read(kind: str) -> Tensor:
    if kind == "torch":
        return torch.get_rng_state()
    if kind == "cuda":
        if not torch.cuda.is_initialized():
            return _row(bytes(_CUDA_BYTES))
        return row if (row := torch.cuda.get_rng_state()).any() else _row(_CUDA_AT_SEED_0)
    if kind == "python":
        _, words, normal = random.getstate()
        return _row(_TWISTER.pack(*words, normal is not None, normal or 0))
    numpy: Any = sys.modules.get("numpy.random")
    state = numpy.get_state(legacy=False) if numpy else {}
    if state.get("bit_generator") != "MT19937":
        return _row(bytes(_TWISTER.size))
    return _row(
        _TWISTER.pack(*state["state"]["key"].tolist(), state["state"]["pos"], state["has_gauss"], state["gauss"])
    )


def read_all() -> dict[str, Tensor]:
    return {kind: read(kind) for kind in KINDS}


def write(rows: Mapping[str, Tensor]) -> None:
    for kind, row in rows.items():
        if not row.any():
            continue
        if kind == "torch":
            torch.set_rng_state(row.clone())
        elif kind == "cuda":
            torch.cuda.set_rng_state(torch.zeros_like(row) if row.equal(_row(_CUDA_AT_SEED_0)) else row.clone())
        else:
            *words, has_normal, normal = _TWISTER.unpack(bytes(row.tolist()))
            if kind == "python":
                random.setstate((random.Random.VERSION, tuple(words), normal if has_normal else None))
            else:
                import_module("numpy.random").set_state(("MT19937", words[:-1], words[-1], has_normal, normal))


def seed(*ingredients: Any) -> None:
    """Seeds all generators from these values, which must have the same `repr` in any process."""
    number = int.from_bytes(hashlib.sha256(repr(ingredients).encode()).digest()[:7], "big")
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(number)
    random.seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(divmod(number, 1 << 32))


@contextmanager
def kept() -> Iterator[None]:
    """Restores all RNG states when the block ends."""
    rows = read_all()
    try:
        yield
    finally:
        write(rows)


def _row(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Own:
    """Gives `state_dict` and `load_state_dict` to a random generator that the script has put into the State."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    @staticmethod
    def suits(value: Any) -> bool:
        is_numpys = type(value).__name__ == "Generator" and hasattr(value, "bit_generator")
        return is_numpys or isinstance(value, torch.Generator) or type(value) is random.Random

    def state_dict(self) -> Any:
        if isinstance(self.generator, torch.Generator):
            return {"state": self.generator.get_state()}
        if isinstance(self.generator, random.Random):
            return {"state": self.generator.getstate()}
        return json.loads(json.dumps(self.generator.bit_generator.state, default=lambda array: array.tolist()))

    def load_state_dict(self, saved: Any) -> None:
        if isinstance(self.generator, torch.Generator):
            self.generator.set_state(saved["state"].clone())
        elif isinstance(self.generator, random.Random):
            self.generator.setstate(saved["state"])
        else:
            self.generator.bit_generator.state = saved
