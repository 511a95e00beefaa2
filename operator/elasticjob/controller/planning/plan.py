"""Defines the `Plan`, on which the rules build up one pass's decision."""

import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Protocol, TypeVar, cast

from elasticjob.api import validation
from elasticjob.api.job import WORKER
from elasticjob.api.model import copy_of
from elasticjob.api.spec import Spec
from elasticjob.api.status import Condition, Worker, WorkerState
from elasticjob.api.terms import ConditionType
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Action, Decision, Event
from elasticjob.controller.planning.snapshot import Phase, Pod, Snapshot
from elasticjob.controller.planning.view import ManagedView, Outage, TorchrunView, View
from elasticjob.protocol.records import Registration, Stop

MAX_AVOIDED_NODES = 16
_MAX_MESSAGE = 1000

Rule = Callable[["Plan"], None]
_View = TypeVar("_View", bound=View)


class Launcher(Protocol):
    """The interface through which the shared rules ask about the job's launcher, Managed or Torchrun."""

    takes_orders: bool  # the operator forms its rounds, so it can plan a change and tell which machine has failed
    outlives_etcd: bool  # its workers go on with a new etcd
    etcd_outage_seconds: int  # after which an etcd that does not answer is replaced
    command_advice: str  # added to the error message when no pod of the job ever joins

    def conflict(self, spec: Spec) -> str | None:
        """Returns a message if some of the command's own flags would override the job's rendezvous, or else None."""

    def may_add_workers(self, plan: "Plan") -> bool:
        """Whether a new pod could join now."""

    def etcd_address(self, plan: "Plan") -> str | None:
        """Returns the address at which a new pod finds etcd, once there is one."""

    def is_etcds_fault(self, log: str) -> bool:
        """Whether a container that has ended with that log has died because it could not use etcd."""


class Plan:
    """What the rules read and amend: a snapshot, a copy of its status, and the actions and events so far."""

    def __init__(self, snapshot: Snapshot, now: datetime, launcher: Launcher) -> None:
        self.snapshot, self.launcher = snapshot, launcher
        self.now = now
        self.spec = snapshot.job.status.narrow(snapshot.job.spec)
        self.status = copy_of(snapshot.job.status)
        # It was suspended, edited and resumed, and the etcd of its old pods is still there.
        self.is_edited = bool((record := self.status.rendezvous) and record.revision != validation.revision(self.spec))
        self.view = snapshot.rendezvous if isinstance(snapshot.rendezvous, View) else None
        self.outage = snapshot.rendezvous if isinstance(snapshot.rendezvous, Outage) else None

        self.actions: list[Action] = []
        # The children to have. Those with None are kept as they are, if they exist, and all others are deleted.
        self.children: dict[tuple[Kind, str], Child | None] = {}
        self.drained: set[str] = set()  # pods to delete although the roster still has them
        self.events: list[Event] = []
        self.logs_wanted: tuple[str, ...] = ()
        self.unresponsive: set[str] = set()  # pods evicted in this pass, which would not use a grace period
        self.interruption: str | None = None  # why the current round has stopped, while it has no verdict yet
        self.stop: Stop | None = None  # Managed: how to stop the current round, while it has no verdict yet
        self.prepared_members: list[str] = []  # Managed: the members of the round to switch to in this pass
        self.trace: list[str] = []
        self._wake_in: float | None = None

    def decision(self) -> Decision:
        return Decision(
            self.status, tuple(self.actions), tuple(self.events), self._wake_in, self.logs_wanted, tuple(self.trace)
        )

    @property
    def finished(self) -> bool:
        return self.status.completion_time is not None

    @property
    def is_suspended(self) -> bool:
        """Whether the job is to have no pods for now: by its spec, by its queue, or until an edit can take effect."""
        return self.spec.suspend or self.status.is_queued or self.is_edited

    @property
    def has_outdated_agents(self) -> bool:
        """Whether the job's agents are known to speak another protocol than this operator."""
        return self.status.condition(ConditionType.AGENT_OUTDATED) is not None

    @property
    def managed_view(self) -> ManagedView | None:
        return self.view if isinstance(self.view, ManagedView) else None

    @property
    def registrations(self) -> Mapping[str, Registration]:
        """The agents' reports, by pod. It is empty while there is no view of etcd."""
        return self.managed_view.registrations if self.managed_view else {}

    @property
    def torchrun_view(self) -> TorchrunView | None:
        return self.view if isinstance(self.view, TorchrunView) else None

    @property
    def is_closed(self) -> bool:
        """Whether one of torchrun's agents has closed the rendezvous, as it does when it ends."""
        return self.torchrun_view is not None and self.torchrun_view.closed_for is not None

    @property
    def is_ending(self) -> bool:
        """Whether some process has finished training. From then on, no optional change interrupts the others."""
        workers, reports = self.status.workers, self.registrations if self.status.open_round else {}
        has_finished = self.is_closed or any(worker.state is WorkerState.FINISHED for worker in workers)
        return has_finished or any(reports[worker.name].finishing for worker in workers if worker.name in reports)

    @property
    def awaits_first_view(self) -> bool:
        """Whether the operator has only just started, and has yet to read an etcd that it knows to work."""
        record, pod = self.status.rendezvous, self.etcd_pod
        is_running = record and record.reached and pod and pod.phase is Phase.RUNNING and pod.address
        return bool(is_running) and self.snapshot.rendezvous is None

    @property
    def may_choose(self) -> bool:
        """Whether optional changes are allowed: not with outdated agents, nor in an outage of etcd."""
        return not (self.outage or self.has_outdated_agents)

    @property
    def etcd_pod(self) -> Pod | None:
        return self.snapshot.pods.get(self.status.rendezvous.pod_name) if self.status.rendezvous else None

    def pod(self, worker: Worker) -> Pod | None:
        return self.snapshot.pods.get(worker.name)

    def workers_with_pods(self) -> list[tuple[Worker, Pod]]:
        return [(worker, pod) for worker in self.status.workers if (pod := self.pod(worker))]

    def running_pods(self) -> list[Pod]:
        """Returns the pods that may still be running. One that is past its deletion grace period is presumed gone."""
        pods = (pod for pod in self.snapshot.pods.values() if pod.active)
        return [pod for pod in pods if pod.overdue_in is None or not self.elapsed(0, pod.overdue_in)]

    def running_workers(self) -> list[Pod]:
        """Returns the worker pods among `running_pods`, whether on the roster or not."""
        return [pod for pod in self.running_pods() if pod.role == WORKER]

    def want(self, child: Child) -> None:
        """Asks for a child. Those that are missing are created in the order of these calls."""
        self.children.pop((child.kind, child.name), None)
        self.children[child.kind, child.name] = child

    def keep(self, kind: Kind, names: Iterable[str]) -> None:
        """Spares these children from deletion, without creating or changing any."""
        for name in names:
            self.children.setdefault((kind, name), None)

    def avoid(self, node: str | None) -> None:
        """Makes new pods prefer other machines to this one."""
        if node and node not in self.status.avoided_nodes:
            self.status.avoided_nodes = [*self.status.avoided_nodes, node][-MAX_AVOIDED_NODES:]

    def elapsed(self, age: float, limit: float) -> bool:
        """Whether `age` has reached `limit`. If not, it schedules another pass for when it will have."""
        if age < limit:
            self._wake_in = min(limit - age, self._wake_in or float("inf"))
        return age >= limit

    def elapsed_since(self, start: datetime, limit: float = 0) -> bool:
        """Whether `limit` seconds have passed since `start`. If not, it schedules another pass, as `elapsed` does."""
        return self.elapsed((self.now - start).total_seconds(), limit)

    def after(self, seconds: float) -> datetime:
        """Returns the time that many seconds from now."""
        return self.now + timedelta(seconds=seconds)

    def note(self, reason: str, message: str) -> None:
        """Adds a Normal Event."""
        self.events.append(Event(reason, _clip(message)))

    def warn(self, reason: str, message: str, machine: str | None = None) -> None:
        """Adds a Warning Event, on the job or else on that machine."""
        self.events.append(Event(reason, _clip(message), warning=True, machine=machine))

    def set_warning(self, kind: ConditionType, reason: str, message: str) -> None:
        """Sets a condition that exists only while it is true, and adds a Warning Event if its message is new."""
        old = self.status.condition(kind)
        self.set_condition(kind, True, reason, message)
        if old is None or old.message != _clip(message):
            self.warn(reason, message)

    def clear_warning(self, kind: ConditionType) -> None:
        self.status.conditions = [condition for condition in self.status.conditions if condition.type != kind]

    def set_condition(self, kind: ConditionType, holds: bool, reason: str, message: str) -> bool:
        """Sets a condition, and returns whether its status or its reason changed."""
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=_clip(message),
            last_transition_time=self.now.replace(microsecond=0),
        )
        old = self.status.condition(kind)
        if old is None:
            self.status.conditions.append(new)
            return True
        if old.status == new.status:
            new.last_transition_time = old.last_transition_time
        self.status.conditions[self.status.conditions.index(old)] = new
        return (old.status, old.reason) != (new.status, new.reason)


def with_view(rule: Callable[[Plan, _View], None]) -> Rule:
    """Decorates a rule so that it gets the view of the job's etcd, and is skipped while there is none."""

    @functools.wraps(rule)
    def run(plan: Plan) -> None:
        if plan.view:
            rule(plan, cast(_View, plan.view))

    return run


def by_choice(rule: Rule) -> Rule:
    """Decorates a rule whose changes are all optional, so that it is skipped unless `Plan.may_choose`."""

    @functools.wraps(rule)
    def run(plan: Plan) -> None:
        if plan.may_choose:
            rule(plan)

    return run


def _clip(message: str) -> str:
    return message if len(message) <= _MAX_MESSAGE else message[: _MAX_MESSAGE - 3] + "..."
