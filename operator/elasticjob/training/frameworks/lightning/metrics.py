"""Follows the states of a Lightning script's torchmetrics, which are in no `state_dict`."""

import copy
from typing import Any

from torch import Tensor, nn

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import package_of
from elasticjob.training.frameworks.script_state import containers
from elasticjob.training.frameworks.script_state.owners import by_class

_EXTREMES = ("dim_zero_max", "dim_zero_min")


def of(trainer: Any) -> dict[str, Any]:
    """Returns the metrics of the module and of the callbacks, also inside lists and dictionaries, by their paths."""
    model = trainer.lightning_module
    modules = dict(model.named_modules())
    for key, owner in by_class([model, *trainer.callbacks]).items():
        for name, value in vars(owner).items():
            for path, leaf in containers.leaves(value) if name not in ("_modules", "_trainer") else ():
                if isinstance(leaf, nn.Module) and leaf is not model:
                    modules |= dict(leaf.named_modules(prefix=f"{key.removesuffix(' 1')}.{name}{path}"))
    found = {id(module): (path, module) for path, module in reversed(modules.items()) if hasattr(module, "_reductions")}
    return {path: m for path, m in found.values() if any(package_of(k) == "torchmetrics" for k in type(m).__mro__)}


def is_an_extreme(metric: Any) -> bool:
    """Whether it keeps only the highest or lowest value so far. Any rank's copy of that may stand for another's."""
    reductions = metric._reductions.values()
    return bool(reductions) and all(getattr(reduction, "__name__", "") in _EXTREMES for reduction in reductions)


def read_extremes(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the states of the metrics that keep a best value so far."""
    return {
        path: {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
        for path, metric in metrics.items()
        if is_an_extreme(metric)
    }


def restore_extremes(metrics: dict[str, Any], saved: dict[str, dict[str, Any]]) -> None:
    for path in saved.keys() & metrics.keys():
        device = metrics[path].device
        states = {name: v.to(device, copy=True) if isinstance(v, Tensor) else v for name, v in saved[path].items()}
        vars(metrics[path]).update(states, _computed=None)


class ByRank:
    """Gives each further rank of a process new states for one evaluation."""

    def __init__(self, trainer: Any) -> None:
        self._metrics = of(trainer)
        self._updated: set[str] = set()  # by a further rank
        self._running: set[str] = set()  # the sums that the first rank has not reset

    def new_states(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Returns each metric's namespace, and one rank's values for it."""
        found = []
        for path, metric in self._metrics.items():
            flags = {name: getattr(metric, name) for name in ("_is_synced", "_to_sync", "_should_unsync", "_cache")}
            empty = {name: v.to(metric.device) if isinstance(v, Tensor) else v for name, v in metric._defaults.items()}
            states = read_extremes({path: metric}).get(path) or empty | {"_update_count": 0}
            own = {name: v.clone() if isinstance(v, Tensor) else copy.copy(v) for name, v in states.items()}
            own |= flags | {"_computed": None, "_forward_cache": None, "update": metric.update}
            own["update"] = self._noting(path, own["update"])
            found.append((vars(metric), own))
        return found

    def note_start(self) -> None:
        """Records the first rank's metrics that still have values as its batches begin."""
        self._running = {path for path, m in self._metrics.items() if m._update_count and not is_an_extreme(m)}

    def check(self) -> None:
        """Raises if an evaluation has added to such a metric. The other ranks' earlier values are gone."""
        for path in sorted(self._running & self._updated):
            raise UnsupportedScript(f"The metric {path} adds up over several evaluations", "Reset it after each")

    def _noting(self, path: str, update: Any) -> Any:
        def note_and_update(*arguments: Any, **keywords: Any) -> None:
            self._updated.add(path)
            update(*arguments, **keywords)

        return note_and_update
