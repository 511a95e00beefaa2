"""Notices that a Managed job has stopped stepping, and names the rank that holds it up."""

from elasticjob.api.status import Round
from elasticjob.api.terms import ConditionType, Reason
from elasticjob.controller.planning.plan import Plan, with_view
from elasticjob.controller.planning.text import headline
from elasticjob.controller.planning.view import ManagedView
from elasticjob.controller.progress import steps, suspects, timeline
from elasticjob.controller.progress.suspects import Diagnosis
from elasticjob.protocol.records import Place
from elasticjob.protocol.stacks import odd_ones

# A job is hung after the longer of: these seconds, and this many times its usual step time or longest start-up.
_LEAST_SECONDS, _STEPS = 30, 10
_LEAST_START_SECONDS, _STARTS = 120, 5


@with_view
def report(plan: Plan, view: ManagedView) -> None:
    """Sets Progressing, and the suspects of a hang. It only reports: progressTimeoutSeconds decides when to act."""
    status, current = plan.status, plan.status.open_round
    if not (current and status.progress) or plan.interruption or plan.stop:
        return
    was_hung = current.is_hung
    if not was_hung and not plan.elapsed(view.still_for, _limit(plan, current)):
        suspects.replace(plan, Reason.HUNG, [])
        plan.set_condition(ConditionType.PROGRESSING, True, Reason.STEPPING, "The job is taking steps.")
        return
    status.progress.steps_per_second = 0
    places = places_of(plan, view)
    silent = f"No step since step {status.progress.step}, at {status.progress.time:%H:%M:%S} UTC"
    working = next((place for _, place in places if place.doing == "working"), None)
    if working and not was_hung and all(place.doing != "frozen" for _, place in places):
        message = f"{silent}, but rank {working.rank} is {headline(working.where)}."
        plan.set_condition(ConditionType.PROGRESSING, True, Reason.BETWEEN_STEPS, message)
        return
    if not was_hung and plan.is_ending and all(place.doing != "waiting" for _, place in places):
        plan.set_condition(
            ConditionType.PROGRESSING, True, Reason.BETWEEN_STEPS, f"{silent}, and the script is ending."
        )
        return
    findings, summary = explain(places)
    suspects.replace(plan, Reason.HUNG, findings)
    plan.set_condition(ConditionType.PROGRESSING, False, Reason.HUNG, f"{silent}. {summary}")
    if not was_hung:
        plan.warn(Reason.HUNG, f"{silent}. {summary}")
        timeline.begin_hang(plan, summary)


def _limit(plan: Plan, current: Round) -> float:
    """Returns how many seconds without a step count as a hang, based on the job's own step and start-up times."""
    status, recorded = plan.status, plan.status.progress
    assert recorded
    if status.round_has_stepped:
        recent = 1 / recorded.steps_per_second if recorded.steps_per_second else None
        if (usual := current.seconds_per_step(recorded.step, recorded.time) or recent) is not None:
            return max(_LEAST_SECONDS, _STEPS * usual)
    waits = [(e.first_step_time - e.start_time).total_seconds() for e in status.history if e.first_step_time]
    return max(_LEAST_START_SECONDS, _STARTS * max(waits)) if waits else float("inf")


def places_of(plan: Plan, view: ManagedView) -> list[tuple[str, Place]]:
    """Returns where in the code each rank has reported to be, with its pod's name."""
    return [(pod, place) for pod, activity in steps.activities(plan, view).items() for place in activity.places]


def explain(places: list[tuple[str, Place]]) -> tuple[list[Diagnosis], str]:
    """Returns the suspects, and a sentence about the first of them or about why there is none."""
    if not places:
        return [], "No rank has reported its stack."
    pods, rows = {place.rank: pod for pod, place in places}, [place for _, place in places]
    findings = [
        Diagnosis(pods[place.rank], place.rank, _describe(place, rows))
        for place in odd_ones(rows)[: suspects.MOST_OF_A_REASON]
    ]
    if findings:
        return findings, findings[0].message
    where = headline(rows[0].where)
    if len(rows) == 1:
        return [], f"Rank {rows[0].rank} is at {where}."
    if all(place.where == rows[0].where for place in rows):
        return [], f"All ranks are at {where}, so none is a suspect."
    return [], f"No rank stands out. Rank {rows[0].rank} is at {where}."


def _describe(place: Place, everyone: list[Place]) -> str:
    if place.doing == "frozen":
        return f"Rank {place.rank} is frozen: its process is stopped, or does not run."
    message = f"Rank {place.rank} is at {headline(place.where)}"
    if place.doing != "waiting" and any(other.doing == "waiting" for other in everyone):
        return f"{message}, while others wait in a collective."
    if behind := max(other.collectives for other in everyone) - place.collectives:
        return f"{message}, and is {behind} behind in its count of collectives."
    return f"{message}, unlike the others."
