"""Takes a fingerprint of each tensor that a script saves.

That happens as it is saved, so the command needs no torch, and does not have to know a checkpoint's path or format.
"""

import functools
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from elasticjob.agent.recording import fingerprints
from elasticjob.protocol.recording import Fingerprint

_VALUES = 32
_COMMITS = 5  # between two fingerprints of the library's State
_SAVES_PIECES = ("torch.distributed.", "elasticjob.training.")
_PER_RANK = ("running_mean", "running_var")  # BatchNorm's, which go on from another rank's if rank 0 is lost


class SaveWatcher:
    """Counts the script's saves, and calls back with the tensors in each."""

    def __init__(self, on_save: Callable[[dict[str, Fingerprint]], None]) -> None:
        self.count, self._on_save = 0, on_save

    def watch_torch(self, torch: Any) -> None:
        torch.save = self._watched(torch.save, "obj")

    def watch_distributed_checkpoints(self, checkpoints: Any) -> None:
        checkpoints.save = self._watched(checkpoints.save, "state_dict")

    def watch_safetensors(self, safetensors: Any) -> None:
        """Wraps `save_file` in every loaded module, since a forked worker's packages have already imported it."""
        save = safetensors.save_file
        watched = self._watched(save, "tensors", OrderedDict)
        for module in [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]:
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
            names.update({name: watched for name, value in list(names.items()) if value is save})

    def watch_library(self, states: Any) -> None:
        """Records the library's State every few commits. Its real saves are timed, so two runs' would not line up."""
        commit = states.State.commit

        @functools.wraps(commit)
        def commit_and_note(state: Any) -> None:
            commit(state)
            if state.step % _COMMITS == 0:
                self._note(state._replica.export())

        states.State.commit = commit_and_note

    def _watched(self, save: Any, keyword: str, convert: Callable[[Any], Any] = lambda saved: saved) -> Any:
        @functools.wraps(save)
        def watched_save(*arguments: Any, **keywords: Any) -> Any:
            result = save(*arguments, **keywords)
            if keywords.get("_use_new_zipfile_serialization", True):  # else a tensor is being pickled
                self.count += 1
                if not _is_a_piece(saved := arguments[0] if arguments else keywords[keyword]):
                    self._note(convert(saved))
            return result

        return watched_save

    def _note(self, saved: Any) -> None:
        self._on_save({name: fingerprints.of_tensor(t, min(t.numel(), _VALUES)) for name, t in _tensors(saved)})


def _is_a_piece(saved: Any) -> bool:
    """Whether `saved` is one tensor of a sharded checkpoint, whose shape depends on the number of ranks."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return isinstance(saved, sys.modules["torch"].Tensor) and any(name.startswith(_SAVES_PIECES) for name in callers)


def _tensors(value: Any, path: tuple[Any, ...] = (), is_a_modules: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields the tensors that should not depend on the number of ranks, each named by its keys and its shape.

    That leaves out uint8 tensors, which are RNG states, and scalars outside a module, such as rank 0's last loss.
    """
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.Module):
        yield from _tensors(dict(value.named_parameters()) | dict(value.named_buffers()), path, is_a_modules=True)
    elif isinstance(value, Mapping):
        for key, item in list(value.items()):
            yield from _tensors(item, (*path, key), is_a_modules or isinstance(value, OrderedDict))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from _tensors(item, (*path, number))
    elif type(value).__name__ in ("Tensor", "Parameter", "DTensor") and isinstance(value, torch.Tensor):
        name = ".".join(map(str, path))
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)
        is_wanted = value.dtype is not torch.uint8 and not name.endswith(_PER_RANK)
        if is_dense and is_wanted and value.numel() > (0 if is_a_modules else 1):
            yield f"{name or 'a tensor'} {list(value.shape)}", value
