"""A scene whose members follow the Managed protocol, and whose etcd is read by the real ledger."""

import functools
import itertools
from dataclasses import is_dataclass, replace

from elasticjob.controller.launchers.managed.ledger import Ledger
from elasticjob.controller.planning.decision import Announce
from elasticjob.protocol import causes, records
from elasticjob.protocol.etcd_gateway import Entry
from elasticjob.protocol.records import Activity, Outcome, Progress, Registration, Round
from tests.support.scene import Scene

BROKEN_CONNECTION = "RuntimeError: Connection closed by peer"


@functools.lru_cache(maxsize=16)  # every agent reads the order several times in each tick
def _decode_order(value):
    return records.decode(Round, value)


class ManagedScene(Scene):
    """Agents obey at the next tick, unless they are `silent`, or `busy` with a checkpoint. Those `in_script` have
    a holder that does not pause, so they obey only the order to dump, which costs them their state.

    With `library`, they hold a state and hand it over. `broken` has the pairs that can't reach each other, and
    `one_way` those of which the first can't reach the second. They prepare the next round at the next tick, unless
    they are `busy` or `declining`.
    """

    def __init__(self, library=False, protocol=records.PROTOCOL, **spec):
        self.protocol, self.declining, self.in_script = protocol, set(), set()
        self.library, self.lost_its_state = library, False
        self.agents, self.outcomes, self.heard_at = {}, {}, {}
        self.busy, self.broken, self.one_way, self.orders = set(), set(), set(), []
        self._probed, self._unanswered_since = {}, {}
        self._counter = itertools.count(1)
        super().__init__(launcher="Managed", **spec)

    @property
    def order(self):
        entry = self.keys.get(records.ROUND)
        return entry and _decode_order(entry.value)

    @property
    def next_order(self):
        entry = self.keys.get(records.NEXT_ROUND)
        return entry and _decode_order(entry.value)

    @property
    def members(self):
        return [int(worker.name.rpartition("-")[2]) for worker in self.status.ranked_workers]

    def empty_etcd(self):
        self.keys, self.outage, self.heard_at = {}, None, {}
        self.restart_operator()

    def restart_operator(self):
        self.ledger = Ledger(self.job.spec.heartbeat_timeout_seconds)
        self.ledger.reset(self.keys.values(), self.clock)
        self._has_news = True

    def etcd_has_news(self):
        had_news, self._has_news = self._has_news, False
        return had_news or self.ledger.silences_are_growing

    def write(self, key, record):
        """A record, or bytes as they are, or None to delete the key."""
        entry = Entry(key, records.encode(record) if is_dataclass(record) else record, next(self._counter))
        if self.keys.pop(key, None) or record:
            self.ledger.apply([entry], self.clock)
            self._has_news = True
        if record:
            self.keys[key] = entry

    def update(self, worker, **changes):
        self.agents[worker] = replace(self.agents[worker], **changes)
        if worker in self.heard_at and worker not in self.silent:
            self.write(records.MEMBERS + self.name(worker), self.agents[worker])

    def join(self, *workers):
        self.start(*workers)
        for worker in workers:
            ports = {"port": next(self._counter), "next_port": next(self._counter)}
            self.agents[worker] = Registration(f"10.0.0.{worker}", procs=1, protocol=self.protocol, **ports)

    def report(self, worker, result, exit_code=None, traceback="", cause="", exited_rank=None):
        cause = cause or (causes.PEER if BROKEN_CONNECTION in traceback else causes.OWN if result == "failed" else "")
        outcome = Outcome(self.agents[worker].round, result, None, exit_code, traceback, cause=cause)
        self.outcomes[worker] = replace(outcome, exited_rank=exited_rank)
        self.update(worker, running=False, finishing=False, **self._next_ports(worker))
        if worker in self.heard_at and worker not in self.silent:
            self.write(records.OUTCOMES + self.name(worker), self.outcomes[worker])

    def step(self, steps):
        self.write(records.PROGRESS, Progress(self.order.number, steps, in_place=self.library))

    def take_steps(self, seconds, each=0.5, **fields):
        """From the step that it has reached, or from `resumed_from`. The script reports that as the agent would."""
        for _ in range(round(seconds / each)):
            self.wait(each)
            if order := self.order.members and self.order:
                before, start = self.ledger.progress, fields.get("resumed_from")
                first = order.steps if start is None else start
                steps = before.steps if before and before.round == order.number else first
                self.write(records.PROGRESS, Progress(order.number, steps + 1, lost=order.steps - first, **fields))
                self.reconcile()
        return self

    def tell(self, worker, **fields):
        self.write(records.ACTIVITY + self.name(worker), Activity(self.order.number, **fields))

    def train(self, *workers):
        self.wait(1)
        self.join(*workers)
        return self.wait(20 if len(workers) < len(self.workers) else 10)

    def view(self):
        for worker in self.agents:
            if worker not in self.silent:
                self._heartbeat(worker)
                self._obey(worker)
                self._prepare(worker)
                self._probe(worker)
            elif self.clock - self.heard_at.get(worker, self.clock) >= self.job.spec.heartbeat_timeout_seconds:
                del self.heard_at[worker]
                self.write(records.MEMBERS + self.name(worker), None)
        self.ledger.answered(self.clock)
        for worker, moment in self.heard_at.items():
            self.ledger.heard(self.name(worker), moment - 1)  # as etcd's rounding leaves it
        self.ledger.peers_silent_for = self.clock - max(self.heard_at.values(), default=self.clock)
        return self.ledger.view(self.clock)

    def carry_out(self, action):
        if isinstance(action, Round):
            self.orders.append(action)
            self.write(records.ROUND, action)
            if action.stop is None:
                for key in [key for key in self.keys if key.startswith(records.OUTCOMES)]:
                    self.write(key, None)
        elif isinstance(action, Announce):
            self.write(records.NEXT_ROUND, action.order)
        super().carry_out(action)

    def _next_ports(self, worker):
        return {"port": self.agents[worker].next_port, "next_port": next(self._counter)}

    def _prepare(self, worker):
        coming, agent = self.next_order, self.agents[worker]
        is_member = (
            coming and coming.number > agent.round and any(row[0] == self.name(worker) for row in coming.members)
        )
        number = coming.preparation if is_member and worker not in self.busy else 0
        answers = (0, number) if worker in self.declining else (number, 0)
        if answers != (agent.prepared, agent.declined):
            self.update(worker, prepared=answers[0], declined=answers[1])

    def _heartbeat(self, worker):
        if worker not in self.heard_at:
            self.write(records.MEMBERS + self.name(worker), self.agents[worker])
            self.write(records.OUTCOMES + self.name(worker), self.outcomes.get(worker))
        self.heard_at[worker] = self.clock

    def _obey(self, worker):
        agent, order = self.agents[worker], self.order
        if order is None or order.number < agent.round:
            return
        switches = order.number > agent.round and order.preparation and order.preparation == agent.prepared
        if agent.running and not switches:
            stop = order.stop if order.number == agent.round else "drain" if order.preparation else "abort"
            if worker in self.in_script:
                if stop == "dump":
                    self.in_script.remove(worker)
                    self.update(worker, state_round=0, state_step=None)
                    self.report(worker, "stopped")
            elif stop and not (stop == "drain" and worker in self.busy):
                self.report(worker, "hung" if stop == "dump" else "stopped")
        elif order.number > agent.round:
            if order.stop:
                self.update(worker, round=order.number, **self._next_ports(worker))
            elif any(pod == self.name(worker) for pod, _, _ in order.members):
                ports = self._next_ports(worker) if order.port == agent.next_port else {}
                self.update(worker, round=order.number, running=True, **ports)
                self._take_the_state(worker)
            else:
                self.update(worker, round=order.number)

    def _take_the_state(self, worker):
        if not self.library:
            return
        if self.order.members[0][0] == self.name(worker):
            self.step(7)
        has_holder = any(self.agents[member].state_step for member in self.members)
        self.lost_its_state |= self.order.number > 1 and not has_holder
        self.update(worker, state_round=self.order.number, state_step=7)

    def _probe(self, worker):
        """A peer is lost when it has not answered for a tick."""
        if self.order and self.order.members:
            self._probed[worker] = [int(pod.rpartition("-")[2]) for pod, _, _ in self.order.members]
        lost = []
        for peer in set(self._probed.get(worker, ())) - {worker}:
            is_blocked = (worker, peer) in self.broken | self.one_way or (peer, worker) in self.broken
            if peer not in self.silent and not is_blocked:
                self._unanswered_since.pop((worker, peer), None)
            elif self.clock > self._unanswered_since.setdefault((worker, peer), self.clock):
                lost.append(self.name(peer))
        if tuple(lost) != self.agents[worker].unreachable:
            self.update(worker, unreachable=tuple(lost))
