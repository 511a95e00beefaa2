"""Finds the parameters that a hand-over can skip, because all receiving ranks have them already.

Those are frozen ones, which each rank has loaded, and those that were streamed to a new rank. In both cases the
checksums must match.
"""

from collections.abc import Collection, Sequence

import torch.distributed as dist
from torch import Tensor

from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, trees
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.model_state.slots import SMALL
from elasticjob.training.sync.donor import RankReport


def common_tensors(
    replica: Replica, reports: Sequence[RankReport], donor: int, lacking: Collection[int], step: int | None
) -> list[Tensor]:
    """Returns the tensors that the donor need not send. All ranks must call it.

    `step` is the donor's step, if its state comes from this run.
    """
    rank, parameters = dist.get_rank(), candidates(replica)
    if not parameters or any(report.candidates != len(parameters) for report in reports):
        return []
    all_have_followed = step is not None and all(reports[other].streamed_step == step for other in lacking)

    def number(parameter: Tensor) -> int:
        is_streamed = all_have_followed and (rank == donor or replica.streamed.get(parameter) == step)
        if is_streamed or not parameter.requires_grad:
            return digests.checksum(_with_moments(replica, parameter))
        return -1 - rank  # which no other rank has

    own = list(map(number, parameters)) if rank == donor or rank in lacking else None
    are_common = messages.agree_on(own, len(parameters))
    common = (parameter for parameter, is_common in zip(parameters, are_common, strict=True) if is_common)
    return [
        tensor
        for parameter in common
        for tensor in _with_moments(replica, parameter)
        if tensor.numel() * tensor.itemsize >= SMALL
    ]


def candidates(replica: Replica) -> list[Tensor]:
    """Returns the parameters that are large enough to be worth comparing, in the same order on all ranks."""
    return [parameter for parameter in replica.parameters() if parameter.numel() * parameter.itemsize >= SMALL]


def _with_moments(replica: Replica, parameter: Tensor) -> list[Tensor]:
    moments = trees.tensors([getattr(optimizer, "state", {}).get(parameter) for optimizer in replica.optimizers()])
    return [parameter, *(moments[path] for path in sorted(moments, key=repr))]
