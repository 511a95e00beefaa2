"""Installs the hooks as any Python starts in the trainer's container. It imports almost nothing, so it is quick.

Like `sitecustomize`, it has to run on Pythons that are too old for the agent.
"""

import gc
import os
import sys
import time
from importlib import util

from elasticjob.agent.refusal import refuse
from elasticjob.protocol.environment import FORK_SERVER_VARIABLE, LOADING_VARIABLE, RECORDING_VARIABLE, REPORTS_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

OLDEST_PYTHON = (3, 10)
OLDEST_TORCH = (2, 4)
_ACCELERATE = "accelerate.commands.launch"
_TRAINERS = ("transformers.trainer", "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def run() -> None:
    """Installs the hooks that this process needs, as the fork server, torchrun or a worker."""
    if FORK_SERVER_VARIABLE in os.environ:
        from elasticjob.agent.in_worker import fork_server

        fork_server.serve()  # returns only in a worker, whose interpreter then runs the script as usual
    _deal_with_other_launchers()
    if _is_torchrun():
        gc.disable()  # until torch is imported: collections find nothing there, and take a quarter of the time
    after_import("torch.distributed.launcher.api", _replace_launch_agent)
    if REPORTS_VARIABLE in os.environ and sys.version_info >= OLDEST_PYTHON:
        from elasticjob.agent.in_worker import reports

        reports.start(os.environ[REPORTS_VARIABLE], after_import)
        if RECORDING_VARIABLE in os.environ:
            from elasticjob.agent.recording import recorder

            recorder.start(os.environ[RECORDING_VARIABLE], after_import)
    if LOADING_VARIABLE in os.environ:
        start = dict(os.environ), time.monotonic()
        words = os.environ.pop(LOADING_VARIABLE).split()  # popped, so that the script's subprocesses are not patched
        # Outside the mode SameRun, the script may have its own loop, so patch nothing until it imports a framework.
        for name in ("torch", *_TRAINERS) if words[0] == "SameRun" else _TRAINERS:
            after_import(name, lambda module: _adapt_frameworks(start, module))


def after_import(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Calls back once that module has been imported. It does not import it, because most Pythons never need it."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


class _ImportHook:
    """Calls back after a module is imported. It stays until then, as `find_spec` may be only an existence check."""

    def __init__(self, name: str, callback: "Callable[[ModuleType], None]") -> None:
        self._name, self._callback, self._is_looking = name, callback, False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call(module: "ModuleType") -> None:
                loader.exec_module = execute
                sys.meta_path.remove(self)
                execute(module)
                self._callback(module)

            loader.exec_module = execute_then_call
        return spec


def _adapt_frameworks(start: "tuple[dict[str, str], float]", module: "ModuleType") -> None:
    from elasticjob.agent.in_worker import reports
    from elasticjob.training import frameworks

    frameworks.install(start, module, reports.exit_with)


def _replace_launch_agent(launcher: "Any") -> None:
    """Makes torchrun start our agent. Every way of starting torchrun ends in `launch_agent`, with its flags parsed."""

    def launch_agent(config: "Any", entrypoint: "Any", args: "Any", **_: "Any") -> "Any":
        _check_versions(sys.version_info[:2], sys.modules["torch"].__version__)
        if REPORTS_VARIABLE in os.environ:
            refuse("UnsupportedLauncher", "The script starts a launcher of its own. Run `torchrun train.py` instead.")
        from elasticjob.agent import launch

        gc.freeze()
        gc.enable()
        return launch.launch_agent(config, entrypoint, args)

    launcher.launch_agent = launch_agent


def _check_versions(python: "tuple[int, ...]", torch: str) -> None:
    if python < OLDEST_PYTHON:
        found, needed = (".".join(map(str, version)) for version in (python, OLDEST_PYTHON))
        refuse("UnsupportedPython", f"The image has Python {found}. Use {needed} or later, or `launcher: Torchrun`.")
    if tuple(int(part) for part in torch.split(".")[:2]) < OLDEST_TORCH:
        needed = ".".join(map(str, OLDEST_TORCH))
        refuse("UnsupportedTorch", f"The image has torch {torch}. Use {needed} or later, or `launcher: Torchrun`.")


def _is_torchrun() -> bool:
    words = getattr(sys, "orig_argv", [])[1:3]
    return words == ["-m", "torch.distributed.run"] or any(word.endswith("/torchrun") for word in words[:1])


def _deal_with_other_launchers() -> None:
    """Adapts accelerate's launcher and stops DeepSpeed's. Either would run a separate training in each pod."""
    program, *arguments = getattr(sys, "argv", [""])
    if program.rpartition("/")[2] == "deepspeed":
        refuse("UnsupportedLauncher", "deepspeed would train separately in each pod. Use `torchrun train.py ARGS`.")
    if program == "-m" and getattr(sys, "orig_argv", [""])[-len(arguments) - 1 :][0] == _ACCELERATE:
        from elasticjob.agent.boot import accelerate_launch

        accelerate_launch.run_as_import()
    after_import(_ACCELERATE, _adapt_accelerate)


def _adapt_accelerate(launch: "ModuleType") -> None:
    from elasticjob.agent.boot import accelerate_launch

    accelerate_launch.adapt(launch)
