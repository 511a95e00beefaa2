"""The Kubernetes backend: a job is an object in the API server, and its nodes are pods."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.status import Status
from elasticjob.api.terms import Reason
from elasticjob.controller.children import diagnostics, network
from elasticjob.controller.children.act import Actor
from elasticjob.controller.children.dispatch import Dispatcher
from elasticjob.controller.children.events import EventQueue
from elasticjob.controller.children.facts import ClusterFacts
from elasticjob.controller.children.job_cache import JobCache, StoredJob
from elasticjob.controller.children.observe import PodObserver
from elasticjob.controller.children.scheduling import SchedulingWatches
from elasticjob.controller.job_log import JobLog
from elasticjob.controller.kube.client import Kube
from elasticjob.controller.kube.throttle import JobThrottle
from elasticjob.controller.launchers.etcd_link import EtcdLink
from elasticjob.controller.planning.children import Kind
from elasticjob.controller.planning.decision import Decision
from elasticjob.controller.planning.snapshot import Snapshot
from elasticjob.controller.progress.steps import PROGRESS_SECONDS
from elasticjob.controller.settings import Settings


class KubernetesBackend:
    """Observes one job through the watches' caches, and acts on it through the API server."""

    def __init__(
        self,
        stored: StoredJob,
        api: Kube,
        throttle: JobThrottle,
        settings: Settings,
        facts: ClusterFacts,
        tunnelled: bool,
        log: JobLog,
        wake: Callable[[str], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        api = api.throttled_by(throttle.permit)
        self.cache = JobCache(stored, api, settings, facts, wake)
        self.job: ElasticJob | None = None  # as of the latest pass
        self.has_written = False  # whether that pass wrote the status
        self._stored = stored
        self._write_at = math.inf  # when to write a status update that was deferred
        self._api, self._throttle, self._settings, self._facts, self._log = api, throttle, settings, facts, log
        self._observer = PodObserver(facts.machines.reason_to_leave, facts.machines.topology_of)
        self._warnings = diagnostics.CreationWarnings(api, stored.namespace)
        self._link = EtcdLink(api, throttle, tunnelled, wake)
        self._scheduling = SchedulingWatches(api, settings, facts, wake)
        actor = Actor(api, settings, facts, self.cache, self._link, self._scheduling, log)
        self._dispatcher = Dispatcher(actor, EventQueue(api, log), wake, on_error)

    @property
    def due_in(self) -> float:
        """The seconds until the backend itself needs a pass, apart from the rules' timers."""
        deadlines = [self._write_at, self.cache.relist_at, self._dispatcher.create_again_at or math.inf]
        if self._warnings.waiting:
            deadlines.append(time.monotonic() + diagnostics.STUCK_SECONDS)
        return min(deadlines) - time.monotonic()

    def retry_creations(self) -> None:
        """Ends the back-off that follows a create request that the API server rejected."""
        self._dispatcher.create_again_at = 0.0

    async def observe(self) -> Snapshot | None:
        cache, job = self.cache, self.cache.job
        self._throttle.urgent = bool(job.status.round) and job.status.completion_time is None and not job.spec.suspend
        await cache.refresh()
        if cache.gone:
            return None
        self._stored, self.job = cache.stored, cache.job
        return await self._snapshot(self.job)

    async def logs(self, job: ElasticJob, pods: Sequence[str]) -> Mapping[str, str]:
        return await diagnostics.logs(self._api, job, pods)

    async def write_status(self, status: Status) -> bool:
        assert self.job
        changed, self._write_at = status != self.job.status, math.inf
        if changed and self._throttle.writes_are_scarce and _differ_only_in_progress(status, self.job.status):
            changed, self._write_at = False, time.monotonic() + PROGRESS_SECONDS
        self.has_written = changed
        if changed and not await self.cache.write_status(self._stored, status):
            return False
        self._log.debug("wrote the status" if changed else "left the status as it is")
        return True

    async def act(self, job: ElasticJob, decision: Decision) -> None:
        await self._dispatcher.dispatch(job, decision)

    def close(self) -> None:
        self._dispatcher.close()
        self._link.close()
        self._scheduling.close()

    async def _snapshot(self, job: ElasticJob) -> Snapshot:
        clock = time.monotonic()
        pods = self._observer.observe(self.cache.caches["pods"], datetime.now(UTC), clock, job.spec.trainer["name"])
        self._facts.machines.note_faults(job.status.node_faults or ())
        pods = await self._warnings.add_to(pods, clock)
        self._facts.etcd_needs_a_user |= any(
            p.problem and p.problem.reason == Reason.RUNS_AS_ROOT for p in pods.values()
        )
        return Snapshot(
            job,
            pods,
            service_address=next((service["spec"]["clusterIP"] for service in self.cache.caches["services"]), None),
            agent_image=self._settings.agent.image,
            rendezvous=await self._link.view(job, pods),
            refusal=self._dispatcher.refusal,
            children=self._states(job),
            workloads=self._scheduling.workloads(job),
            pod_groups=self._scheduling.pod_groups(job),
            has_budget=self._facts.budgets.cover(job),
            is_for_default_queue=await self._facts.default_queues.take(job),
            machine_start_seconds=self._settings.machine_start_seconds,
            timeouts=self._settings.timeouts,
        )

    def _states(self, job: ElasticJob) -> dict[Kind, dict[str, object]]:
        """Returns the states of the children that go with etcd's pod, in the form in which the rules ask for them."""
        peer, caches = self._settings.operator_peer or {}, self.cache.caches
        readers: dict[Kind, Callable[[Json], object]] = {
            Kind.SECRET: lambda _: None,
            Kind.NETWORK_POLICY: lambda body: None if network.is_current(job, peer, body) else "outdated",
            Kind.SERVICE: lambda _: None,
            Kind.ENDPOINT_SLICE: lambda body: next((found["addresses"][0] for found in body["endpoints"] or []), None),
        }
        return {
            kind: {body["metadata"]["name"]: read(body) for body in caches[kind]}
            for kind, read in readers.items()
            if kind in caches
        }


def _differ_only_in_progress(new: Status, old: Status) -> bool:
    """Whether only the progress changed in an open round, so that the write can wait.

    Between rounds it can't: the next round counts from `status.progress.step`.
    """
    return new.open_round is not None and new.model_copy(update={"progress": old.progress}) == old
