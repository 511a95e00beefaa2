"""Runs random faults against the operator's rules, and checks the invariants at every pass and every tick.

Set STORM_SEEDS to try more seeds than the default.
"""

import os
import random
from dataclasses import replace

import pytest

from elasticjob.api.job import RENDEZVOUS, WORKER
from elasticjob.controller.planning.snapshot import Phase
from tests.support.managed_scene import BROKEN_CONNECTION
from tests.unit.controller.training_scene import GRACE, TrainingScene, serial

SEEDS = int(os.environ.get("STORM_SEEDS", "100"))
FAULTS = [
    *("cut", "mend", "link", "delete", "kill", "start", "etcd"),  # the cluster's
    *("crash", "slow", "evaluate", "script"),  # the script's
    *("scale", "suspend", "quota", "evict", "operator"),
]
# A fault that leaves the state in few hands, and those that make this matter. Chance alone seldom lines them up.
SEQUELS = {
    "evaluate": ["suspend", "suspend", "evict", "scale"],
    "crash": ["cut", "cut", "delete", "delete", "scale", "evict"],
    "cut": ["suspend", "scale"],
    "suspend": ["operator"],
    "evict": ["operator"],
}
MODES = ["Auto", "SameRun", "Held"]
AMPLE_QUOTA = 10


class Storm(TrainingScene):
    """A job of a random kind, which `strike` disturbs at random."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        allowed = self.chance.choice([None, [2, 4], [2, 3, 5]])
        policy = {"backoffLimit": 1000, "resetAfterSeconds": 100_000}
        super().__init__(
            quota=AMPLE_QUOTA,
            library=seed % 4 > 0,
            spares=self.chance.choice([None, 1]),
            maxNodes=5,
            allowedNodes=allowed,
            heartbeatTimeoutSeconds=3,
            failurePolicy=policy,
            resizePolicy="Restart" if seed % 8 == 0 else None,
        )
        self.label("research" if seed % 3 == 0 else None)
        # What the script turns out to be, in the order in which it says so.
        findings = [[], ["same_run", "unsupported"], ["framework_found", "needs_full_size"], ["unsupported"]]
        self.findings, self.modes = self.chance.choice(findings) if seed % 8 else [], []
        self.stormy = True
        self.failed_rounds, self.started = set(), {}
        self.ends = {}  # the time at which each passing fault ends
        self._stale, self._sequels = None, []

    def snapshot(self):
        """Caches may stand still for a while. The job itself can't: a stale one loses its status write."""
        fresh = super().snapshot()
        lagging = self.stormy and self._stale and self.chance.random() < 0.3
        if lagging and self._stale.job.status.rendezvous == self.status.rendezvous:
            part = self.chance.choice(["pods", "rendezvous"]) if fresh.rendezvous else "pods"  # no etcd, no view
            self.wake_at = self.clock
            fresh = replace(fresh, **{part: getattr(self._stale, part)})
        self._stale = fresh
        return fresh

    def carry_out(self, action):
        if self.stormy and self.chance.random() < 0.1:
            self.wake_at = self.clock  # the request failed and is retried, or the operator died before it
        else:
            super().carry_out(action)

    def reconcile(self, snapshot):
        """Makes a pass unless the operator is down, and checks what that has changed."""
        if "operator" in self.ends:
            return
        given, roster, stopping, quota = len(self.orders), set(self.workers), self.stopping, self.with_quota
        super().reconcile(snapshot)
        for position in range(given, len(self.orders)):
            self.check_order(self.orders[position], self.orders[:position])
        self.check_drops(roster - set(self.workers) - stopping.keys(), snapshot)
        self.check_stops({worker for worker, _ in self.stopping.items() - stopping.items()}, snapshot)
        for worker in (roster - set(self.workers)) & self.silent:  # only now, as an evicted holder is owed its time too
            if self.is_unheard(worker, snapshot):
                self.write_off(worker)
        in_use = {pod.workload for name, pod in self.pods.items() if pod.active and name in snapshot.pods}
        assert in_use.isdisjoint(quota - self.with_quota), "quota is given back only when its pods have ended"

    @property
    def stopping(self):
        """The grace period of each worker's pod that has been told to stop."""
        pods = (pod for pod in self.pods.values() if pod.role == WORKER and (pod.deleting or pod.halted))
        return {serial(pod.name): pod.deletion_grace or GRACE for pod in pods}

    @property
    def with_quota(self):
        return {name for name, workload in self.workloads.items() if workload.holds_quota}

    def check_order(self, order, earlier):
        assert all(order.number >= other.number for other in earlier), "numbers never go back"
        if order.stop is None:
            assert len(order.members) >= self.job.spec.min_nodes, "never a round below the minimum"
            assert len(order.members) in (self.job.spec.allowed_nodes or range(6))
            if order.number not in self.started and (order.mode == "Held" or self.status.waits_for_full_size):
                assert len(order.members) == self.status.full_nodes, "a held job trains only at its full size"
            assert order.mode != "SameRun" or len(order.members) <= order.full_nodes
            if self.status.queue:
                pods = (self.pods[pod] for pod, _, _ in order.members if pod in self.pods)
                assert {pod.workload for pod in pods} <= self.with_quota, "a queued job trains only on its quota"
            assert self.started.setdefault(order.number, order).members == order.members
            assert [n for n, other in self.started.items() if other.port == order.port] == [order.number]

    def check_drops(self, dropped, snapshot):
        """Checks the workers that this pass has taken off the roster, other than those whose pods were ending."""
        holders = self.last_holders
        if dropped & holders and holders.isdisjoint(self.workers):
            is_forced = (
                self.job.spec.suspend
                or self.status.is_queued
                or any(self.is_unheard(worker, snapshot) or self.is_reclaimed(worker) for worker in dropped & holders)
            )
            assert is_forced, "the last holder is never dropped by choice"

    def check_stops(self, stopped, snapshot):
        """Checks the workers whose pods this pass has deleted or halted."""
        holders, graces = self.last_holders, self.stopping
        if stopped & holders and holders <= graces.keys():
            assert any(graces[worker] == GRACE for worker in holders), "the last holder gets its time to save"
            # The status has whole seconds, so the queue's time may be up a second early.
            cannot_wait = any(self.is_unheard(w, snapshot) or self.is_reclaimed(w, since=GRACE - 1) for w in stopped)
            can_save = {worker for worker, step in self.steps.items() if step >= self.newest} - self.in_script
            assert cannot_wait or can_save, "the last holder keeps its pod until it can save"
            if cannot_wait:
                self.hurried |= holders

    def is_unheard(self, worker, snapshot):
        """Whether etcd is lost, or has no report of this worker. An etcd that is merely unread is no excuse."""
        etcd, view = snapshot.job.status.rendezvous, snapshot.rendezvous
        if not (etcd and etcd.pod_name in snapshot.pods):
            return True
        return self.name(worker) not in view.joined if view else not etcd.reached

    def is_reclaimed(self, worker, since=0):
        """Whether the queue has wanted the quota of this worker, or of etcd, back for that many seconds."""
        pods = (pod for pod in self.pods.values() if pod.name == self.name(worker) or pod.role == RENDEZVOUS)
        evictions = (self.workloads[pod.workload].evicted_at for pod in pods if pod.workload)
        return any(moment and (self.now - moment).total_seconds() >= since for moment in evictions)

    def check(self):
        self.modes.append(MODES.index(self.status.resize_mode or "Auto"))
        assert self.modes[-1] >= self.modes[-2:][0], "a job only moves down the table"
        held = {self.name(worker): agent.round for worker, agent in self.agents.items() if agent.running}
        live = [n for n, order in self.started.items() if all(held.get(pod) == n for pod, _, _ in order.members)]
        # Nobody can stop a round all of whose members are cut off, so it is enough that their pods were deleted.
        given_up = {self.name(worker) for worker in self.silent & self.stopping.keys()}
        live = [n for n in live if not given_up.issuperset(pod for pod, _, _ in self.started[n].members)]
        assert len(live) <= 1, "never two live rounds"
        assert self.status.failures <= len(self.failed_rounds), "no failure is charged twice, and no loss at all"
        assert self.last_holders or self.checkpoint >= self.newest, "the newest step is held or saved"

    def strike(self):
        """Does some faults at random, after the sequel to the last tick's, if that has one."""
        faults, self._sequels = self._sequels, []
        while self.chance.random() < 0.2:
            faults.append(self.chance.choice(FAULTS))
        for fault in faults:
            self.fault(fault)
            if fault in SEQUELS and self.chance.random() < 0.6:
                self._sequels.append(self.chance.choice(SEQUELS[fault]))

    def fault(self, fault):
        present = [worker for worker in self.agents if self.name(worker) in self.pods]
        running = [worker for worker in present if self.agents[worker].running and worker not in self.silent]
        victims = sorted(self.last_holders) if len(self.last_holders) == 1 else present
        match fault:
            case "cut" if present:
                self.silent |= set(present if self.chance.random() < 0.15 else [self.chance.choice(victims)])
            case "mend":
                self.silent -= set(present)
                self.broken.clear()
            case "link" if len(present) > 1:
                self.broken.add(tuple(self.chance.sample(present, 2)))
            case "delete" if present:
                self.delete(worker := self.chance.choice(victims))
                self.hurried.add(worker)
            case "kill" if present:
                self.write_off(worker := self.chance.choice(present))
                self.vanish(worker)
            case "start" if new := [w for w in self.workers if w not in self.agents and self.name(w) in self.pods]:
                self.change(new[0], phase=Phase.ENDED, active=False, disruption="its node rejected it")
            case "etcd" if self.status.rendezvous:
                self.pods.pop(self.etcd, None)
            case "crash" if running:
                self.crash(*self.chance.sample(running, len(running)))
            case "slow":
                self.declining = set(self.chance.sample(present, len(present) // 4))
                self.busy = set(self.chance.sample(running, len(running) // 2))
                self.ends[fault] = self.clock + self.chance.choice([4, 20])
            case "evaluate" if not self.in_script:
                self.in_script = (self.steps.keys() - self.stopping.keys()) & set(running)
                self.ends[fault] = self.clock + self.chance.choice([4, 20])
            case "script" if self.status.resize_mode == "Held":
                pass  # no adapter runs that could find something
            case "script" if running and self.findings and self.findings[0] == "same_run":
                self.update(running[0], same_run=bool(self.findings.pop(0)))
            case "script" if running and self.findings:
                self.lose_state(running[0])
                self.report(running[0], "failed", 1, "Traceback\nelasticjob.Error: Why.", self.findings.pop(0))
            case "scale":
                self.edit(replicas=self.chance.randint(2, 5))
            case "suspend" if fault not in self.ends:
                self.edit(suspend=True)
                self.ends[fault] = self.clock + self.chance.choice([0.5, 4, 12])
            case "operator":
                self.ends[fault] = self.clock + self.chance.choice([0, 0, 3])
            case "quota":
                self.quota = self.chance.randint(0, 4)
                self.ends[fault] = self.clock + self.chance.choice([4, 12])
            case "evict" if admitted := [name for name, workload in self.workloads.items() if workload.is_admitted]:
                self.evict(self.chance.choice(admitted))

    def crash(self, culprit, *peers):
        self.failed_rounds.add(self.agents[culprit].round)
        peers = [w for w in peers if self.agents[w].round == self.agents[culprit].round and w not in self.in_script]
        for peer in peers[self.chance.choice([0, 1, 1, 5]) :]:  # the dirty ones: often all but one
            self.lose_state(peer)
        for peer in peers[:2]:
            self.report(peer, "failed", 1, BROKEN_CONNECTION)
        self.lose_state(culprit)
        self.report(culprit, "failed", 1, "ValueError")

    def end(self, fault):
        del self.ends[fault]
        match fault:
            case "slow":
                self.busy.clear()
            case "evaluate":
                self.in_script.clear()
            case "suspend":
                self.edit(suspend=False)
            case "quota":
                self.quota = AMPLE_QUOTA
            case "operator":
                self.take_over()

    def take_over(self):
        """Makes a new leader's first pass. It has seen no pod before, and has yet to read etcd."""
        self._stale = None
        self.pods = {name: replace(pod, age=0.0, phase_age=0.0) for name, pod in self.pods.items()}
        self.reconcile_without_etcd()
        self._stale, self.wake_at = None, self.clock

    def tick(self):
        for fault in [fault for fault, end in self.ends.items() if end <= self.clock]:
            self.end(fault)
        if self.library and self.status.resize_mode == "Held":  # from now on, each round restarts the script
            self.library = False
            for worker in list(self.steps):
                self.lose_state(worker)
        for name, pod in list(self.pods.items()):
            if pod.phase is Phase.UNSCHEDULED and not pod.deleting and self.chance.random() < 0.5:
                self.join(serial(name))
        self.end_pods()
        self.train_on()
        self.wait()
        self.check()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_invariants_hold_through_faults_and_the_job_finishes_once_they_stop(seed):
    storm = Storm(seed).wait()
    for _ in range(120):
        storm.strike()
        storm.tick()

    storm.stormy = False
    steady = 0
    for _ in range(2000):
        storm.tick()
        is_held = storm.status.resize_mode == "Held" or storm.status.waits_for_full_size
        size = storm.status.full_nodes if is_held else storm.job.spec.size_with(storm.job.spec.wanted_nodes)
        training = [w for w in storm.members if storm.agents[w].running and w not in storm.silent]
        steady = steady + 1 if storm.status.nodes == len(training) == size and not storm.ends else 0
        if steady == 40:
            break
    assert steady == 40, "progress once the faults stop"
    for worker in storm.members:
        storm.report(worker, "succeeded")
    assert storm.wait(15).status.state == "Succeeded"
