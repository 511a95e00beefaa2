"""Unpickles what another rank has pickled."""

import io
import pickle
from typing import Any

import torch


class Unpickler(pickle.Unpickler):
    """Puts GPU tensors on this process's GPU. torch would use the sender's, and open a context there."""

    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
        return _load_storage if is_storage else super().find_class(module, name)


def loads(data: bytes | bytearray) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _load_storage(data: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
