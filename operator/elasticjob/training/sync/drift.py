"""Finds ranks whose copy of the weights has drifted from the others', as by a flipped bit.

Ranks on the same kind of hardware apply the same gradients, so their weights stay the same to the bit. A script may
make them differ too, and `blame` tells that from a machine's fault. The script's differences are `comparison`'s.
"""

import logging
import os
import pickle
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from elasticjob.training.errors import RanksDrifted
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, samples
from elasticjob.training.model_state.replica import Replica

log = logging.getLogger(__name__)

_BRANCHES = 64  # of the search for a single element


def odd_ranks(checksums: dict[int, int]) -> list[int]:
    """Returns the ranks whose checksums are not the majority's, or [] if there is no majority."""
    usual, count = Counter(checksums.values()).most_common(1)[0]
    return [rank for rank, checksum in checksums.items() if checksum != usual and 2 * count > len(checksums)]


class Evidence(NamedTuple):
    """What is known of a difference between the ranks' weights."""

    checksums: dict[int, int]  # by rank
    is_one_element: bool = False
    is_first: bool = False  # those parameters had not been compared since they began to train
    is_written: bool = False  # torch has counted more writes on some ranks than on others
    is_in_the_optimizer: bool = False  # its state differs too, so the gradients did


def blame(evidence: Evidence) -> list[int] | None:
    """Returns the ranks whose machines are at fault, or [] if that can't be told, or None if the script is the cause.

    A script that writes through `.data` leaves no trace. It would do that on rank 0, on all ranks, or from the start.
    """
    odd, groups = odd_ranks(evidence.checksums), Counter(evidence.checksums.values()).values()
    is_each_its_own = len(groups) > 2 and min(groups) == max(groups)
    if evidence.is_written or is_each_its_own:
        return None
    if odd and (evidence.is_one_element or evidence.is_in_the_optimizer or not (evidence.is_first or 0 in odd)):
        return odd
    return None if evidence.is_first else []


class Drift:
    """Compares checksums of the parameters, through all rounds of one process."""

    def __init__(self, replica: Replica) -> None:
        self._replica, self._has_compared = replica, False
        self._left_out: set[int] = set()  # the places of the parameters that have differed by the script's doing
        self._frozen: set[int] = set()  # those that were never trained as of the last comparison
        self._versions: list[int] = []  # torch's counts of their writes, at the last check of this round

    def check(self, only: Literal["if copied", "if first"] | None = None) -> None:
        """Raises `RanksDrifted` on all ranks if some have, and marks those as dirty. It is a collective.

        `only` spares a change of nodes the checksums, unless weights are about to be copied or were never compared.
        """
        replica = self._replica
        tensors = _replicated(replica)
        before, versions = self._versions, [0 if tensor.is_inference() else tensor._version for tensor in tensors]
        self._versions = [] if only == "if copied" else versions  # a hand-over and DDP's set-up count as writes
        version = (replica.round, replica.step, replica.stage) if replica.holds and not replica.is_sharded else None
        rows = _gather((version, _hardware(tensors), self._has_compared, self._left_out))
        kinds = Counter(row[:2] for row in rows if row[0]).most_common(1)
        has_compared, is_copied = any(row[2] for row in rows), any(row[0] != version for row in rows)
        is_wanted = {None: True, "if copied": is_copied, "if first": not has_compared}[only]
        if not (is_wanted and kinds and kinds[0][1] > 1):
            return
        ranks, self._has_compared = [rank for rank, row in enumerate(rows) if row[:2] == kinds[0][0]], True
        self._left_out = self._left_out.union(*(row[3] for row in rows))
        places = [place for place in range(len(tensors)) if place not in self._left_out]
        watched = [tensors[place] for place in places] if dist.get_rank() in ranks else []
        was_frozen = self._frozen if has_compared else set(places)
        self._frozen = {place for place in was_frozen if not tensors[place].requires_grad}
        checksums = _gather(digests.checksum(watched))
        if len({checksums[rank] for rank in ranks}) == 1:
            return
        differing, is_one_element = _locate(watched, ranks)
        suspects = [places[at] for at in differing if at < len(watched)]
        writes = [versions[place] - before[place] for place in suspects] if len(before) == len(versions) else None
        moments = digests.checksum(_moments(replica, [tensors[place] for place in suspects]))
        traces = _gather((writes, moments, bool({*suspects} & was_frozen - self._frozen)))
        odd = blame(
            Evidence(
                {rank: checksums[rank] for rank in ranks},
                is_one_element,
                is_first=not has_compared or any(is_unfrozen for *_, is_unfrozen in traces),
                is_written=len({tuple(traces[rank][0]) for rank in ranks if traces[rank][0] is not None}) > 1,
                is_in_the_optimizer=len({traces[rank][1] for rank in ranks}) > 1,
            )
        )
        if odd is None:
            log.warning("%d parameters differ between ranks, and are no longer checked for drift.", len(differing))
            self._left_out.update(suspects)
            return
        replica.note_differing("tensors", ())  # a sample of elements may have shown it first
        if dist.get_rank() in odd or not odd:
            replica.begin_change()  # so that it is neither handed on nor saved
        pods = messages.gather(os.environ.get("ELASTICJOB_POD_NAME", ""))  # no rank leaves before all have done that
        raise RanksDrifted(kinds[0][0][0][1], {rank: pods[rank] for rank in odd})


def _replicated(replica: Replica) -> list[Tensor]:
    """Returns the parameters that can be compared. With `max_norm`, each rank rescales the rows of its own batch."""
    layers = (layer for module in replica.modules() for layer in module.modules())
    own = {id(p) for layer in layers if getattr(layer, "max_norm", None) for p in layer.parameters(recurse=False)}
    return [tensor for tensor in replica.parameters() if samples.is_dense(tensor) and id(tensor) not in own]


def _moments(replica: Replica, parameters: Sequence[Tensor]) -> list[Tensor]:
    states = (optimizer.state.get(parameter, {}) for optimizer in replica.optimizers() for parameter in parameters)
    return [value for state in states for _, value in sorted(state.items()) if type(value) is Tensor]


def _hardware(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Returns what must be the same for two ranks to round alike."""
    gpus = {torch.cuda.get_device_name(device) for device in {tensor.device for tensor in tensors if tensor.is_cuda}}
    cpu = (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()) if not gpus else ()
    return str(torch.__version__), len(tensors), *sorted(gpus), *cpu


def _locate(tensors: Sequence[Tensor], ranks: list[int]) -> tuple[list[int], bool]:
    """Returns which tensors differ among those ranks, and whether that is all in one element of a larger tensor."""
    pieces, levels = tensors, list[list[int]]()
    while True:
        rows = _gather([digests.checksum([piece]) for piece in pieces])
        columns = list(zip_longest(*(rows[rank] for rank in ranks)))
        levels.append(differing := [at for at, column in enumerate(columns) if len(set(column)) > 1])
        if len(differing) != 1 or (len(columns) == 1 and len(levels) > 1):
            return levels[0], len(differing) == 1 and len(levels) > 2  # a scalar ends the search at its second level
        pieces = pieces[differing[0]].detach().reshape(-1).chunk(_BRANCHES) if differing[0] < len(pieces) else ()


def _gather(value: Any) -> list[Any]:
    return list(map(pickle.loads, messages.gather_bytes(pickle.dumps(value))))
