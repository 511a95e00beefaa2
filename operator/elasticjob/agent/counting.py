"""Checks how many training processes torchrun has counted, against the container's CPUs and devices."""

import argparse
import logging
import os
from collections.abc import Sequence

import torch

log = logging.getLogger(__name__)

_DEVICES = getattr(torch, "accelerator", torch.cuda)  # since torch 2.6


def within_limit(procs: int, words: Sequence[str], script_words: Sequence[object]) -> int:
    """Returns `procs`, capped at the container's CPU limit if torchrun got it by counting the machine's CPUs.

    It returns 1 if the job has asked for one for each device and there is none, as when its claim is for a network.
    `words` are torchrun's arguments, which end with the script's own, `script_words`.
    """
    limit, own = os.environ.get("ELASTICJOB_CPU_LIMIT"), list(words)
    for word in reversed(script_words):
        if own[-1:] == [word]:
            own.pop()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc-per-node", "--nproc_per_node", default=os.environ.get("PET_NPROC_PER_NODE"))
    asked = parser.parse_known_args(own)[0].nproc_per_node
    counts_cpus = asked == "cpu" or (asked == "auto" and not _DEVICES.is_available())
    if counts_cpus and asked == "auto" and "ELASTICJOB_COUNTS_DEVICES" in os.environ:
        log.warning("torch sees no device in this pod, so it starts one process.")
        return 1
    return min(procs, int(limit)) if limit and counts_cpus else procs


def warn_of_idle_devices(procs: int) -> None:
    if (devices := _DEVICES.device_count()) > procs:
        log.warning("This pod sees %d devices, but trains with %d. Set procsPerNode to use more.", devices, procs)
