"""Defines a decision and the actions that it can ask for. Carrying out an action twice does no harm."""

from dataclasses import dataclass

from elasticjob.api.status import Status
from elasticjob.controller.planning.children import Child
from elasticjob.protocol.records import Round


@dataclass(frozen=True)
class Create:
    """Creates a child that is missing."""

    child: Child


@dataclass(frozen=True)
class Update:
    """Gives a child the state that the rules want."""

    child: Child


@dataclass(frozen=True)
class Delete:
    """Deletes a child that no rule wants."""

    child: Child
    at_once: bool = False  # a pod gets a grace period of 1 s, because it has nothing to save or can't save it


@dataclass(frozen=True)
class DeleteJob:
    """Deletes the job itself, because its ttlSecondsAfterFinished has passed."""


@dataclass(frozen=True)
class Scale:
    """Sets the job's own `replicas`."""

    replicas: int


@dataclass(frozen=True)
class Announce:
    """Tells the agents of the next round or, with None, that it is cancelled."""

    order: Round | None


@dataclass(frozen=True)
class Edit:
    """Changes one round in torchrun's rendezvous state. It does nothing if that state has moved on to another round."""

    round: int
    min_nodes: int
    dismiss: frozenset[str] = frozenset()
    reopen: bool = False
    end_last_call: bool = False


Order = Round | Announce
Action = Create | Update | Delete | DeleteJob | Scale | Edit | Order


def describe(action: Action) -> str:
    """Returns a few words about an action, for the log."""
    match action:
        case Create(child) | Update(child) | Delete(child):
            return f"{type(action).__name__}({child.kind}/{child.name})"
        case Round():
            return f"Round({action.number}, {action.stop or 'start'})"
        case Announce(order=order):
            return f"Announce({order and order.number})"
    return repr(action)


@dataclass(frozen=True)
class Event:
    """A Kubernetes Event to post on the job."""

    reason: str
    message: str
    warning: bool = False
    machine: str | None = None  # to post it on instead


@dataclass(frozen=True)
class Decision:
    """The result of one pass. The status is written first; events and actions follow only if that write succeeds."""

    status: Status
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    wake_in: float | None = None
    logs_wanted: tuple[str, ...] = ()  # if any: fetch these pods' logs, and decide again instead
    trace: tuple[str, ...] = ()  # if it was asked for: a line for each rule that changed something
