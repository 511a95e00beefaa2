"""Builds a job's PodGroup, for Volcano or for the scheduler plugins, and adds pods to it."""

from elasticjob.api import validation
from elasticjob.api.job import GROUP, SCHEDULING, ElasticJob
from elasticjob.api.model import Json
from elasticjob.api.spec import GangScheduler
from elasticjob.controller.gangs import gang
from elasticjob.controller.objects import common, quantities

API_VERSIONS = {
    GangScheduler.VOLCANO: "scheduling.volcano.sh/v1beta1",
    GangScheduler.SCHEDULER_PLUGINS: "scheduling.x-k8s.io/v1alpha1",
}
REVISION = f"{GROUP}/revision"

# The names under which their own Helm charts install them.
_SCHEDULERS = {GangScheduler.VOLCANO: "volcano", GangScheduler.SCHEDULER_PLUGINS: "scheduler-plugins-scheduler"}
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def name(job: ElasticJob) -> str:
    return job.child_name(gang.NAME)


def group(job: ElasticJob, size: int) -> Json:
    """Builds the PodGroup for the scheduler that the status names."""
    pod_spec, scheduler = job.spec.template["spec"], GangScheduler(job.status.pod_group or "")
    spec = {"minMember": size, "minResources": quantities.requests_of(pod_spec, size)}
    if scheduler is GangScheduler.VOLCANO:
        spec["queue"] = job.spec.template_metadata("annotations").get(_VOLCANO_QUEUE)
        spec["priorityClassName"] = pod_spec.get("priorityClassName")
    annotations = {"annotations": {REVISION: validation.revision(job.spec)}}
    return {
        "apiVersion": API_VERSIONS[scheduler],
        "kind": "PodGroup",
        "metadata": common.metadata(job, name(job), SCHEDULING) | annotations,
        "spec": {field: value for field, value in spec.items() if value},
    }


def join(job: ElasticJob, scheduler: GangScheduler, pod: Json, is_member: bool) -> None:
    """Sets the pod's schedulerName, unless the template has one, and puts the pod in the group if it is a member."""
    pod["spec"].setdefault("schedulerName", _SCHEDULERS[scheduler])
    if scheduler is GangScheduler.VOLCANO:
        pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = name(job)
    elif is_member:
        pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = name(job)
