"""Makes `--nproc-per-node=auto` count the container's CPUs. torchrun counts the machine's."""

import argparse
import os
from collections.abc import Sequence

import torch


def within_limit(procs: int, words: Sequence[str], script_words: Sequence[object]) -> int:
    """Returns `procs`, capped at the container's CPU limit if torchrun got it by counting CPUs.

    `words` are torchrun's arguments, which end with the script's own, `script_words`.
    """
    limit, own = os.environ.get("ELASTICJOB_CPU_LIMIT"), list(words)
    for word in reversed(script_words):
        if own[-1:] == [word]:
            own.pop()
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nproc-per-node", "--nproc_per_node", default=os.environ.get("PET_NPROC_PER_NODE"))
    asked = parser.parse_known_args(own)[0].nproc_per_node
    devices = getattr(torch, "accelerator", torch.cuda)
    counts_cpus = asked == "cpu" or (asked == "auto" and not devices.is_available())
    return min(procs, int(limit)) if limit and counts_cpus else procs
