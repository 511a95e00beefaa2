"""Counts a TrainJob's nodes and processes as Kubeflow's torch and MPI plugins do."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from elasticjob.api.command import is_count
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob.steps import Step

_QUANTITY = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})(m?)")
_PROCS = "numProcPerNode"


class Size(NamedTuple):
    """How large the old job was. `procs` and `gpus` are those of one node."""

    nodes: int
    procs: int
    gpus: int


def of_torch(settings: Fields, policy: Fields, torch: Fields, resources: Fields) -> Size:
    """Returns the size under the torch plugin. `settings` is the TrainJob's `trainer`."""
    counts = [_count(settings, "numNodes"), _count(policy, "numNodes")]
    nodes = counts[0] or counts[1] or 1
    given = [(part, str(part.values.pop(_PROCS))) for part in (settings, torch) if _PROCS in part.values]
    part, asked = given[0] if given else (settings, "auto")
    gpus = _gpus(resources, must_know=asked in ("auto", "gpu"))
    if is_count(asked) and int(asked):
        return Size(nodes, int(asked), gpus)
    if asked in ("auto", "gpu") and gpus:
        return Size(nodes, gpus, gpus)
    if asked not in ("auto", "cpu"):
        raise part.error(_PROCS, f"must be a count, auto, cpu, or gpu for a node with GPUs, not {asked!r:.60}")
    requests, limits = (_amount(resources.inside(kind), "cpu") for kind in ("requests", "limits"))
    if requests and limits and requests != limits:
        resources.warn(
            "requests.cpu",
            f"gives torchrun a process count of {requests}, where Kubeflow Trainer 2.0 took the limit of {limits}",
        )
    return Size(nodes, requests or limits or 1, gpus)


def of_mpi(settings: Fields, policy: Fields, mpi: Fields, resources: Fields, others: Step) -> Size:
    """Returns the size of the MPI plugin's hostfile, which lists the launcher and the `others`."""
    asked, launchers = _count(settings, "numNodes"), _count(policy, "numNodes") or 1
    nodes = launchers + others.replicas * (max(asked - 1, 1) if asked else others.parallelism)
    if nodes != (asked or launchers):
        settings.warn("numNodes", f"is {asked or launchers}, but Kubeflow's hostfile had {nodes} nodes")
    own, default = _count(settings, _PROCS), _count(mpi, _PROCS) or 1
    gpus = _gpus(resources, must_know=not own and default == 1)
    return Size(nodes, own or (max(gpus, 1) if default == 1 else default), gpus)


def _count(part: Fields, name: str) -> int | None:
    if (count := part.take(name, int)) is not None and count < 1:
        raise part.error(name, f"must be at least 1, not {count}")
    return count


def _gpus(resources: Fields, must_know: bool) -> int:
    for kind in ("requests", "limits"):
        amounts = resources.inside(kind)
        names = [name for name in amounts.values if "gpu" in name.lower()]
        whole = [name for name in names if name.endswith("/gpu")]
        if names and not whole and must_know:  # it may be memory, or a share
            raise amounts.error(names[0], f"does not tell how many GPUs a node has; set spec.trainer.{_PROCS}")
        if count := sum(_amount(amounts, name) for name in whole):
            return count
    return 0


def _amount(amounts: Fields, name: str) -> int:
    """Returns a quantity rounded up, or 0 if it is unset."""
    if not (match := _QUANTITY.fullmatch(text := str(amounts.values.get(name, 0)))):
        raise amounts.error(name, f"must be a number such as 2, 1.5 or 500m, not {text!r:.60}")
    return math.ceil(Decimal(match[1]) / (1000 if match[2] else 1))
