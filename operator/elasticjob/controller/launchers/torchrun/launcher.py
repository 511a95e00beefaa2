"""Follows the rounds of a Torchrun job, whose agents form them without the operator.

The operator records those rounds, infers why each one ended, and edits the shared state where stock
torchrun would hang or wait.
"""

import re

from elasticjob.api import command
from elasticjob.api.spec import Spec
from elasticjob.api.status import WorkerState
from elasticjob.api.terms import Reason, Verdict
from elasticjob.controller import lifecycle
from elasticjob.controller.etcd import upkeep
from elasticjob.controller.failures import causes, policy
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import roster, rounds
from elasticjob.controller.planning.decision import Edit
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.controller.planning.text import headline
from elasticjob.controller.planning.view import Member, MemberState, TorchrunView

_RESTART_TIMEOUT = 45  # an agent gives its workers a fixed 30 s to stop
_NEWCOMER_TIMEOUT = 15  # one round that includes a starting pod costs less than two
_CLOSE_TIMEOUT = 10
_MAX_LOGS = 64
_NGC_ENTRY_POINT = "/opt/nvidia/nvidia_entrypoint.sh"
_RENDEZVOUS_ERROR = re.compile(r"Rendezvous(Connection|Closed|State)Error|etcd\.Etcd\w*(Exception|Failed)")


class Torchrun:
    """The `Launcher` that runs stock torchrun."""

    takes_orders = outlives_etcd = False
    etcd_outage_seconds = 20  # a new etcd restarts its workers
    command_advice = (
        "The command must run torchrun, as in `torchrun train.py`. "
        "It must leave --nnodes, --standalone and --rdzv-* to the job."
    )

    def conflict(self, spec: Spec) -> str | None:
        return command.conflict(spec)

    def may_add_workers(self, plan: Plan) -> bool:
        """Whether etcd is up and no worker of an earlier run is still running.

        torchrun fails without etcd, and would start a new run while the last one still writes its checkpoint.
        """
        has_begun = plan.status.workers or (plan.status.rendezvous and plan.status.rendezvous.round is not None)
        return plan.view is not None and bool(has_begun or not roster.former_workers_still_run(plan))

    def etcd_address(self, plan: Plan) -> str | None:
        return plan.etcd_pod.address if plan.etcd_pod else None

    def is_etcds_fault(self, log: str) -> bool:
        return bool(_RENDEZVOUS_ERROR.search(headline(log)))


def warn_of_skipped_entry_point(plan: Plan) -> None:
    """Warns once if the command replaces an NGC image's entry point, which only the Managed agent would still run."""
    trainer, is_first_start = plan.spec.trainer, plan.snapshot.job.status.start_time is None
    words = trainer.get("command")
    if is_first_start and words and trainer.get("image", "").startswith("nvcr.io/") and _NGC_ENTRY_POINT not in words:
        plan.warn(
            Reason.ENTRY_POINT_SKIPPED,
            f"The command replaces {_NGC_ENTRY_POINT}, which sets up CUDA's forward compatibility. Give it as args.",
        )


@with_view
def follow_rounds(plan: Plan, view: TorchrunView) -> None:
    """Records each round that torchrun has formed, and infers the verdict on the one before."""
    record, status = plan.status.rendezvous, plan.status
    if record is None:
        return
    ranked = {worker.name for worker in status.ranked_workers}
    if any(member.pod not in ranked and member.state is not MemberState.SPARE for member in view.members):
        _end_for_newcomer(plan, view)
    pods = _pods_of_new_round(plan, view)
    if pods is None:
        if status.open_round and (view.round != record.round or _waiting(view)):
            plan.interruption = "torchrun is restarting the training processes."
        return

    if status.open_round and record.round is not None:
        if set(pods) != ranked:
            rounds.end(plan, Verdict.POD_LOST)
        else:
            # torchrun reports no cause. But no node joined or left, so a process must have failed.
            _charge_round(plan, times=view.round - record.round)
            if plan.finished or plan.view is None:
                return
    record.round = view.round
    rounds.begin(plan, pods)


def succeed_when_all_exit(plan: Plan) -> None:
    """Ends the job when every member's container has exited with 0."""
    for worker, pod in plan.workers_with_pods():
        # An exit that someone asked for is no success, whatever its code.
        if worker.is_member and pod.exit and pod.exit.code == 0 and not pod.disruption:
            worker.state = WorkerState.FINISHED
    if rounds.all_finished(plan):
        lifecycle.succeed(plan)


@with_view
def restart_when_stuck(plan: Plan, view: TorchrunView) -> None:
    """Starts again with new pods where stock torchrun would wait for ever."""
    ranked = {worker.name for worker in plan.status.ranked_workers}
    if view.closed_for is not None:
        if not rounds.is_whole(plan):
            upkeep.replace(plan, "the rendezvous was closed before every node had finished")
        elif view.closed_for >= _CLOSE_TIMEOUT and all(
            _heard_since_close(view, pod, _CLOSE_TIMEOUT / 2) for pod in ranked
        ):
            # An agent that closes it by finishing stops its heartbeat.
            upkeep.replace(plan, "the rendezvous was closed while every node was still running")
    elif stuck := [member for member in _waiting(view) if member.in_state_for >= _RESTART_TIMEOUT]:
        # Agents look for a new round neither while they set one up nor after their workers have finished.
        if plan.status.open_round and any(member.pod in ranked for member in stuck):
            _charge_round(plan)
        if plan.view and not plan.finished:
            upkeep.replace(plan, f"some nodes did not join the next round within {_RESTART_TIMEOUT} s")


@with_view
def edit_rendezvous(plan: Plan, view: TorchrunView) -> None:
    """Removes dropped workers from torchrun's state, and makes it form the next round without waiting."""
    record = plan.status.rendezvous
    if record is None or view.closed_for is not None:
        return
    dismiss = frozenset(member.id for member in _unwanted(plan, view))
    if dismiss and view.formed:
        rounds.end(plan, Verdict.POD_LOST)  # or the restart that this causes would count as a failure
    reopen = view.formed and view.round == record.round and not rounds.is_whole(plan)
    end_last_call = not view.formed and _all_have_joined(plan, view)
    if dismiss or reopen or end_last_call:
        plan.actions.append(Edit(view.round, plan.spec.min_nodes, dismiss, reopen, end_last_call))


def _end_for_newcomer(plan: Plan, view: TorchrunView) -> None:
    record = plan.status.rendezvous
    # A member of the recorded round that has no rank was removed and has rejoined. It is not a newcomer.
    if record and (view.round != record.round or _waiting(view)):
        rounds.end(plan, Verdict.NODE_JOINED)


def _pods_of_new_round(plan: Plan, view: TorchrunView) -> list[str] | None:
    """Returns the pods of a newly formed round, in rank order. Returns None if there is none, or it is about to end."""
    recorded = plan.status.rendezvous.round if plan.status.rendezvous else None
    if not view.ranks or (recorded is not None and view.round <= recorded):
        return None
    if view.closed_for is None and (_waiting(view) or _unwanted(plan, view)):
        return None
    members = {member.id: member for member in view.members}
    in_round = [members[id_] for id_ in view.ranks]
    if any(member.pod is None for member in in_round):
        return None  # its pod's address has not been reported yet
    roster = {worker.name for worker in plan.status.workers}
    return list(dict.fromkeys(member.pod for member in in_round if member.pod and member.pod in roster)) or None


def _charge_round(plan: Plan, times: int = 1) -> None:
    """Counts the failure that ended the round. Only the pods' logs say why, so the decision asks for them."""
    members = plan.status.ranked_workers
    if plan.snapshot.logs is None:
        plan.logs_wanted = tuple(worker.name for worker in members[:_MAX_LOGS])
    failure = causes.of_round(members, plan.snapshot.logs or {}, command.procs_per_node(plan.spec))
    policy.judge(plan, Cause(CauseKind.OWN, failure), times=times)
    if not plan.finished and plan.status.wait:
        upkeep.start_afresh(plan)  # torchrun can't be told to wait, only stopped


def _waiting(view: TorchrunView) -> list[Member]:
    return [member for member in view.members if member.state is MemberState.WAITING]


def _heard_since_close(view: TorchrunView, pod: str, seconds_after_close: float) -> bool:
    return view.silence(pod) <= (view.closed_for or 0) - seconds_after_close


def _unwanted(plan: Plan, view: TorchrunView) -> list[Member]:
    """Returns the members to remove from torchrun's state, because they are not the job's workers."""
    roster = {worker.name for worker in plan.status.workers}

    def is_unwanted(member: Member) -> bool:
        if member.pod in roster:
            return False
        if member.pod is None:
            return member.silent_for >= plan.spec.heartbeat_timeout_seconds
        if not member.returned:
            return True
        # It would only rejoin again, and each removal restarts the others. So it stays until it stops.
        pod = plan.snapshot.pods.get(member.pod)
        stopped = pod is not None and pod.phase is Phase.ENDED
        return stopped or member.silent_for >= plan.spec.heartbeat_timeout_seconds

    return [member for member in view.members if is_unwanted(member)]


def _all_have_joined(plan: Plan, view: TorchrunView) -> bool:
    """Whether every expected pod is in the forming round, which then need not wait for torchrun's last-call timeout."""
    gathered = {member.pod for member in view.members if member.state is MemberState.IN_ROUND}
    for worker in plan.status.workers:
        pod = plan.pod(worker)
        if worker.name in gathered:
            continue
        if worker.state is WorkerState.JOINED or (pod is None and plan.snapshot.refusal is None):
            return False
        if pod and pod.problem is None and pod.age < _NEWCOMER_TIMEOUT:
            return False
    return len(gathered) >= plan.spec.min_nodes
