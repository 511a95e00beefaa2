"""Builds snapshots step by step in virtual time, so that a test of the rules reads as change, then check."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from elasticjob.api.job import MARKER, RENDEZVOUS, ElasticJob
from elasticjob.cli import advice
from elasticjob.controller.decide import decide
from elasticjob.controller.launchers import etcd_link
from elasticjob.controller.launchers.torchrun import state as v2
from elasticjob.controller.launchers.torchrun.ledger import Ledger
from elasticjob.controller.launchers.torchrun.schedule import Schedule
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Create, Delete, Edit, Update
from elasticjob.controller.planning.snapshot import Exit, Phase, Pod, Snapshot
from elasticjob.controller.settings import Timeouts
from tests.support.api import manifest

START = datetime(2030, 1, 1, tzinfo=UTC)
TICK = 0.5
NO_TROUBLE = (
    "Active",
    "Admitted",
    "Ready",
    "Training",
    "Stepping",
    "BetweenSteps",
    "AtWantedSize",
    "SameRun",
    "Completed",
    "Succeeded",
    "Failed",
)


def make_job(**spec):
    body = manifest(**spec)
    body["metadata"] |= {"namespace": "default", "uid": "abcdef-123"}
    return ElasticJob.model_validate(body)


def make_node(address, pid=1):
    node = v2.Node()
    vars(node).update(addr=address, pid=pid, local_id=0)
    return node


def make_state(**fields):
    state = v2.State()
    empty = {"participants": {}, "wait_list": set(), "redundancy_list": set(), "last_heartbeats": {}}
    vars(state).update({"round": 0, "complete": False, "deadline": None, "closed": False} | empty | fields)
    return state


def _aged(pod):
    grace_left = None if pod.grace_left is None else pod.grace_left - TICK
    return replace(pod, age=pod.age + TICK, phase_age=pod.phase_age + TICK, grace_left=grace_left)


class Scene:
    """A job and its pods. Workers are named by their serial number."""

    def __init__(self, **spec):
        self.job = make_job(**spec)
        self.clock = 0.0
        self.pods = {}
        self.children = {kind: {} for kind in (Kind.SECRET, Kind.NETWORK_POLICY, Kind.SERVICE, Kind.ENDPOINT_SLICE)}
        self.agent_image = "agent:1"
        self.outage = self.refusal = self.pod_groups = None
        self.logs, self.timeouts = {}, Timeouts()
        self.silent = set()
        self.actions, self.events = [], []
        self.wake_at, self._seen = 0.0, None
        self.empty_etcd()

    @property
    def status(self):
        return self.job.status

    @property
    def now(self):
        return START + timedelta(seconds=self.clock)

    @property
    def workers(self):
        return [int(worker.name.rpartition("-")[2]) for worker in self.status.workers]

    @property
    def etcd(self):
        return self.status.rendezvous.pod_name

    @property
    def verdicts(self):
        return [entry.verdict for entry in self.status.history]

    @property
    def counters(self):
        return self.status.failures, self.status.evictions

    def name(self, worker):
        return worker if isinstance(worker, str) else self.job.child_name(f"worker-{worker}")

    def condition(self, kind):
        found = self.status.condition(kind)
        return found and (found.status, found.reason)

    def warnings(self):
        return [event.reason for event in self.events if event.warning]

    def message(self, kind):
        return self.status.condition(kind).message

    def edit(self, **fields):
        self.job.spec = self.job.spec.model_copy(update=fields)

    def change(self, worker, **facts):
        pod = self.pods[self.name(worker)]
        fresh = {"phase_age": 0.0} if facts.get("phase", pod.phase) is not pod.phase else {}
        self.pods[pod.name] = replace(pod, **facts | fresh)

    def start(self, *workers):
        for worker in workers:
            self.change(worker, phase=Phase.RUNNING, problem=None, node=f"node{worker}", address=f"10.0.0.{worker}")

    def exit(self, worker, code, message="", reason=""):
        self.change(worker, phase=Phase.ENDED, exit=Exit(code, reason, message), active=False)
        self.silent.add(worker)

    def delete(self, worker, grace=None):
        grace = grace or self.pods[self.name(worker)].grace_seconds or 30
        self.change(worker, deleting=True, disruption="it was deleted", grace_left=grace, deletion_grace=grace)

    def vanish(self, *workers):
        for worker in workers:
            del self.pods[self.name(worker)]
            self.silent.add(worker)

    def clear_deleted_pods(self):
        self.pods = {name: pod for name, pod in self.pods.items() if not pod.deleting}

    def wait(self, seconds=TICK):
        for _ in range(round(seconds / TICK)):
            self.clock += TICK
            self.pods = {name: _aged(pod) for name, pod in self.pods.items()}
            if self._is_woken(snapshot := self.snapshot()):
                self.reconcile(snapshot)
        return self

    def _is_woken(self, snapshot):
        """As in the operator, only news or a deadline that the last decision has set leads to a pass."""
        pods = {name: replace(pod, age=0, phase_age=0, grace_left=None) for name, pod in snapshot.pods.items()}
        before, self._seen = self._seen, replace(snapshot, job=self.job.model_copy(), pods=pods, rendezvous=None)
        etcd_has_news = snapshot.rendezvous is not None and self.etcd_has_news()
        return self._seen != before or etcd_has_news or self.outage or self.clock >= self.wake_at

    def snapshot(self):
        etcd = self.pods.get(self.etcd) if self.status.rendezvous else None
        rendezvous = self.outage or self.view() if etcd and etcd.phase is Phase.RUNNING else None
        return Snapshot(
            self.job,
            dict(self.pods),
            "10.96.0.9" if self.children[Kind.SERVICE] else None,
            self.agent_image,
            rendezvous,
            self.refusal,
            {kind: dict(states) for kind, states in self.children.items()},
            pod_groups=self.pod_groups,
            timeouts=self.timeouts,
        )

    def reconcile(self, snapshot=None):
        snapshot = snapshot or self.snapshot()
        result = decide(snapshot, self.now)
        if result.logs_wanted:
            result = decide(replace(snapshot, logs={self.name(w): log for w, log in self.logs.items()}), self.now)
        self.job = self.job.model_copy(update={"status": result.status})
        self.wake_at = self.clock + (math.inf if result.wake_in is None else result.wake_in)
        self._check_advice()
        self.events += result.events
        self.actions += result.actions
        for action in result.actions:
            self.carry_out(action)
        return result

    def reconcile_without_etcd(self):
        """The first pass of a new leader, which comes before it has read etcd."""
        self.restart_operator()
        return self.reconcile(replace(self.snapshot(), rendezvous=None))

    def _check_advice(self):
        """In every test of the rules: whatever reason they give for trouble, the plugin knows what to do about it."""
        kubernetes_own = {pod.problem.reason for pod in self.pods.values() if pod.problem}
        for condition in self.status.conditions:
            if condition.reason not in {*kubernetes_own, *NO_TROUBLE}:
                assert advice.for_reason(condition.reason) != advice.ANY_OTHER, condition

    def carry_out(self, action):
        match action:
            case Create(Child(Kind.POD, name) as child) if child.role == RENDEZVOUS:
                self.pods[name] = Pod(name, role=RENDEZVOUS, node="system", address="10.0.1.1")
                self.empty_etcd()
            case Create(Child(Kind.POD, name) as child) if child.role == MARKER:
                self.pods[name] = Pod(name, role=MARKER, node=child.node)
            case Create(Child(Kind.POD, name)) if not self.refusal:
                self.pods.setdefault(
                    name, Pod(name, phase=Phase.UNSCHEDULED, grace_seconds=self.job.spec.grace_seconds)
                )
            case Delete(Child(Kind.POD, name), at_once) if name in self.pods:
                self.delete(name, grace=1 if at_once else None)
            case Update(Child(Kind.POD, name)) if name in self.pods:
                self.change(name, halted=True, active=False, phase=Phase.ENDED)
            case Create(child) | Update(child) if child.kind in self.children:
                self.children[child.kind][child.name] = child.state
            case Delete(child) if child.kind in self.children:
                self.children[child.kind].pop(child.name, None)


class TorchrunScene(Scene):
    """The shared state is changed as torchrun's agents would change it, and read by the real ledger."""

    def __init__(self, **spec):
        super().__init__(launcher="Torchrun", **spec)

    def empty_etcd(self):
        self.state, self.nodes, self.outage = make_state(), {}, None
        self.restart_operator()

    def restart_operator(self):
        self.ledger = Ledger()
        self._schedule = Schedule(self.ledger, self.job.spec.heartbeat_timeout_seconds)

    def etcd_has_news(self):
        return self._schedule.should_report(self.clock)

    def view(self):
        for worker, node in self.nodes.items():
            if worker not in self.silent and node in self.state.last_heartbeats:
                self.state.last_heartbeats[node] = self.now
        self.ledger.record(self.state, self.clock)
        return self.ledger.view(etcd_link.by_address(self.pods))

    def carry_out(self, action):
        if isinstance(action, Edit) and v2.apply(action, self.state):
            self.ledger.record_dismissal(action.dismiss)
        super().carry_out(action)

    def join(self, *workers):
        """Leave the current round, if in it, and ask for the next."""
        state = self.state
        nodes = [self.nodes.setdefault(worker, make_node(f"10.0.0.{worker}")) for worker in workers]
        for node in nodes:
            state.participants.pop(node, None)
            state.last_heartbeats[node] = self.now
        if state.complete and not state.participants:
            state.complete, state.round = False, state.round + 1
        for node in nodes:
            if state.complete:
                state.wait_list.add(node)
            else:
                state.wait_list.discard(node)
                state.participants[node] = 0
        if not state.complete and len(state.participants) >= self.job.spec.min_nodes:
            state.deadline = state.deadline or self.now + timedelta(seconds=30)

    def form(self, *workers):
        self.join(*workers)
        self.state.participants = {self.nodes[worker]: rank for rank, worker in enumerate(workers)}
        self.state.complete, self.state.deadline = True, None

    def train(self, *workers):
        """From wherever the job stands, up to a round of these workers."""
        self.clear_deleted_pods()
        self.wait(1.5)
        self.start(*workers)
        self.form(*workers)
        return self.wait()

    def succeed(self, *workers):
        self.state.closed = True
        for worker in workers:
            self.exit(worker, 0)
