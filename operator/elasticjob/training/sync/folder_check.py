"""Checks that all ranks can use the checkpoint folder, before the job depends on it."""

import logging
import os
from contextlib import suppress

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.storage.backends import Remote, Storage
from elasticjob.training.storage.checkpoints import Checkpoints
from elasticjob.training.storage.health import Health

log = logging.getLogger(__name__)

_FIRST_ANSWER_SECONDS = 60


def check(checkpoints: Checkpoints) -> None:
    """Checks that the folder is shared: rank 0 writes a file, and all look for it. Its random name defeats caches."""
    backend, health, name = checkpoints.shared, checkpoints.health, None
    had_failed = bool(health.write_problem)
    if dist.get_rank() == 0:
        with suppress(OSError), health.noting_failure():
            name = _write_marker(backend)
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


def require_access(backend: Remote, health: Health) -> None:
    """Raises unless this rank can write, list and delete in the storage. It runs at a job's first start."""

    def try_all() -> None:
        try:
            backend.remove(_write_marker(backend))
            backend.listing()
        except OSError as error:
            raise OSError(backend.explain(error)) from error

    try:
        health.call_with_timeout(try_all, _FIRST_ANSWER_SECONDS)
    except OSError as error:
        raise OSError(f"Can't use the checkpoint_dir {backend.location}: {error}") from error


def _write_marker(backend: Storage) -> str:
    with backend.writing(name := f".shared-{os.urandom(8).hex()}") as file:
        file.write(b"elasticjob is checking that all nodes share this folder.\n")
    return name
