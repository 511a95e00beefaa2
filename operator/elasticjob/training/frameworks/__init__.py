"""Runs a framework's own training loop under the library, for `resizePolicy: InPlace`. It runs in the worker's process.

The job is the run that its script describes at the full size. `loading` shows the script that size while it sets itself
up. `batches` and `passes` then let fewer ranks do the work of that many. An adapter enters its framework's loop anew in
each round, around the live model, and is imported only when its framework is.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

# By the module that defines the framework's `Trainer`.
_ADAPTERS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def install(true_size: int, after_import: Callable[[str, Callable[[ModuleType], None]], None]) -> None:
    """Prepares a new worker, once it has imported torch. `true_size` is its round's, or 0 if it has none yet."""
    import_module(f"{__name__}.loading").begin(true_size)

    def adapt(module: ModuleType) -> None:
        import_module(f"{__name__}.{_ADAPTERS[module.__name__]}.adapter").adapt(module)

    for name in _ADAPTERS:
        after_import(name, adapt)
