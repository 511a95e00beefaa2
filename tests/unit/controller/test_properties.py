"""Random faults against the round and verdict rules, with the invariants checked at every tick."""

import random
from dataclasses import replace

import pytest

from elasticjob.controller.planning.decision import Delete
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.protocol.records import Round
from tests.support.managed_scene import BROKEN_CONNECTION, ManagedScene

FAULTS = ["cut", "mend", "delete", "crash", "scale", "operator", "etcd", "slow", "link", "script", "suspend", "start"]
MODES = ["Auto", "SameRun", "Held"]


class Storm(ManagedScene):
    def __init__(self, seed):
        self.chance = random.Random(seed)
        allowed = self.chance.choice([None, [2, 4], [2, 3, 5]])
        policy = {"backoffLimit": 1000, "resetAfterSeconds": 100_000}
        super().__init__(
            library=seed % 2,
            spares=self.chance.choice([None, 1]),
            maxNodes=5,
            allowedNodes=allowed,
            heartbeatTimeoutSeconds=3,
            failurePolicy=policy,
            resizePolicy="Restart" if seed % 5 == 0 else None,
        )
        # What the script turns out to be, in the order in which it says so.
        findings = [[], ["same_run", "unsupported"], ["framework_found", "needs_full_size"], ["unsupported"]]
        self.findings, self.modes = findings[seed // 2 % 4] if seed % 5 else [], []
        self.stormy = True
        self.failed_rounds, self.started = set(), {}
        self._stale = None

    def snapshot(self):
        """Caches may stand still for a while. The job itself can't: a stale one loses its status write."""
        fresh = super().snapshot()
        lagging = self.stormy and self._stale and self.chance.random() < 0.3
        if lagging and self._stale.job.status.rendezvous == self.status.rendezvous:
            part = self.chance.choice(["pods", "rendezvous"])
            self.wake_at = self.clock
            fresh = replace(fresh, **{part: getattr(self._stale, part)})
        self._stale = fresh
        return fresh

    def carry_out(self, action):
        if self.stormy and self.chance.random() < 0.1:
            self.wake_at = self.clock  # the request failed and is retried, or the operator died before it
            return
        if isinstance(action, Round):
            self.check_order(action)
        if isinstance(action, Delete) and action.at_once:
            self.check_deletion(action.child.name)
        super().carry_out(action)

    def check_order(self, order):
        assert order.number >= max((earlier.number for earlier in self.orders), default=0), "numbers never go back"
        if order.stop is None:
            assert len(order.members) >= self.job.spec.min_nodes, "never a round below the minimum"
            assert len(order.members) in (self.job.spec.allowed_nodes or range(6))
            if order.number not in self.started and (order.mode == "Held" or self.status.waits_for_full_size):
                assert len(order.members) == self.status.full_nodes, "a held job trains only at its full size"
            assert order.mode != "SameRun" or len(order.members) <= order.full_nodes
            assert self.started.setdefault(order.number, order).members == order.members
            assert [n for n, other in self.started.items() if other.port == order.port] == [order.number]

    def check_deletion(self, pod):
        holders = {self.name(worker) for worker, agent in self.agents.items() if agent.state_step is not None}
        assert holders & self.pods.keys() != {pod}, "the last holder gets its time to save"

    def check(self):
        self.modes.append(MODES.index(self.status.resize_mode or "Auto"))
        assert self.modes[-1] >= self.modes[-2:][0], "a job only moves down the table"
        held = {self.name(worker): agent.round for worker, agent in self.agents.items() if agent.running}
        live = [n for n, order in self.started.items() if all(held.get(pod) == n for pod, _, _ in order.members)]
        assert len(live) <= 1, "never two live rounds"
        assert self.status.failures <= len(self.failed_rounds), "no failure is charged twice, and no loss at all"

    def run_pods(self):
        for name, pod in list(self.pods.items()):
            if "worker" not in name or self.chance.random() < 0.5:
                continue
            worker = int(name.rpartition("-")[2])
            if pod.deleting and worker not in self.silent and worker in self.agents and self.agents[worker].running:
                self.update(worker, leaving=True)
            elif pod.deleting or pod.halted:
                self.vanish(worker)
                if worker in self.agents:
                    self.agents[worker] = replace(self.agents[worker], running=False)
            elif pod.phase is Phase.UNSCHEDULED:
                self.join(worker)

    def fault(self):
        present = [worker for worker in self.agents if self.name(worker) in self.pods]
        running = [worker for worker in present if self.agents[worker].running and worker not in self.silent]
        match self.chance.choice(FAULTS):
            case "cut" if present:
                self.silent.add(self.chance.choice(present))
            case "mend":
                self.silent -= set(present)
                self.broken.clear()
            case "link" if len(present) > 1:
                self.broken.add(tuple(self.chance.sample(present, 2)))
            case "delete" if present:
                self.delete(self.chance.choice(present))
            case "crash" if running:
                culprit, *peers = self.chance.sample(running, len(running))
                self.failed_rounds.add(self.agents[culprit].round)
                for peer in peers[:2]:
                    if self.agents[peer].round == self.agents[culprit].round:
                        self.report(peer, "failed", 1, BROKEN_CONNECTION)
                self.report(culprit, "failed", 1, "ValueError")
            case "scale":
                self.edit(replicas=self.chance.randint(2, 5))
            case "operator":
                self._stale = None
                self.reconcile_without_etcd()
            case "script" if self.status.resize_mode == "Held":
                pass  # no adapter runs that could find something
            case "script" if running and self.findings and self.findings[0] == "same_run":
                self.update(running[0], same_run=bool(self.findings.pop(0)))
            case "script" if running and self.findings:
                self.report(running[0], "failed", 1, "Traceback\nelasticjob.Error: Why.", self.findings.pop(0))
            case "suspend":
                self.edit(suspend=True)
                self.wait(self.chance.choice([0.5, 4])).edit(suspend=False)
            case "start" if new := [w for w in self.workers if w not in self.agents and self.name(w) in self.pods]:
                self.change(new[0], phase=Phase.ENDED, active=False, disruption="its node rejected it")
            case "etcd":
                self.pods.pop(self.etcd, None)
            case "slow":
                self.declining = set(self.chance.sample(present, len(present) // 4))
                self.busy = set(self.chance.sample(running, len(running) // 2))

    def tick(self):
        self.run_pods()
        self.wait()
        self.check()


@pytest.mark.parametrize("seed", range(40))
def test_the_invariants_hold_through_faults_and_the_job_finishes_once_they_stop(seed):
    storm = Storm(seed).wait()
    for _ in range(300):
        if storm.chance.random() < 0.15:
            storm.fault()
        storm.tick()

    storm.stormy, storm.busy = False, set()
    steady = 0
    for _ in range(2000):
        storm.tick()
        is_held = storm.status.resize_mode == "Held" or storm.status.waits_for_full_size
        size = storm.status.full_nodes if is_held else storm.job.spec.size_with(storm.job.spec.wanted_nodes)
        training = [w for w in storm.members if storm.agents[w].running and w not in storm.silent]
        steady = steady + 1 if storm.status.nodes == len(training) == size else 0
        if steady == 40:
            break
    assert steady == 40, "progress once the faults stop"
    for worker in storm.members:
        storm.report(worker, "succeeded")
    assert storm.wait(15).status.state == "Succeeded"
