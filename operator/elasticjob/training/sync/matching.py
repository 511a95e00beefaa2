"""Finds the parameters that a hand-over can skip, because all receiving ranks have them already.

Those are the frozen ones, which each rank has loaded, if their checksums match.
"""

from collections.abc import Collection, Sequence

import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.slots import SMALL
from elasticjob.training.sync.donor import RankReport


def common_tensors(
    replica: Replica, reports: Sequence[RankReport], donor: int, lacking: Collection[int]
) -> list[Tensor]:
    """Returns the tensors that the donor need not send. All ranks must call it."""
    rank, parameters = dist.get_rank(), candidates(replica)
    if not parameters or any(report.candidates != len(parameters) for report in reports):
        return []

    def number(parameter: Tensor) -> int:
        return -1 - rank if parameter.requires_grad else digests.checksum([parameter])  # no other rank has the first

    own = list(map(number, parameters)) if rank == donor or rank in lacking else None
    are_common = messages.agree_on(own, len(parameters))
    return [parameter for parameter, is_common in zip(parameters, are_common, strict=True) if is_common]


def candidates(replica: Replica) -> list[Tensor]:
    """Returns the parameters that are large enough to be worth comparing, in the same order on all ranks."""
    return [parameter for parameter in replica.parameters() if parameter.numel() * parameter.itemsize >= SMALL]
