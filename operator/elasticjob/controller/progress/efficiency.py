"""Records a job's efficiency, whenever its progress is written."""

from elasticjob.api import efficiency
from elasticjob.api.status import Efficiency, ResizeMode
from elasticjob.controller.planning.plan import Plan


def record(plan: Plan, is_first: bool) -> None:
    """Times a step at the largest size so far, and works out the shares. `is_first` is for the job's first progress."""
    status, latest = plan.status, plan.status.history[-1]
    progress = status.progress
    assert progress
    # A total comes from a framework or from the library's Sampler, whose global batch is fixed.
    is_same_work = progress.total is not None or status.resize_mode in (ResizeMode.SAME_RUN, ResizeMode.HELD)
    if is_first and is_same_work and status.full_nodes:
        status.efficiency = Efficiency(first_step=latest.first_step or 0)
    if not (found := status.efficiency):
        return
    steps, seconds = progress.step - (latest.first_step or 0), latest.seconds_per_step(progress.step, progress.time)
    if seconds and (latest.nodes, steps) >= (found.nodes or 0, found.steps or 0):
        found.nodes, found.steps, found.seconds_per_step = latest.nodes, steps, float(f"{seconds:.4g}")
    if shares := efficiency.shares(plan.snapshot.job.model_copy(update={"status": status}), progress.time):
        found.share_of_node_time, found.share_of_full_pace = (round(share, 3) for share in shares)
