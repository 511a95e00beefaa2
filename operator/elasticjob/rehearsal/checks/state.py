"""Checks whether each round resumed from the state that an earlier step had left."""

from collections.abc import Iterator, Sequence

from elasticjob.rehearsal.checks import advice
from elasticjob.rehearsal.checks.history import History, RoundStart
from elasticjob.rehearsal.result import Change, Check, Finding, Verdict
from elasticjob.rehearsal.run import LOSS_OF_ALL, Disturbance, RecordedRun


def changes(run: RecordedRun, history: History) -> list[Change]:
    def change(resumption: RoundStart) -> Change:
        last, first, cause = resumption.last.first, resumption.first.first, cause_of(run, resumption)
        return Change(
            cause=cause.name,
            nodes_before=last.ranks,
            nodes=first.ranks,
            step=resumption.reached,
            resumed_from=resumption.resumed_from,
            repeated_steps=max(0, resumption.reached - (resumption.resumed_from or 0)),
            stall_seconds=round(first.time - max(last.time, cause.time), 3),
        )

    return list(map(change, history.resumptions))


def cause_of(run: RecordedRun, resumption: RoundStart) -> Disturbance:
    """Returns the latest disturbance before the round's first step."""
    earlier = [each for each in run.disturbances if each.time < resumption.first.first.time]
    return earlier[-1] if earlier else Disturbance("change", 0)


def findings(undisturbed: RecordedRun, run: RecordedRun, histories: Sequence[History]) -> Iterator[Finding]:
    """Yields the findings on restored weights, restored optimizer state and repeated steps.

    `histories` has one entry for each of the script's optimizers.
    """
    resumptions = [resumption for history in histories for resumption in history.resumptions]
    if not resumptions:
        return
    anew = [resumption for resumption in resumptions if not resumption.resumed_from]
    if lost := next((resumption for resumption in anew if not _may_start_over(undisturbed, run, resumption)), None):
        yield _not_resumed(undisturbed, run, lost)
        return
    if anew:
        message = f"After the {cause_of(run, anew[-1]).name}, it had no later checkpoint and went back to step 0."
        yield Finding(check=Check.WEIGHTS_RESTORED, verdict=None, message=message)
    else:
        message = "Each round went on from an earlier step."
        yield Finding(check=Check.WEIGHTS_RESTORED, verdict=Verdict.SAFE, message=message)
    if lost := next((resumption for resumption in resumptions if resumption.lost_state), None):
        message = (
            f"After the {cause_of(run, lost).name}, it had the weights of step {lost.resumed_from}, "
            f"but not every rank had the optimizer's {', '.join(lost.lost_state)} of that step."
        )
        hint = advice.for_run(run, advice.OPTIMIZER)
        yield Finding(check=Check.OPTIMIZER_RESTORED, verdict=Verdict.UNSAFE, message=message, advice=hint)
    else:
        message = "It had the state of the same step."
        yield Finding(check=Check.OPTIMIZER_RESTORED, verdict=Verdict.SAFE, message=message)
    if repeated := sum(change.repeated_steps for change in changes(run, histories[0])):
        saving = None if run.resizes_in_place else advice.SAVE_OFTEN if run.framework else advice.REPEATED_STEPS
        message = f"{repeated} in all. That costs time, and does not change the training."
        yield Finding(check=Check.REPEATED_STEPS, verdict=None, message=message, advice=saving)
    else:
        yield Finding(check=Check.REPEATED_STEPS, verdict=Verdict.SAFE, message="None.")


def _may_start_over(undisturbed: RecordedRun, run: RecordedRun, resumption: RoundStart) -> bool:
    """Whether restarting from step 0 is acceptable here.

    The library and the adapters resume by themselves, so they start over only while nothing has been saved.
    """
    is_seeded = undisturbed.recording.steps[0].weights_before == run.recording.steps[0].weights_before
    if resumption.resumed_from is None and is_seeded:
        return False
    return run.is_adapted or (run.resizes_in_place and cause_of(run, resumption).name == LOSS_OF_ALL)


def _not_resumed(undisturbed: RecordedRun, run: RecordedRun, lost: RoundStart) -> Finding:
    how = "from its first weights" if lost.resumed_from == 0 else "with weights that no step had left"
    message = f"After the {cause_of(run, lost).name} at step {lost.reached}, it started again {how}."
    steps = undisturbed.recording.steps
    has_saved = any(record.has_saved for step in steps for record in step.records)
    if not has_saved:
        message += f" It saved no checkpoint in {len(steps)} undisturbed steps."
    hint = advice.for_run(run, advice.RESUME if has_saved else advice.SAVE)
    return Finding(check=Check.WEIGHTS_RESTORED, verdict=Verdict.UNSAFE, message=message, advice=hint)
