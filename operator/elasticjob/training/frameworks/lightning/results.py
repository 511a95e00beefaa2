"""Hands on what `self.log` has added up in an epoch. Ranks that had logged other names would mismatch at its end."""

import io
import pickle
from typing import Any

import torch.distributed as dist

from elasticjob.training.groups import messages


def so_far(trainer: Any) -> dict[str, Any]:
    """This rank's values for the epoch. After a checkpoint at its last batch, they are all that callbacks can have."""
    values = {}
    for _, result in trainer.fit_loop.epoch_loop._results.valid_items():
        if result.is_tensor and result.meta.on_epoch:
            value = result.value / (result.cumulated_batch_size if result.meta.is_mean_reduction else 1)
            values[result.meta.forked_name(False)] = value
    return values


def share(trainer: Any, source: int) -> None:
    """Gives every rank the source's results. Where they refer to its strategy or modules, each gets its own."""
    results = trainer.fit_loop.epoch_loop._results
    live = [trainer.strategy, *trainer.lightning_module.modules()]
    places = {id(found): place for place, found in enumerate(live)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return live[place]

    file = io.BytesIO()
    if dist.get_rank() == source:
        Pickler(file).dump(dict(results))
    shared = Unpickler(io.BytesIO(messages.broadcast(file.getvalue(), source))).load()
    results.clear()
    for name, result in shared.items():
        result._computed = None
        results[name] = result.to(trainer.strategy.root_device)
