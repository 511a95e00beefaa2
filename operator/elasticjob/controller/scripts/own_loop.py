"""Records what a script that is restarted in each round has saved, and the global batch of each of its rounds."""

from elasticjob.api.status import ResizeMode, Saved
from elasticjob.api.terms import Reason
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.text import count
from elasticjob.controller.planning.view import ManagedView
from elasticjob.controller.progress import steps


@with_view
def record_saves(plan: Plan, view: ManagedView) -> None:
    """Copies the report of a save to the status, where it outlasts the nodes and etcd. Later orders pass it on."""
    reported, recorded = view.saved, plan.status.saved
    if not reported or (recorded and reported.round < recorded.round):  # a stale report, as from an evicted node
        return
    plan.status.saved = Saved(
        round=reported.round, paths=list(reported.paths) or None, first_weights=list(reported.first_weights) or None
    )


@with_view
def record_global_batch(plan: Plan, view: ManagedView) -> None:
    """Adds up the members' batches once all have reported, and warns if the sum differs from the last one known."""
    status = plan.status
    if not status.history or status.history[-1].global_batch:
        return
    if status.resize_mode == ResizeMode.SAME_RUN:  # its batch can't change, and its loaders also yield padding
        return
    *earlier, latest = status.history
    batches = [found.batch for found in steps.activities(plan, view).values() if found.batch is not None]
    if len(batches) < latest.nodes or not sum(batches):
        return
    latest.global_batch = sum(batches)
    before = next((entry for entry in reversed(earlier) if entry.global_batch), None)
    if before and before.global_batch != latest.global_batch:
        plan.warn(
            Reason.GLOBAL_BATCH_CHANGED,
            f"The global batch is {latest.global_batch} on {count(latest.nodes, 'node')} in round {latest.round}, "
            f"after {before.global_batch} on {before.nodes} in round {before.round}. To keep it, divide a fixed global "
            "batch by the world size in the script, or set minNodes to maxNodes.",
        )
