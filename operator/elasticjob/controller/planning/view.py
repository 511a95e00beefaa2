"""Defines the views of a job's etcd that the rules read: one for each launcher, and their common base.

A view holds durations, never times. Each was measured on the operator's own monotonic clock, and only
while etcd was answering, so neither a worker's clock nor an outage can make a member look silent.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from elasticjob.api.terms import Reason
from elasticjob.protocol.records import Activity, Checkpoint, Notice, Outcome, Progress, Registration, Round, Saved


@dataclass(frozen=True, kw_only=True)
class View:
    """What is known of a job's rendezvous at one moment, under either launcher."""

    healthy_for: float  # how long etcd has answered without a gap
    joined: frozenset[str]  # the pods that are in the rendezvous
    silences: Mapping[str, float]  # seconds without a heartbeat, by pod, also for members that vanished
    unknown_silence: float  # the silence to assume for a pod that has never been heard

    def silence(self, pod: str) -> float:
        """Returns the seconds for which that pod has sent no heartbeat."""
        return self.silences.get(pod, self.unknown_silence)


@dataclass(frozen=True)
class Suspicion:
    """One agent's report that a peer has stopped answering its probes."""

    witness: str
    peer: str
    age: float
    # Set once the peer has sent a heartbeat since the report. It is then alive, so the link between the two is broken.
    link_broken_for: float | None


@dataclass(frozen=True, kw_only=True)
class ManagedView(View):
    """A Managed job's rendezvous: the operator's latest order, and the agents' answers by pod."""

    order: Round | None
    next_order: Round | None
    registrations: Mapping[str, Registration]
    unchanged_for: Mapping[str, float]  # seconds since each pod started or stopped running, or else registered
    expired: Mapping[str, Registration]  # as they were when their leases ended
    outcomes: Mapping[str, Outcome]  # in the order of their arrival
    reported_for: float  # seconds since the latest outcome
    progress: Progress | None
    saved: Saved | None
    checkpoint: Checkpoint | None
    notice: Notice | None
    activities: Mapping[str, Activity]
    stepped_for: float  # seconds since the latest step
    still_for: float  # seconds since the latest step or order
    suspicions: tuple[Suspicion, ...]
    bad_records: Mapping[str, str]  # what is wrong with a pod's registration or outcome


class MemberState(Enum):
    """Where one of torchrun's agents stands in relation to its rounds."""

    IN_ROUND = auto()  # in the round that is running, or in the one that is forming
    WAITING = auto()  # for the next round
    SPARE = auto()  # there is no room for it


@dataclass(frozen=True)
class Member:
    """One of torchrun's agents."""

    id: str
    pod: str | None  # None if no pod of the job matches it
    state: MemberState
    in_state_for: float = 0.0
    silent_for: float = 0.0
    returned: bool = False  # the operator removed it from the state, and it has rejoined


@dataclass(frozen=True, kw_only=True)
class TorchrunView(View):
    """A Torchrun job's rendezvous, whose rounds the agents form by themselves."""

    members: tuple[Member, ...]
    round: int
    formed: bool  # false while members gather
    ranks: tuple[str, ...]  # the formed round's member ids in rank order; empty if it has gaps
    closed_for: float | None  # seconds since an agent closed the rendezvous, as it does when it ends


@dataclass(frozen=True)
class Outage:
    """Takes the view's place while etcd can't be read, and says why."""

    reason: str
    message: str
    age: float = field(default=math.inf, compare=False)  # seconds since etcd was last read, where that is known

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(Reason.STATE_UNREADABLE if isinstance(error, UnreadableError) else Reason.UNREACHABLE, str(error))


class UnreachableError(Exception):
    """etcd did not answer."""

    @classmethod
    def from_cause(cls, cause: object) -> Self:
        # The cause's own text has memory addresses, which would change the status at every try.
        return cls(f"no answer ({type(cause).__name__})")


class UnreadableError(Exception):
    """What etcd holds is not a rendezvous state."""
