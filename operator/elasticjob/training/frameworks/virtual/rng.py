"""Reads and writes the global RNG states as text, which is cheap to compare and which any checkpoint can hold."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from elasticjob.training.model_state import generators
from elasticjob.training.model_state.generators import KINDS

States = dict[str, str]  # by the kind of generator


def read(kinds: Iterable[str] = KINDS) -> States:
    return {kind: as_text(generators.read(kind)) for kind in kinds}


def write(states: Mapping[str, str]) -> None:
    generators.write(as_rows(states))


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> States:
    """Returns the states in `after` that `before` does not have."""
    return {kind: state for kind, state in after.items() if state != before.get(kind)}


@contextmanager
def replaying(states: Mapping[str, str]) -> Iterator[None]:
    """Runs the block from those states, and then restores the current ones, which already count its draws."""
    with generators.kept():
        write(states)
        yield


def as_text(row: Tensor) -> str:
    return base64.b64encode(row.numpy().tobytes()).decode()  # both frameworks need NumPy


def as_row(text: str) -> Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


def as_rows(states: Mapping[str, str]) -> dict[str, Tensor]:
    return {kind: as_row(text) for kind, text in states.items()}
