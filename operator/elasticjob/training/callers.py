"""Tells the script's code from the frameworks', and finds out which of them has made a call."""

import ast
import functools
import inspect
import sys
import textwrap
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

FRAMEWORKS = frozenset(
    {"torch", "accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}
    | {"lightning_utilities", "elasticjob"}
)
# A call made from inside these modules counts as the framework's, whoever has called them.
_INTERNAL = (
    *("torch.nn.", "torch.autograd", "torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._"),
    *(
        "torch.distributed.device_mesh",
        "transformers.trainer",
        "torchmetrics",
    ),
)
_APPLIES_FUNCTIONS = "torch.autograd.function"  # which `torch.distributed.nn` and Lightning's `all_gather` go through
_LOGGING = ("log", "log_dict")


class Call(NamedTuple):
    """A call from the script into a framework."""

    frame: FrameType
    entry: str  # the name of the function that the script has called

    @property
    def place(self) -> str:
        return f"{Path(self.frame.f_code.co_filename).name}:{self.frame.f_lineno}"


@functools.cache
def is_framework(module: str) -> bool:
    """Whether that module is a framework's or the standard library's. Any other counts as the script's."""
    package = module.partition(".")[0]
    return package in FRAMEWORKS or package in sys.stdlib_module_names


@functools.cache
def is_installed(module: str) -> bool:
    """Whether that module comes from a package that pip has installed, or from Python itself."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    if package == "__main__":
        return False
    if is_framework(package) or file is None:
        return True
    folder = Path(file).parents[1 if Path(file).stem == "__init__" else 0]
    return any(folder.glob("*.dist-info"))


def is_the_scripts(function: Any) -> bool:
    """Whether no installed package has defined that function, class or callable object."""
    return not is_installed(getattr(getattr(function, "func", function), "__module__", None) or "")


@functools.cache
def source_of(code: CodeType) -> ast.Module | None:
    """Returns a function's syntax tree, or None if it has no source file or is only a part of a line."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of a frame's variables.

    Before Python 3.13, reading those leaves a snapshot on the frame, which would keep a model that the script deletes.
    """
    snapshot = frame.f_locals
    found, is_of_a_function = dict(snapshot), frame.f_code.co_flags & inspect.CO_OPTIMIZED
    # The references are the frame's, ours and the argument. One more is the script's, from `locals()`.
    if sys.version_info < (3, 13) and is_of_a_function and sys.getrefcount(snapshot) == 3:
        snapshot.clear()
    return found


def script_call() -> Call | None:
    """Returns the script's call that has led to the caller's caller, or None if a framework acts for itself."""
    entry = sys._getframe(1).f_code.co_name
    for frame, _ in walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__") or ""
        if not is_framework(module):
            return Call(frame, entry)
        entry = frame.f_code.co_name
        is_internal = module.startswith(_INTERNAL) and module != _APPLIES_FUNCTIONS
        if is_internal or entry in _LOGGING or "logger_connector" in module or _is_ours(module):
            break
    return None


def _is_ours(module: str) -> bool:
    """Whether the module is in this library.

    The agent's and `loading`'s wrappers only forward calls, so don't count.
    """
    return module.startswith("elasticjob.training.") and not module.endswith(".loading")
