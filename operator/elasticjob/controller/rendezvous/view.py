"""What the controller may know about a rendezvous, whichever launcher keeps it.

A view holds durations, never times. Each was measured on the operator's own monotonic clock, and only
while etcd was answering, so neither a worker's clock nor an outage can make a member look silent.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from elasticjob.protocol.records import Outcome, Progress, Registration, Round


class MemberState(Enum):
    """Where a member stands in relation to the rounds."""

    IN_ROUND = auto()  # in the round that is running, or in the one that is forming
    WAITING = auto()  # for the next round
    SPARE = auto()  # there is no room for it


@dataclass(frozen=True)
class Member:
    """One agent that is in the rendezvous."""

    id: str
    pod: str | None  # None if no pod of the job matches it
    state: MemberState
    in_state_for: float = 0.0
    silent_for: float = 0.0
    returned: bool = False  # it was dismissed once, and has joined again


@dataclass(frozen=True)
class Orders:
    """What only the Managed launcher has: the operator's latest order, and the agents' answers, by pod."""

    round: Round | None = None
    registrations: Mapping[str, Registration] = field(default_factory=dict)
    expired: Mapping[str, Registration] = field(default_factory=dict)  # as they were when their leases ended
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)  # in the order of their arrival
    reported_for: float = 0.0  # since the latest outcome
    progress: Progress | None = None
    still_for: float = 0.0  # since the latest step, or order


@dataclass(frozen=True)
class View:
    """A job's rendezvous at one moment."""

    healthy_for: float  # how long etcd has answered without a gap
    members: tuple[Member, ...] = ()
    round: int = 0
    formed: bool = False  # false while members gather
    ranks: tuple[str, ...] = ()  # the formed round's member ids in rank order; empty if it has gaps
    closed_for: float | None = None
    silences: Mapping[str, float] = field(default_factory=dict)  # by pod, also for members that vanished
    unknown_silence: float = 0.0  # of a pod that has not been heard at all
    orders: Orders = field(default_factory=Orders)

    def silence(self, pod: str) -> float:
        """How long that pod has sent no heartbeat."""
        return self.silences.get(pod, self.unknown_silence)


@dataclass(frozen=True)
class Outage:
    """Takes the view's place while etcd can't be read, and says why."""

    reason: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        return cls(UNREADABLE if isinstance(error, UnreadableError) else UNREACHABLE, str(error))


UNREACHABLE = "Unreachable"
UNREADABLE = "StateUnreadable"


class UnreachableError(Exception):
    """etcd did not answer."""

    @classmethod
    def from_cause(cls, cause: object) -> Self:
        # The cause's own text holds object addresses, which would change the status at every try.
        return cls(f"no answer ({type(cause).__name__})")


class UnreadableError(Exception):
    """What etcd holds is not a rendezvous state."""
