"""Keeps workers off each faulty machine, by placing a marker pod there that they have an anti-affinity to.

A node affinity could name the machine itself. But Karpenter provisions nothing for a pod that has one.
"""

import hashlib

from elasticjob.api.job import MARKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.objects import common
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.settings import AgentSettings

_RESOURCES = {"cpu": "10m", "memory": "16Mi"}


def wanted(plan: Plan) -> dict[str, str]:
    """Returns the marker pods that the job should have, as a map from pod name to machine."""
    nodes = [] if plan.finished or plan.is_suspended else plan.status.faulty_nodes
    child_name = plan.snapshot.job.child_name
    return {child_name(f"avoid-{hashlib.sha256(node.encode()).hexdigest()[:8]}"): node for node in nodes}


def forget_lost(plan: Plan) -> None:
    """Moves a machine from the faulty list to the avoided list if its marker pod was evicted or rejected.

    Recreating the marker would hold up the machine's removal.
    """
    for name, node in wanted(plan).items():
        if (pod := plan.snapshot.pods.get(name)) and (pod.disruption or not pod.active):
            plan.status.faulty_nodes.remove(node)
            plan.avoid(node)


def pod(job: ElasticJob, name: str, node: str, agent: AgentSettings) -> Json:
    """Returns a marker's pod, which only sleeps. It runs the agent's image, which that machine has already."""
    template, metadata = job.spec.template["spec"], common.metadata(job, name, MARKER)
    common.keep_out_of_meshes(metadata)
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
