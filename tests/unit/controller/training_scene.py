"""Defines a scene that trains and ends its pods by itself, and knows which step each of them really holds."""

from collections import defaultdict
from dataclasses import replace

from elasticjob.api.job import WORKER
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.protocol.records import PROGRESS, Progress
from tests.support.scene import TICK
from tests.unit.controller.queueing.queue_scene import QueueScene

GRACE = 8
_ORDER_TIMEOUT, _MOST_GRACE_TO_TRAIN = 2, 0.8  # as in the agent
_SAVE_SECONDS = 3  # more than a pod has that is deleted at once
_SEND_SECONDS = 2


def serial(pod):
    return int(pod.rpartition("-")[2])


class TrainingScene(QueueScene):
    """A round takes a step in each tick in which all of its members can work together.

    `steps` has what each worker has in memory, and `checkpoint` what is in storage. A holder saves only when it is told
    to leave, so no checkpoint at an interval hides a loss. `newest` is the step that training has to go on from. It
    falls only when a holder is lost to something that the operator can't help, which `write_off` records.
    """

    def __init__(self, **spec):
        self.steps, self.checkpoint, self.newest = {}, 0, 0
        self.written_off, self._stepping_round = set(), 0
        self._saving_for, self._sending_for = defaultdict(float), defaultdict(float)  # by worker, and by round
        self.hurried = set()  # the workers whose pods were told to stop at a time that the operator did not choose
        super().__init__(checkpointGraceSeconds=GRACE, **spec)

    @property
    def last_holders(self):
        """The workers that have the newest step, unless that is saved."""
        return {w for w, step in self.steps.items() if step >= self.newest > self.checkpoint} - self.written_off

    def write_off(self, worker):
        """Records that the job may go on without what this worker holds."""
        was_holder = worker in self.last_holders
        self.written_off.add(worker)
        if was_holder:
            self.newest = max([self.checkpoint, *(s for w, s in self.steps.items() if w not in self.written_off)])

    def lose_state(self, worker):
        """Empties a worker's memory, as a crash does. Its pod may hold a state again later."""
        self.write_off(worker)
        self.written_off.remove(worker)
        self.steps.pop(worker, None)
        self.update(worker, state_round=0, state_step=None)

    def delete(self, worker, grace=None):
        pod = self.pods[self.name(worker)]
        if not pod.deleting or (grace and grace < pod.grace_left):  # a second deletion can only shorten the time
            super().delete(worker, grace)

    def vanish(self, *workers):
        super().vanish(*workers)
        for worker in self.agents.keys() & workers:
            self.steps.pop(worker, None)
            self.in_script.discard(worker)
            self.agents[worker] = replace(self.agents[worker], running=False)

    def report(self, worker, *args, **fields):
        if self.agents[worker].state_step is None:
            self.steps.pop(worker, None)
        else:  # only a paused holder says how far it has come
            self.agents[worker] = replace(self.agents[worker], state_step=self.steps[worker])
        self.in_script.discard(worker)
        super().report(worker, *args, **fields)

    def _take_the_state(self, worker):
        """Does nothing, because `train_on` hands the state over once all members are there."""

    def train_on(self):
        """Takes a step if the latest round can, after its hand-over if that is still to come."""
        order = next((order for order in reversed(self.orders) if order.members), None)
        members = [serial(pod) for pod, _, _ in order.members] if order else []
        if not members or any(set(link) <= set(members) for link in self.broken):
            return
        for worker in members:
            agent = self.agents[worker]
            if not agent.running or agent.round != order.number or worker in self.silent or worker in self.in_script:
                return
        is_new = self._stepping_round != order.number
        if self.library:
            step = max(self.checkpoint, *(self.steps.get(worker, 0) for worker in members))
            assert step >= self.newest, "training goes back only if the cluster took every holder"
            if is_new and not self._hand_over(order.number, members, step):
                return
            self.newest = step + 1
            self.steps |= dict.fromkeys(members, self.newest)
        self._stepping_round = order.number
        if is_new or PROGRESS not in self.keys:
            self.write(PROGRESS, Progress(order.number, self.newest or 1, in_place=bool(self.library)))

    def _hand_over(self, number, members, step):
        """Takes a round's hand-over one tick further, and returns whether all members now have the state."""
        self._sending_for[number] += TICK
        if self._sending_for[number] < _SEND_SECONDS and any(self.steps.get(w, 0) < step for w in members):
            return False
        for worker in members:
            self.update(worker, state_round=number, state_step=step)
        for worker in self.written_off & self.steps.keys():  # training has gone on without their later steps
            self.steps[worker] = min(self.steps[worker], step)
        return True

    def end_pods(self):
        """Lets each pod that is told to stop use a tick of its grace period, and kills it when that is over."""
        for name, pod in list(self.pods.items()):
            if not (pod.deleting or pod.halted):
                continue
            worker = serial(name) if pod.role == WORKER else name
            if worker not in self.agents:
                self.vanish(worker)
                continue
            if worker in self.silent:
                self.write_off(worker)
            elif pod.halted or self._has_left(worker, pod):  # a halted pod has had its grace period already
                self.checkpoint = max(self.checkpoint, self.steps.get(worker, 0))
                self.update(worker, saved_step=self.checkpoint if self.library else None)
                self.vanish(worker)
                continue
            if pod.phase is Phase.ENDED or pod.grace_left <= 0:
                if worker in self.hurried:
                    self.write_off(worker)
                self.vanish(worker)

    def _has_left(self, worker, pod):
        """Takes a signalled agent one tick further, and returns whether it has paused and then had time to save."""
        if not self.agents[worker].leaving:
            self.update(worker, leaving=True)
        if self.agents[worker].running:
            limit = _MOST_GRACE_TO_TRAIN * GRACE if self.next_order else _ORDER_TIMEOUT
            is_stopped = self.order and self.order.stop
            if worker not in self.in_script and (is_stopped or pod.deletion_grace - pod.grace_left >= limit):
                self.report(worker, "left")
            return False
        self._saving_for[worker] += TICK
        return self._saving_for[worker] >= _SAVE_SECONDS or worker not in self.steps
