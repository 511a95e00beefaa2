"""Runs a framework's own training loop under the library, so that it can be resized. It runs in the worker's process.

The job is the run that its script describes at the full size. `loading` shows the script that size while it sets itself
up. `batches` and `passes` then let fewer ranks do the work of that many, and `checks` stops a script for which that is
not exact. An adapter enters its framework's loop anew in each round, around the live model, and is imported only when
its framework is. A job that is `held` runs the framework's stock loop instead.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from elasticjob.training.frameworks import loading


def install(words: list[str], module: ModuleType, exit_with: Callable[[BaseException], None]) -> None:
    """Prepares a new worker, once it has imported torch or a framework. `words` are those of `LOADING_VARIABLE`."""
    mode, true_size, full_size, steps = words
    loading.configure(mode, int(true_size), int(full_size), int(steps), exit_with)
    if module.__name__ != "torch":
        framework = "trainer" if module.__name__.startswith("transformers") else "lightning"
        import_module(f"{__name__}.{framework}.{'held' if mode == 'Held' else 'adapter'}").adapt(module)
