"""What the user asks for. Rules that span fields are in `validation`."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from elasticjob.api.model import Json, Model

MAX_NODES = 2048  # status lists every worker, and must stay well under etcd's object size limit
DAY = 24 * 3600
YEAR = 365 * DAY

NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]


class Launcher(StrEnum):
    TORCHRUN = "Torchrun"


class FailurePolicy(Model):
    backoff_limit: int = Field(6, ge=0, le=10_000)
    """Retries for the whole job. Only its own failures count: a lost or preempted node is free."""

    reset_after_seconds: int = Field(3600, ge=1, le=YEAR)
    """This much training without a failure sets the count of failures back to zero."""

    join_timeout_seconds: int = Field(600, ge=1, le=DAY)
    """How long a started container may take to join the rendezvous."""


class Spec(Model):
    min_nodes: NodeCount
    """Training starts once this many nodes have joined, and pauses below it. A node is one worker pod."""

    max_nodes: NodeCount
    """The most nodes that the job may use."""

    template: Json
    """An ordinary pod template. Its first container trains. Its restartPolicy is always set to Never."""

    replicas: NodeCount | None = None
    """Nodes wanted now. Unset, it follows maxNodes. `kubectl scale` sets it, and an HPA needs it set."""

    procs_per_node: int | None = Field(None, ge=1, le=1024)
    """Processes on each node. Unset: the command's own --nproc-per-node, else the GPU limit, else 1."""

    launcher: Launcher = Launcher.TORCHRUN
    """Torchrun is PyTorch's own launcher on its etcd-v2 backend. The image needs python-etcd."""

    heartbeat_timeout_seconds: int = Field(10, ge=3, le=3600)
    """A node that stays silent for this long is evicted, and the others go on without it."""

    suspend: bool = False
    """Removes all pods. The job keeps its counters, and resumes when this is cleared."""

    active_deadline_seconds: int | None = Field(None, ge=1, le=YEAR)
    """The job fails this long after it started or last resumed."""

    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=YEAR)
    """The job is deleted, with its pods and their logs, this long after it ends."""

    failure_policy: FailurePolicy = Field(default_factory=FailurePolicy)
    """What the job's own failures may cost."""

    @property
    def wanted_nodes(self) -> int:
        return self.replicas or self.max_nodes

    @property
    def trainer(self) -> Json:
        container: Json = self.template["spec"]["containers"][0]
        return container
