"""Keeps a marker pod on each faulty machine, which the job's workers have an anti-affinity to.

A node affinity could name the machine itself. But Karpenter provisions nothing for a pod that has one.
"""

import hashlib

from elasticjob.controller.rules.job.plan import Plan


def wanted(plan: Plan) -> dict[str, str]:
    """The machines, by their markers' names."""
    nodes = [] if plan.finished or plan.is_suspended else plan.status.faulty_nodes
    child_name = plan.snapshot.job.child_name
    return {child_name(f"avoid-{hashlib.sha256(node.encode()).hexdigest()[:8]}"): node for node in nodes}


def forget_lost(plan: Plan) -> None:
    """Only avoids a machine whose marker was evicted or refused. Putting it back would hold up that one's removal."""
    for name, node in wanted(plan).items():
        if (pod := plan.snapshot.pods.get(name)) and (pod.disruption or not pod.active):
            plan.status.faulty_nodes.remove(node)
            plan.avoid(node)
