"""Makes the API requests that a job in a Kueue queue needs."""

from datetime import UTC, datetime

from elasticjob.api.job import ROLE_LABEL, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.kube import client
from elasticjob.controller.kube.cache import Cache
from elasticjob.controller.kube.client import ApiError, Kube, RefusedError
from elasticjob.controller.planning.snapshot import WorkloadReport
from elasticjob.controller.queueing.kueue import status, workload
from elasticjob.controller.settings import Settings

_PRIORITY_CLASSES = "scheduling.k8s.io"


async def new_workload(api: Kube, job: ElasticJob, name: str, settings: Settings) -> Json:
    """Builds the Workload with that name, after looking up the job's priority."""
    priority, priority_class = await _priority(api, job)
    if job.status.queue and name == job.status.queue.workload:
        return workload.minimum(job, settings, priority, priority_class)
    return workload.surplus(job, settings, name, priority)


async def update(api: Kube, job: ElasticJob, workloads: Cache, name: str, report: WorkloadReport) -> None:
    """Patches a Workload's status, unless it has changed since the decision.

    That change triggers another pass anyway.
    """
    body = workloads.named(name)
    if body is None or (report.release and not status.read(body).evicted_at):
        return
    where = client.path("workloads", job.metadata.namespace, name, workload.API_VERSION)
    patch = status.patch(body, report, job.status.state, datetime.now(UTC))
    try:
        workloads.put(await api.send("PATCH", f"{where}/status", patch))
    except ApiError as error:
        if error.status not in (404, 409):
            raise RefusedError.or_transient(error) from error


async def placed(api: Kube, job: ElasticJob, workloads: Cache, pods: list[Json]) -> list[Json]:
    """Returns the pods with the placement that Kueue assigned.

    It omits those whose Workload has just lost its quota.
    """
    assert job.status.queue
    names = {worker.name: worker.workload for worker in job.status.workers}
    flavors: dict[str, Json] = {}
    result = []
    for pod in pods:
        body = workloads.named(names.get(pod["metadata"]["name"]) or job.status.queue.workload)
        if body and (assigned := workload.assignment(body, pod["metadata"]["labels"][ROLE_LABEL])):
            own = sorted(set(assigned.get("flavors", {}).values()))
            for name in own:
                flavors[name] = flavors.get(name) or await _get(api, workload.API_VERSION, "resourceflavors", name)
            workload.place(pod, body, assigned, (flavors[name].get("spec", {}) for name in own))
            result.append(pod)
    return result


async def _priority(api: Kube, job: ElasticJob) -> tuple[int, Json | None]:
    """Returns the job's priority and a reference to its priority class, found as Kueue finds them for a Job."""
    if name := job.metadata.labels.get(workload.PRIORITY_LABEL):
        group, found = workload.GROUP, await _get(api, workload.API_VERSION, "workloadpriorityclasses", name)
        return found["value"], {"group": group, "kind": "WorkloadPriorityClass", "name": name}
    group, name = _PRIORITY_CLASSES, job.spec.template["spec"].get("priorityClassName")
    found = await _get(api, f"{group}/v1", "priorityclasses", name or "")
    for chosen in [found] if name else (item for item in found["items"] if item.get("globalDefault")):
        return chosen["value"], {"group": group, "kind": "PriorityClass", "name": chosen["metadata"]["name"]}
    return 0, None


async def _get(api: Kube, api_version: str, plural: str, name: str) -> Json:
    try:
        return await api.send("GET", client.path(plural, None, name, api_version))
    except ApiError as error:
        raise RefusedError.or_transient(error) from error
