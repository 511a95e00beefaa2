"""Checks who is at the other end of each of gloo's connections, since gloo accepts whoever connects first."""

import hmac
from typing import Any

import torch
import torch.distributed as dist

from elasticjob.protocol import authentication
from elasticjob.training.compat import process_groups
from elasticjob.training.groups import threads


def authenticate(scope: str, gloo: Any = None) -> None:
    """Has every two ranks prove to each other that they have the job's key. It is a collective.

    An all-to-all uses each connection directly, so a stranger that has taken a rank's place is found before any state
    is sent. `scope` must name this group alone. Without `gloo`, it checks the default group's backend.
    """
    gloo = gloo or process_groups.gloo()
    key, rank, ranks = authentication.job_key("gloo"), gloo.rank(), range(gloo.size())

    def proof(source: int, target: int) -> bytes:
        return authentication.tag(key, scope.encode(), b"%d to %d" % (source, target))

    own = bytearray().join(proof(rank, other) for other in ranks)
    theirs = bytearray(len(own))
    tensors = (torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (theirs, own))
    threads.wait(gloo.alltoall_base(*tensors, [], [], dist.distributed_c10d.AllToAllOptions()))
    if not hmac.compare_digest(theirs, b"".join(proof(other, rank) for other in ranks)):
        raise dist.DistNetworkError(f"Something that lacks the job's key has connected to rank {rank} as its peer.")
