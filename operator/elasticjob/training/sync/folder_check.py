"""Checks that all ranks can use the checkpoint folder, before the job depends on it."""

import logging
from contextlib import suppress

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.storage.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def check(checkpoints: Checkpoints) -> None:
    """Checks that the folder is shared: rank 0 writes a file, and all look for it. Its random name defeats caches."""
    backend, health, name = checkpoints.shared, checkpoints.health, None
    had_failed = bool(health.write_problem)
    if dist.get_rank() == 0:
        with suppress(OSError), health.noting_failure():
            name = backend.write_marker()
    try:
        if (first := messages.gather(name)[0]) is not None:
            health.write_problem = health.sharing_problem = ""
            if not backend.exists(first):
                health.sharing_problem = (
                    f"{backend.location:.200} is not shared: it lacks a file that rank 0 wrote there."
                )
                log.warning("%s", health.sharing_problem)
        if any(messages.gather(had_failed)):
            checkpoints.make_due()  # room for the marker does not prove that there is room for a checkpoint
    finally:
        if name:
            with suppress(OSError):
                backend.remove(name)
