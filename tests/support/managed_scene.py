"""A scene whose members follow the Managed protocol, and whose etcd is read by the real ledger."""

import itertools
from dataclasses import replace

from elasticjob.controller.rendezvous.managed.ledger import Ledger
from elasticjob.protocol import records
from elasticjob.protocol.etcd_gateway import Entry
from elasticjob.protocol.records import Outcome, Progress, Registration, Round
from tests.support.scene import Scene

BROKEN_CONNECTION = "RuntimeError: Connection closed by peer"


class ManagedScene(Scene):
    """Agents obey at the next tick, unless they are `silent`, or `busy` with a checkpoint."""

    def __init__(self, **spec):
        self.agents, self.outcomes, self.heard_at = {}, {}, {}
        self.busy, self.orders = set(), []
        self._counter = itertools.count(1)
        super().__init__(launcher="Managed", **spec)

    @property
    def order(self):
        entry = self.keys.get(records.ROUND)
        return entry and records.decode(Round, entry.value)

    @property
    def members(self):
        return [int(worker.name.rpartition("-")[2]) for worker in self.status.ranked_workers]

    def empty_etcd(self):
        self.keys, self.outage, self.heard_at = {}, None, {}
        self.restart_operator()

    def restart_operator(self):
        self.ledger = Ledger(self.job.spec.heartbeat_timeout_seconds)
        self.ledger.reset(self.keys.values(), self.clock)

    def write(self, key, record):
        entry = Entry(key, record and records.encode(record), next(self._counter))
        if self.keys.pop(key, None) or record:
            self.ledger.apply([entry], self.clock)
        if record:
            self.keys[key] = entry

    def update(self, worker, **changes):
        self.agents[worker] = replace(self.agents[worker], **changes)
        if worker in self.heard_at and worker not in self.silent:
            self.write(records.MEMBERS + self.name(worker), self.agents[worker])

    def join(self, *workers):
        self.start(*workers)
        for worker in workers:
            self.agents[worker] = Registration(f"10.0.0.{worker}", next(self._counter), 1)

    def report(self, worker, result, exit_code=None, traceback=""):
        self.outcomes[worker] = Outcome(self.agents[worker].round, result, None, exit_code, traceback)
        self.update(worker, running=False, finishing=False, port=next(self._counter))
        if worker in self.heard_at and worker not in self.silent:
            self.write(records.OUTCOMES + self.name(worker), self.outcomes[worker])

    def step(self, steps):
        self.write(records.PROGRESS, Progress(self.order.number, steps))

    def train(self, *workers):
        self.wait(1)
        self.join(*workers)
        return self.wait(20 if len(workers) < len(self.workers) else 10)

    def view(self):
        for worker in self.agents:
            if worker not in self.silent:
                self._heartbeat(worker)
                self._obey(worker)
            elif self.clock - self.heard_at.get(worker, self.clock) >= self.job.spec.heartbeat_timeout_seconds:
                del self.heard_at[worker]
                self.write(records.MEMBERS + self.name(worker), None)
        self.ledger.answered(self.clock)
        self.ledger.peers_silent_for = self.clock - max(self.heard_at.values(), default=self.clock)
        return self.ledger.view(self.clock)

    def carry_out(self, action):
        if isinstance(action, Round):
            self.orders.append(action)
            self.write(records.ROUND, action)
            if action.stop is None:
                for key in [key for key in self.keys if key.startswith(records.OUTCOMES)]:
                    self.write(key, None)
        super().carry_out(action)

    def _heartbeat(self, worker):
        if worker not in self.heard_at:
            self.write(records.MEMBERS + self.name(worker), self.agents[worker])
            self.write(records.OUTCOMES + self.name(worker), self.outcomes.get(worker))
        self.heard_at[worker] = self.clock

    def _obey(self, worker):
        agent, order = self.agents[worker], self.order
        if order is None or order.number < agent.round:
            return
        if agent.running:
            stop = order.stop if order.number == agent.round else "abort"
            if stop and not (stop == "drain" and worker in self.busy):
                self.report(worker, "hung" if stop == "dump" else "stopped")
        elif order.number > agent.round:
            if order.stop:
                self.update(worker, round=order.number, port=next(self._counter))
            elif any(pod == self.name(worker) for pod, _, _ in order.members):
                self.update(worker, round=order.number, running=True)
