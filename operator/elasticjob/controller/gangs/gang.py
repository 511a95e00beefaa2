"""Keeps the PodGroup by which a gang scheduler places the job's minimum all together."""

from collections.abc import Mapping

from elasticjob.api import validation
from elasticjob.api.spec import GangScheduler, Spec
from elasticjob.api.status import Worker
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.plan import Plan
from elasticjob.controller.planning.snapshot import PodGroup, Problem

NAME = "gang"  # the end of the PodGroup's


def want_pod_group(plan: Plan) -> None:
    """Asks for the PodGroup, at its present size. It is deleted only after its pods, and a suspended job has none."""
    status, groups, name = plan.status, plan.snapshot.pod_groups, plan.snapshot.job.child_name(NAME)
    wanted = None if plan.finished or plan.is_suspended else plan.spec.scheduling.pod_group
    if status.pod_group is None or isinstance(groups, Problem) or (groups == {} and status.pod_group != wanted):
        status.pod_group = wanted and wanted.value
        plan.keep(Kind.POD_GROUP, [name])
    elif (group := _group(plan)) and not (wanted and _suits_the_spec(plan, group)):
        plan.keep(Kind.POD_GROUP, [name] if plan.running_workers() else [])
    else:
        plan.want(Child(Kind.POD_GROUP, name, _size(plan)))


def lets_pods_in(plan: Plan) -> bool:
    """Whether workers can be created. Without their PodGroup they would stay pending silently, or be placed singly."""
    if plan.spec.scheduling.pod_group is None:
        return plan.status.pod_group is None
    group = _group(plan)
    return group is not None and _suits_the_spec(plan, group)


def is_member(spec: Spec, worker: Worker) -> bool:
    """Whether the worker belongs in the PodGroup.

    The scheduler plugins need one priority in a group, so with them the pods of the surplus priority class stay
    outside.
    """
    has_other_priority = worker.surplus and spec.scheduling.surplus_priority_class_name
    return spec.scheduling.pod_group is GangScheduler.VOLCANO or not has_other_priority


def _group(plan: Plan) -> PodGroup | None:
    groups = plan.snapshot.pod_groups
    return next(iter(groups.values()), None) if isinstance(groups, Mapping) else None


def _suits_the_spec(plan: Plan, group: PodGroup) -> bool:
    return group.revision == validation.revision(plan.spec)


def _size(plan: Plan) -> int:
    """Returns the PodGroup's minMember, which is normally the job's minimum.

    It is lower while surplus pods outside the group make up part of the minimum, so that the rest don't wait for more.
    """
    workers = plan.status.staying_workers
    members = sum(is_member(plan.spec, worker) for worker in workers)
    return plan.spec.fewest_nodes if members == len(workers) else max(1, min(plan.spec.fewest_nodes, members))
