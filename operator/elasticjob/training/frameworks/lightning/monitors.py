"""Has ModelCheckpoint choose its best checkpoints as it does at the full size.

Without `sync_dist`, each rank monitors a value of its own, and a checkpoint is saved only if all have improved. So each
virtual rank keeps its latest value, and its values at the checkpoints.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.lightning import limits
from elasticjob.training.frameworks.patches import is_a, replaced
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.groups import messages

_LATEST, _BEST = "monitored", "best {}"  # in an entry


def note_values(trainer: Any, connectors: dict[VirtualRank, Any]) -> None:
    """Records what the ranks' validations have logged of the monitored values. Each has a logger connector."""
    logged = {result.meta.name for result in trainer.fit_loop.epoch_loop.val_loop._results.values()}
    names = {callback.monitor for callback in _choosing(trainer)}
    names = {name for name in names if logged & {name, name.partition("/dataloader_idx")[0].removesuffix("_epoch")}}
    for rank, connector in connectors.items() if names else ():
        values = connector._callback_metrics
        rank.entry[_LATEST] = {name: float(values[name]) for name in names & values.keys()}


def require_agreement(trainer: Any, connectors: dict[VirtualRank, Any]) -> None:
    """Raises unless all ranks have the same values for a scheduler or an early stop. It is a collective."""
    logged = {result.meta.name for result in trainer.fit_loop.epoch_loop.val_loop._results.values()}
    for name in sorted(limits.deciding_values(trainer)):
        values = (connector._callback_metrics.get(name) for connector in connectors.values())
        own = sorted({f"{float(value):.5g}" for value in values if value is not None and name in logged})
        if len(set().union(*messages.gather(own))) > 1:
            cause = f"A scheduler or an early stop monitors {name}, which covers only one rank's samples"
            raise UnsupportedScript(cause, "Log it with sync_dist=True")


def adopt_values(trainer: Any, first: VirtualRank) -> None:
    """Gives the callbacks this process's own latest values. The state has those of the rank that it came from."""
    values = trainer._logger_connector._callback_metrics
    for name, value in first.entry.get(_LATEST, {}).items():
        if name in values:
            values[name] = values[name].new_tensor(value)


@contextmanager
def voting(trainer: Any, ranks: VirtualRanks) -> Iterator[None]:
    """Lets all virtual ranks vote on each checkpoint inside the block."""
    with ExitStack() as stack:
        for callback in _choosing(trainer):
            vote = functools.partial(_vote, callback, ranks)
            stack.enter_context(replaced(callback, check_monitor_top_k=vote))
        yield


def _vote(callback: Any, ranks: VirtualRanks, trainer: Any, current: Any = None) -> bool:
    if current is None:
        return False
    name, count, sign = _BEST.format(callback.state_key), callback.save_top_k, 1 if callback.mode == "min" else -1
    known = [sign * float(value) for value in callback.best_k_models.values()]  # as from the script's own checkpoint
    best = {rank: rank.entry.get(name, sorted(known)) for rank in ranks.local}
    own = {rank: sign * rank.entry.get(_LATEST, {}).get(callback.monitor, float(current)) for rank in ranks.local}
    if len(known) >= count and not trainer.strategy.reduce_boolean_decision(all(own[r] < best[r][-1] for r in own)):
        return False
    for rank, value in own.items():
        rank.entry[name] = sorted([*best[rank][: count - 1], value if value == value else float("inf")])
    return True


def _choosing(trainer: Any) -> list[Any]:
    """Returns the callbacks that keep some best checkpoints, by Lightning's own rule."""
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if is_a(callback, "ModelCheckpoint") and callback.monitor and callback.save_top_k > 0
        if callers.is_framework(type(callback).check_monitor_top_k.__module__)
    ]
