"""The pod that marks a machine as faulty for one job. It only sleeps."""

from elasticjob.api.job import MARKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.resources import common
from elasticjob.controller.settings import Agent

_RESOURCES = {"cpu": "10m", "memory": "16Mi"}


def pod(job: ElasticJob, name: str, node: str, agent: Agent) -> Json:
    """It runs the agent's image, which that machine has already."""
    template, metadata = job.spec.template["spec"], common.metadata(job, name, MARKER)
    metadata["labels"][common.ISTIO_INJECTION] = "false"
    container = {
        "name": MARKER,
        "image": job.status.agent_image,
        "imagePullPolicy": agent.image_pull_policy,
        "command": ["sleep", "infinity"],
        "resources": {"requests": _RESOURCES, "limits": _RESOURCES},
        "securityContext": common.RESTRICTED_CONTAINER,
    }
    spec = {
        "nodeName": node,
        "tolerations": template.get("tolerations") or [],
        "imagePullSecrets": [*(template.get("imagePullSecrets") or []), *agent.image_pull_secrets],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"annotations": common.SAFE_TO_EVICT},
        "spec": spec,
    }
