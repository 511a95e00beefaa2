"""What a Sampler and a Stream have in common: how they join a State, and how ranks share a step's samples out."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.model_state.replica import Replica

log = logging.getLogger(__name__)


class LossWeight:
    """Gives the script its `loss_weight`, and stops a step that needed one and has not read it."""

    def __init__(self, replica: Replica, of_last_batch: Callable[[], float | None]) -> None:
        self._replica, self._of_last_batch = replica, of_last_batch
        self._read: float | None = None
        replica.check_step = self._require_read

    def give(self, weight: float) -> float:
        if loop := self._replica.loop:
            loop.interrupt_if_due()
        self._read = weight
        return weight

    def _require_read(self) -> None:
        if (weight := self._of_last_batch()) is None:
            return
        if self._read is None:
            self._read = 1
            log.warning("The script does not read loss_weight, so it will be stopped at a step where that is not 1.")
        if not math.isclose(weight, self._read):
            raise UnsupportedScript(
                f"The script has not read loss_weight, which is {weight:.3g} here, so this gradient may be wrong",
                "Multiply each batch's mean loss by it, or a loss that you weight yourself by float(loss_weight > 0)",
            )


def require_positive(**numbers: Any) -> None:
    """Raises `ValueError` unless each value is None or a positive integer."""
    for name, value in numbers.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


def register(replica: Replica, settings: Mapping[str, int], total: int | None, tensor_parallel_size: int) -> None:
    """Records a Sampler's or Stream's settings in the replica. A job can't resume with other settings."""
    if replica.sampling or replica.loop:
        raise ValueError("A State takes one Sampler or Stream, which must be made before training begins.")
    replica.sampling, replica.total, replica.ranks_a_sample = dict(settings), total, tensor_parallel_size


def place(replica: Replica) -> tuple[int, int]:
    """Returns the data-parallel rank and world size. Ranks that take the same samples count as one."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, replica.ranks_a_sample)
    if size % replica.ranks_a_sample:
        raise ValueError(
            f"The job has {size} ranks, which tensor_parallel_size={replica.ranks_a_sample} does not divide."
        )
    return rank // replica.ranks_a_sample, size // replica.ranks_a_sample
