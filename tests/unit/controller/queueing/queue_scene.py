"""A scene whose job is in a queue with room for a number of workers."""

from dataclasses import replace

from elasticjob.api.job import QUEUE_LABEL, RENDEZVOUS, WORKER
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Create, Delete, Update
from elasticjob.controller.planning.snapshot import Readiness, Workload
from tests.support.managed_scene import ManagedScene


class QueueScene(ManagedScene):
    """The queue admits what fits in `quota`, and evicts the latest admissions while too much is held."""

    def __init__(self, quota, **spec):
        self.quota, self.workloads, self.unavailable = quota, {}, None
        super().__init__(**{"library": True, "maxNodes": 4} | spec)
        self.label("research")

    @property
    def held(self):
        return sum(workload.workers for workload in self.workloads.values() if workload.holds_quota)

    @property
    def minimum(self):
        return self.workloads[self.status.queue.workload]

    def label(self, queue):
        self.job.metadata = self.job.metadata.model_copy(update={"labels": {QUEUE_LABEL: queue} if queue else {}})

    def set(self, name, **facts):
        self.workloads[name] = replace(self.workloads[name], **facts)

    def evict(self, name):
        self.set(name, is_admitted=False, evicted_at=self.now, why="Preempted for another.")

    def start_pods(self, seconds=12):
        self.wait(2).join(*(worker for worker in self.workers if worker not in self.agents))
        return self.wait(seconds).take_steps(2, in_place=True)

    def let_pods_end(self):
        """As agents do once they have saved."""
        for _ in range(3):
            for name, pod in list(self.wait(4).pods.items()):
                if pod.deleting or pod.halted:
                    self.vanish(int(name.rpartition("-")[2]) if pod.role == WORKER else name)
        return self.wait(12)

    def snapshot(self):
        for name, workload in self.workloads.items():
            if not (workload.holds_quota or workload.is_finished):
                fits = self.held + workload.workers <= self.quota
                self.set(name, holds_quota=fits, is_admitted=fits, evicted_at=None, why="" if fits else "No quota.")
        while sum(w.workers for w in self.workloads.values() if w.is_admitted) > self.quota:
            self.evict([name for name, workload in self.workloads.items() if workload.is_admitted][-1])
        return replace(super().snapshot(), workloads=self.unavailable or dict(self.workloads))

    def carry_out(self, action):
        super().carry_out(action)
        match action:
            case Create(Child(Kind.WORKLOAD, name)):
                queue = self.status.queue
                self.workloads.setdefault(name, Workload(name, workers=queue.nodes if name == queue.workload else 1))
            case Delete(Child(Kind.WORKLOAD, name)):
                self.workloads.pop(name, None)
            case Update(Child(Kind.WORKLOAD, name, report)) if name in self.workloads:
                self.set(name, readiness=report.readiness, workers=report.workers)
                if report.release or report.finish:
                    freed = {"holds_quota": False, "is_admitted": False, "readiness": Readiness.WAITING}
                    self.set(name, is_finished=report.finish, **freed)
            case Create(Child(Kind.POD)) if self.status.queue:
                names = {worker.name: worker.workload for worker in self.status.workers}
                for name, pod in self.pods.items():
                    own = self.status.queue.workload if pod.role == RENDEZVOUS else names.get(name)
                    self.pods[name] = replace(pod, workload=pod.workload or own)
