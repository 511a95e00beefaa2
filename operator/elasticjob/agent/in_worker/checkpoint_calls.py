"""Tells a listener what a script saves and loads with torch, safetensors and `torch.distributed.checkpoint`."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from elasticjob.agent.in_worker.callers import called_by
from elasticjob.agent.in_worker.weights import SavedContents, contents_of

AfterImport = Callable[[str, Callable[[Any], None]], None]

_DCP = "torch.distributed.checkpoint"
_SAVE_PARTS = (f"{_DCP}.", "torch.distributed.optim.")  # these call `torch.save` for each tensor, or to send it


class Save(NamedTuple):
    """A description of one call that saves."""

    contents: SavedContents
    path: str  # empty for a buffer or a stream
    is_collective: bool = False


class Listener:
    """Receives each save and load. To stop the script it must raise a `BaseException` that is not an `Exception`."""

    def __init__(self, check_save: Callable[[Save], None]) -> None:
        self._check_save = check_save

    @property
    def wants_loads(self) -> bool:
        return False

    def before_save(self, save: Save) -> None:
        self._check_save(save)

    def after_save(self, save: Save) -> None:
        """Handles a save that has returned."""

    def after_load(self, contents: SavedContents | None) -> None:
        """Handles a load. `contents` is None if what was loaded could not be inspected."""

    def watch(self, after_import: AfterImport) -> None:
        """Wraps the functions that save and load, each as its module is imported."""

        def on_import(name: str, wrap: Callable[[Listener, Any], None]) -> None:
            def wrap_if_possible(module: Any) -> None:
                with suppress(AttributeError):  # another release of that package
                    wrap(self, module)

            after_import(name, wrap_if_possible)

        on_import("torch", _watch_torch)
        on_import("safetensors", _watch_safe_open)
        on_import("safetensors.torch", _watch_safetensors)
        on_import(f"{_DCP}.state_dict_saver", _watch_distributed_save)
        on_import(f"{_DCP}._async_process_executor", _watch_saving_process)
        on_import(f"{_DCP}.state_dict_loader", _watch_distributed_load)


def path_of(target: Any) -> str:
    """Returns the absolute path of a file name or an open file, a URL unchanged, and "" for anything else."""
    name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    if not isinstance(name, str | os.PathLike):
        return ""
    return path if "://" in (path := os.fsdecode(name)) else os.path.abspath(path)


def _watch_torch(listener: Listener, _: Any) -> None:
    def describe(obj: Any, f: Any, *_: Any, **__: Any) -> Save | None:
        is_pickled = isinstance(obj, torch.TypedStorage | torch.UntypedStorage)  # as in `broadcast_object_list`
        return None if is_pickled or called_by(_SAVE_PARTS) else Save(contents_of(obj), path_of(f))

    def unless_copied(result: Any, module: Any, state_dict: Any, *_: Any, **__: Any) -> SavedContents:
        """Returns the contents of a state dict that may have come from a file reader that is not wrapped.

        A dict with `_metadata` came from `torch.load` or from another module, and counts as empty.
        """
        return SavedContents() if hasattr(state_dict, "_metadata") else contents_of(state_dict)

    # Under both names, or the functions could no longer be pickled.
    torch.save = torch.serialization.save = _saving(torch.save, listener, describe)
    torch.load = torch.serialization.load = _loading(torch.load, listener, _of_result)
    modules: Any = torch.nn.Module
    modules.load_state_dict = _loading(modules.load_state_dict, listener, unless_copied)


def _watch_safetensors(listener: Listener, module: Any) -> None:
    def describe(tensors: Any, filename: Any, *_: Any, **__: Any) -> Save:
        return Save(contents_of(tensors), path_of(filename))

    _replace_everywhere(module.save_file, _saving(module.save_file, listener, describe))
    _replace_everywhere(module.load, _loading(module.load, listener, _of_result))


def _watch_safe_open(listener: Listener, module: Any) -> None:
    """Wraps `safe_open`, through which both `load_file` and `from_pretrained` read."""

    def describe(file: Any, *_: Any, **__: Any) -> SavedContents:
        keys = set(file.keys())
        return SavedContents({tuple(file.get_slice(key).get_shape()) for key in keys}, keys)

    real = module.safe_open

    class Watched(type):
        """Keeps `safe_open` a class, which annotations and `isinstance` need. The real one can't be subclassed."""

        __call__ = staticmethod(_loading(real, listener, describe))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    _replace_everywhere(real, Watched("safe_open", (), {"__module__": module.__name__, "__doc__": real.__doc__}))


def _watch_distributed_save(listener: Listener, module: Any) -> None:
    """Wraps `_save_state_dict`, which `save` and a threaded `async_save` call.

    That function returns once all ranks have written.
    """

    def describe(state_dict: Any, storage_writer: Any, *_: Any, **keywords: Any) -> Save:
        return Save(contents_of(state_dict), path_of(getattr(storage_writer, "checkpoint_id", None)), True)

    module._save_state_dict = _saving(module._save_state_dict, listener, describe)


def _watch_saving_process(listener: Listener, module: Any) -> None:
    def describe(_: Any, staged_state_dict: Any, **keywords: Any) -> Save:
        target = keywords.get("checkpoint_id") or getattr(keywords.get("storage_writer"), "checkpoint_id", None)
        return Save(contents_of(staged_state_dict), path_of(target), True)

    module._AsyncCheckpointProcess.save = _saving(module._AsyncCheckpointProcess.save, listener, describe)


def _watch_distributed_load(listener: Listener, module: Any) -> None:
    module._load_state_dict = _loading(
        module._load_state_dict, listener, lambda result, state_dict, *_, **__: contents_of(state_dict)
    )


def _of_result(result: Any, *_: Any, **__: Any) -> SavedContents:
    return contents_of(result)


def _saving(function: Any, listener: Listener, describe: Callable[..., Save | None]) -> Any:
    @functools.wraps(function)
    def watched_save(*arguments: Any, **keywords: Any) -> Any:
        save = None
        with suppress(Exception):
            if save := describe(*arguments, **keywords):
                listener.before_save(save)
        result = function(*arguments, **keywords)
        with suppress(Exception):
            if save:
                listener.after_save(save)
        return result

    return watched_save


def _loading(function: Any, listener: Listener, describe: Callable[..., SavedContents]) -> Any:
    @functools.wraps(function, updated=() if inspect.isclass(function) else functools.WRAPPER_UPDATES)
    def watched_load(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        if listener.wants_loads:
            contents = None
            with suppress(Exception):
                contents = describe(result, *arguments, **keywords)
            listener.after_load(contents)
        return result

    return watched_load


def _replace_everywhere(old: Any, new: Any) -> None:
    """Replaces `old` with `new` in loaded modules, under any name.

    A forked worker has already imported its packages.
    """
    for module in sys.modules.copy().values():
        if type(module) is type(sys) and not module.__dict__.get("__name__", "").startswith(("torch.", "sympy.")):
            names = module.__dict__
            names.update({name: new for name, value in names.copy().items() if value is old})
