"""Computes from a job's status how well it has used its nodes, and which sizes make it faster.

Goodput counts a step on too few nodes, or on nodes that wait for each other, as time well spent. These figures don't.
They need a step to be the same work at any size.
"""

from datetime import datetime
from typing import NamedTuple

from elasticjob.api import goodput
from elasticjob.api.job import ElasticJob
from elasticjob.api.status import Efficiency, Status


class Shares(NamedTuple):
    """What the kept steps are worth, at the speed of the full size."""

    of_node_time: float
    of_full_pace: float


def passes_a_step(full_nodes: int, nodes: int, accumulation: int) -> int:
    """Returns how many micro-batches of a Trainer or Lightning job's step the busiest process trains on."""
    return -(-full_nodes * accumulation // nodes)


def sizes_that_pay(full_nodes: int, accumulation: int) -> list[int]:
    """Returns the sizes at which such a step is shorter than on one node fewer."""
    passes = {nodes: passes_a_step(full_nodes, nodes, accumulation) for nodes in range(full_nodes, 0, -1)}
    return sorted({count: nodes for nodes, count in passes.items()}.values())


def shares(job: ElasticJob, now: datetime) -> Shares | None:
    """Returns the job's shares since its first step, or None until a step has been timed."""
    status, spent = job.status, goodput.time_spent(job, now)
    found, full = status.efficiency, status.full_nodes
    if not (found and found.seconds_per_step and full and status.progress and spent.node_seconds):
        return None
    worth = max(0, status.progress.step - found.first_step) * _seconds_at_full_size(status, found)
    return Shares(min(1, worth * full / spent.node_seconds), min(1, worth / spent.active_seconds))


def _seconds_at_full_size(status: Status, found: Efficiency) -> float:
    """Returns a step's time at the full size. It is estimated for a job that has never had that."""
    full, nodes, seconds = status.full_nodes or 1, found.nodes or 1, found.seconds_per_step or 0
    if accumulation := status.accumulation:
        return seconds * accumulation / passes_a_step(full, nodes, accumulation)
    return seconds * nodes / full
