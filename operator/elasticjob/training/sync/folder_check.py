"""Finds out whether all ranks really share the checkpoint folder, before the day on which that matters."""

import logging
import os
from contextlib import suppress

import torch.distributed as dist

from elasticjob.training.groups import messages
from elasticjob.training.model_state.checkpoints import Checkpoints

log = logging.getLogger(__name__)


def check(checkpoints: Checkpoints) -> None:
    """Rank 0 writes a file with a new name, and the others look for it. No cache can have an old answer for that."""
    folder, is_first = checkpoints.shared_folder, dist.get_rank() == 0
    had_failed = bool(checkpoints.write_problem)
    name = messages.gather(_write_marker(checkpoints) if is_first else None)[0]
    try:
        if name is not None:
            checkpoints.write_problem = checkpoints.sharing_problem = ""
            if not os.access(folder / name, os.F_OK):
                checkpoints.sharing_problem = f"{folder!s:.200} is not shared: it lacks a file that rank 0 wrote there."
                log.warning("%s", checkpoints.sharing_problem)
        if any(messages.gather(had_failed)):
            checkpoints.make_due()  # room for the marker does not prove that there is room for a checkpoint
    finally:
        if is_first and name:
            with suppress(OSError):
                (folder / name).unlink()


def _write_marker(checkpoints: Checkpoints) -> str | None:
    marker = checkpoints.shared_folder / f".shared-{os.urandom(8).hex()}"
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text("elasticjob is checking that all nodes share this folder.\n")
    except OSError as error:
        checkpoints.note_failure(error)
        with suppress(OSError):
            marker.unlink()
        return None
    return marker.name
