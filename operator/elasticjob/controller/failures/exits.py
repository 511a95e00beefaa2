"""Drops workers that have exited, never joined or written unreadable records.

Each counts as a failure, unless a lost node explains it or the job can train without the pod.
"""

from elasticjob.api.status import Worker
from elasticjob.api.terms import Reason
from elasticjob.controller import lifecycle
from elasticjob.controller.failures import causes, policy, starts
from elasticjob.controller.failures.causes import Cause, CauseKind
from elasticjob.controller.membership import eviction
from elasticjob.controller.membership.roster import Why, retire
from elasticjob.controller.planning import waits
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.snapshot import Phase, Pod
from elasticjob.controller.planning.text import headline
from elasticjob.controller.planning.view import ManagedView, View

_FAILED_START_PAUSE = 10  # seconds before replacing a pod that exited because it could not use etcd
_VIEW_LAG = 2  # a quick script can exit before the operator has read that it joined


def drop_exited(plan: Plan) -> None:
    """Drops workers whose containers exited before finishing. That counts as a failure unless a loss explains it."""
    exited = [(w, pod, pod.exit) for w in eviction.unfinished(plan) if (pod := plan.pod(w)) and pod.exit]
    for worker, _, exit_ in exited:
        refusal = causes.refusal(exit_.message)
        if refusal and not starts.absorb(plan, [worker], causes.of_container(worker, exit_)):
            lifecycle.fail(plan, *refusal)
        if worker.is_member:
            plan.interruption = f"Pod {worker.name} exited with code {exit_.code}."
    if plan.view is None:
        return  # torchrun dies with its etcd, so blame nobody until etcd answers or is replaced
    remaining = {worker.name for worker in plan.status.workers}
    for worker, pod, exit_ in sorted((e for e in exited if e[0].name in remaining), key=lambda e: -e[1].phase_age):
        if plan.finished:
            return
        if worker.excused or (not worker.is_member and plan.is_closed and worker.joined):
            retire(plan, worker, Why.LOST)
        elif plan.launcher.is_etcds_fault(exit_.message):
            waits.back_off(plan, _FAILED_START_PAUSE, f"pod {pod.name} could not use the rendezvous")
            eviction.lose(plan, worker, f"it could not use the rendezvous: {headline(exit_.message)}")
        elif exit_.code == 0 and not worker.is_member:
            if plan.elapsed(min(pod.phase_age, plan.view.healthy_for), _VIEW_LAG):
                _never_joined(plan, worker, "exited with code 0 without joining the rendezvous")
        elif _peers_have_reported(plan, pod):
            _blame(plan, worker, causes.of_container(worker, exit_))


@with_view
def drop_unreadable(plan: Plan, view: ManagedView) -> None:
    """Drops workers with unreadable etcd records, as a failure. Their agents would write the same to a new etcd."""
    for worker in eviction.unfinished(plan):
        if plan.finished or worker.name not in view.bad_records:
            continue
        why = f"The record that its agent wrote to etcd {view.bad_records[worker.name]}. See the pod's log."
        if worker.excused:
            eviction.lose(plan, worker, why)
        else:
            _blame(plan, worker, causes.of_worker(worker, CauseKind.OWN, why))


@with_view
def drop_never_joined(plan: Plan, view: View) -> None:
    """Drops workers whose containers have run for joinTimeoutSeconds without joining."""
    limit = plan.spec.failure_policy.join_timeout_seconds
    for worker, pod in plan.workers_with_pods():
        started = not plan.finished and not worker.joined and pod.phase is Phase.RUNNING
        if started and plan.elapsed(min(pod.phase_age, view.healthy_for), limit):
            _never_joined(plan, worker, f"did not join the rendezvous within joinTimeoutSeconds ({limit})")


def _peers_have_reported(plan: Plan, crashed: Pod) -> bool:
    """Whether all peers have sent a heartbeat since the crash. If a silent peer caused it, it must not count."""
    return plan.elapsed(crashed.phase_age, max(eviction.silences(plan).values(), default=0))


def _blame(plan: Plan, worker: Worker, cause: Cause) -> None:
    if not starts.absorb(plan, [worker], cause):
        retire(plan, worker, Why.FAILED)
        policy.judge(plan, cause, ends_round=worker.is_member)


def _never_joined(plan: Plan, worker: Worker, what: str) -> None:
    if plan.status.round or any(other.joined for other in plan.status.workers):
        # The command works elsewhere, so another pod may do better.
        if worker.excused:
            retire(plan, worker, Why.FAILED)
        else:
            _blame(plan, worker, causes.of_worker(worker, CauseKind.NEVER_JOINED, f"It {what}."))
    else:
        lifecycle.fail(plan, Reason.NEVER_JOINED, f"Pod {worker.name} {what}. {plan.launcher.command_advice}")
