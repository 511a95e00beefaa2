"""Saves and loads torch's archives, with the errors and the checks that torch itself lacks."""

import io
import pickle
import zipfile
from typing import IO, Any

import torch

from elasticjob.training.errors import Torn
from elasticjob.training.model_state import trees
from elasticjob.training.model_state.replica import Tree


def save(value: Any, file: IO[bytes]) -> None:
    """Calls `torch.save`, and raises the underlying write error, which torch hides behind a vague one."""
    try:
        torch.save(value, file)
    except RuntimeError as error:
        raise (error.__context__ or error) from None


def load(data: bytes) -> Any:
    """Checks and loads an archive. It takes bytes, since `zipfile` would report a storage error as corruption."""
    check(file := io.BytesIO(data))
    return torch.load(file, map_location="cpu", weights_only=True)


def check(file: IO[bytes]) -> None:
    """Raises `Torn` unless the archive's CRCs match.

    It skips zero CRCs, which torch writes if told not to compute them.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in filter(lambda entry: entry.CRC, archive.infolist()):
                with archive.open(entry) as data:
                    while data.read(1 << 22):
                        pass
    except (zipfile.BadZipFile, EOFError) as error:
        raise Torn(str(error)) from error
    file.seek(0)


def check_version(tree: Any, version: int, location: str) -> None:
    if (found := tree.get("version") if isinstance(tree, dict) else None) != version:
        raise ValueError(f"{location} has format version {found}, and this elasticjob reads version {version}.")


def loadable(tree: Tree) -> Tree:
    """Returns the tree, after checking that `weights_only` can load it. At load time it would be too late."""
    parts = {f"state.{name}": part for name, part in (tree["objects"] | tree["values"]).items()}
    for name, part in (parts | {"The state_dict of the Stream's data": tree.get("cursors")}).items():
        outline: Any = trees.replace(part, torch.Tensor, lambda *_: None)
        try:
            torch.save(outline, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise TypeError(
                f"{name} can't go into a checkpoint. Use tensors, numbers, strings, lists and dictionaries, or "
                "allow its class with torch.serialization.add_safe_globals."
            ) from error
    return tree
