"""Runs a framework's own training loop under the library, so that it can be resized. It runs in the worker's process.

A job must give the run that its script would give at the full size. The ranks of that run are the *virtual ranks*.
`loading` shows the script the full size during its setup. `virtual` then lets each process do the work of several
virtual ranks, and `checks` stops a script for which that is not exact. An adapter re-enters its framework's
loop in each round, with the live model, and is imported only when its framework is. A job that is `held` runs the
framework's stock loop instead.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from elasticjob.protocol.environment import LOADING_VARIABLE
from elasticjob.training.frameworks import hidden, loading
from elasticjob.training.frameworks.virtual import last_node


def install(
    start: tuple[dict[str, str], float], module: ModuleType, exit_with: Callable[[BaseException], None]
) -> None:
    """Prepares a new worker, once it has imported torch or a framework. `start` has its first variables and time."""
    loading.start = last_node.Start(*start)
    mode, true_size, full_size, steps = loading.start.environment[LOADING_VARIABLE].split()
    loading.configure(mode, int(true_size), int(full_size), int(steps), exit_with)
    if module.__name__ != "torch":
        framework = "trainer" if module.__name__.startswith("transformers") else "lightning"
        if framework == "trainer":
            hidden.keep_own_files_off_the_hub()
        import_module(f"{__name__}.{framework}.{'held' if mode == 'Held' else 'adapter'}").adapt(module)
