"""Shares what `self.log` has accumulated in an epoch. Ranks with different metrics would mismatch at its end."""

import io
import pickle
from typing import Any

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.model_state import unpickling


def so_far(trainer: Any) -> dict[str, Any]:
    """Returns this rank's epoch metrics so far. Callbacks have only these after resuming from an epoch's last batch."""
    values = {}
    for _, result in trainer.fit_loop.epoch_loop._results.valid_items():
        if result.is_tensor and result.meta.on_epoch:
            value = result.value / (result.cumulated_batch_size if result.meta.is_mean_reduction else 1)
            values[result.meta.forked_name(False)] = value
    return values


def share(trainer: Any, source: int) -> None:
    """Broadcasts the source rank's results. References to its strategy or modules become each rank's own."""
    results = trainer.fit_loop.epoch_loop._results
    live = [trainer.strategy, *trainer.lightning_module.modules()]
    places = {id(found): place for place, found in enumerate(live)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return places.get(id(value))

    class Unpickler(unpickling.Unpickler):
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
