"""Combines the checks. A script is safe only if it trains after every change, and reaches the same weights."""

import math
from collections.abc import Iterator

from elasticjob.api.status import ResizeMode
from elasticjob.api.terms import Reason
from elasticjob.rehearsal.checks import advice, distances, history, state, training
from elasticjob.rehearsal.checks.history import History
from elasticjob.rehearsal.checks.rounding import Tolerance
from elasticjob.rehearsal.checks.samples import Pairs
from elasticjob.rehearsal.recording import Step
from elasticjob.rehearsal.result import Check, Finding, Result, Verdict
from elasticjob.rehearsal.run import LOSS_OF_ALL, Ending, RecordedRun

_FEWEST_STEPS = 8
_SAME_ON_ALL_RANKS = 1e-6
_BY_WEIGHT = (Verdict.SAFE, None, Verdict.UNKNOWN, Verdict.UNSAFE)
_INPUTS = (Check.BATCH, Check.RATE, Check.SAMPLES)
_OUTPUTS = (Check.WEIGHTS, Check.CHECKPOINTS)
_NO_CHECKPOINT_DIR = "Give State a checkpoint_dir"  # in the library's StateLost

# The reasons with which the operator fails a job for a fault in its script.
_REFUSALS: dict[str, tuple[Check, str]] = {
    Reason.DID_NOT_RESUME: (Check.WEIGHTS_RESTORED, advice.RESUME),
    Reason.NO_PROCESS_GROUP: (Check.RANKS, advice.NOT_DISTRIBUTED),
    Reason.STATE_DIFFERS: (Check.RANKS, advice.RANKS_DRIFT),
    Reason.UNSUPPORTED_SCRIPT: (Check.RESIZABLE, advice.AUTO),
}


def obstacles(run: RecordedRun) -> list[Finding]:
    """Returns the findings about an undisturbed run that make a second run pointless."""
    steps = run.recording.steps
    if run.reason in _REFUSALS:
        return [_refusal(run)]
    if run.ending is Ending.FAILED:
        return [_about_the_run(Verdict.UNKNOWN, f"It failed undisturbed.\n{run.problem}", advice.CRASH)]
    if run.ending is Ending.STUCK:
        return [_about_the_run(Verdict.UNKNOWN, run.problem, advice.SLOW)]
    if len(steps) < _FEWEST_STEPS:
        hint = advice.TOO_SHORT if steps else f"{advice.SLOW} If it found a finished checkpoint: {advice.LEFT_OVER}"
        return [_about_the_run(Verdict.UNKNOWN, f"It took {len(steps)} optimizer steps, which are too few.", hint)]
    if any(run.recording.rounds(name)[0][0].first.time > steps[-1].first.time for name in run.recording.optimizers):
        message = f"It goes on with another optimizer after {len(steps)} steps, which a rehearsal can't follow."
        return [_about_the_run(Verdict.UNKNOWN, message, advice.PHASES)]
    last = next((step for step in reversed(steps) if step.is_whole), steps[-1])
    if not all(math.isfinite(value or 0) for value in last.weights):
        return [_about_the_run(Verdict.UNKNOWN, "Its weights became NaN or infinite undisturbed.", advice.DIVERGED)]
    if last.weights == steps[0].weights_before:
        return [_about_the_run(Verdict.UNKNOWN, "Its weights did not change.", advice.FROZEN)]
    if last.first.ranks > 1 and not last.first.is_distributed:
        message = "The script forms no process group, so each node trains a model of its own."
        return [Finding(check=Check.RANKS, verdict=Verdict.UNSAFE, message=message, advice=advice.NOT_DISTRIBUTED)]
    if not (_ranks_agree(last) and last.is_whole):
        message = "The ranks hold different weights, undisturbed."
        return [Finding(check=Check.RANKS, verdict=Verdict.UNKNOWN, message=message, advice=advice.RANKS_DIFFER)]
    return []


def compare(undisturbed: RecordedRun, disturbed: RecordedRun, control: RecordedRun | None = None) -> Result:
    """Compares the disturbed run with the undisturbed one, which must have no `obstacles`.

    If `needs_control` is true of the result, call this again with a control run.
    """
    names = [name for name in undisturbed.recording.optimizers if disturbed.recording.rounds(name)]
    if not names and (disturbed.ending is not Ending.FINISHED or disturbed.recording.steps):
        return Result.of([_nothing_to_compare(disturbed), *_resizing(disturbed)])
    wanted, found = ([history.of(run.recording.rounds(n)) for n in names] for run in (undisturbed, disturbed))
    if not names or history.source_of(disturbed.recording.rounds(names[0])[0][0], [wanted[0].steps]):
        message = "The second run went on from the first one's checkpoint."
        return Result.of([_about_the_run(Verdict.UNKNOWN, message, advice.LEFT_OVER)])
    if control and (problem := _problem_of_control(control, wanted[0])):
        return Result.of([problem])

    findings = list(state.findings(undisturbed, disturbed, found))
    if not all(_ranks_agree(step) for other in found for step in other.steps):
        message, hint = (
            "After a change, the ranks hold different weights.",
            advice.for_run(disturbed, advice.RANKS_DRIFT),
        )
        findings.append(Finding(check=Check.RANKS, verdict=Verdict.UNSAFE, message=message, advice=hint))
    if found[0].resumptions:
        faults = {finding.check for finding in findings if finding.verdict is Verdict.UNSAFE}
        findings += [] if faults else _idle_optimizers(undisturbed, disturbed, len(found[0].steps))
        each = zip(names, wanted, found, strict=True)
        findings += _causes([f for one in each for f in _training(disturbed, control, *one, faults)], faults)
    if undisturbed.recording.steps[-1].first.has_dropout:
        message = "It was turned off in all runs, so that their weights can be compared."
        findings.append(Finding(check=Check.DROPOUT, verdict=None, message=message))
    findings = [*_ending(undisturbed, disturbed, wanted[0], found[0]), *_resizing(disturbed), *findings]
    return Result.of(findings, state.changes(disturbed, found[0]))


def needs_control(disturbed: RecordedRun, result: Result) -> bool:
    """Whether the runs differ in a way that rounding or chance might explain."""
    doubtful = (*_INPUTS, *_OUTPUTS) if disturbed.is_adapted else _OUTPUTS
    return any(f.check in doubtful and f.verdict in (Verdict.UNSAFE, Verdict.UNKNOWN) for f in result.findings)


def _training(
    run: RecordedRun, control: RecordedRun | None, name: str, wanted: History, found: History, faults: set[Check]
) -> Iterator[Finding]:
    """Compares each round of one optimizer with the undisturbed run, even a round whose steps were later lost."""
    rounds = run.recording.rounds(name)
    again: Pairs = (
        list(zip(wanted.steps, next(iter(control.recording.rounds(name)), ()), strict=False)) if control else []
    )
    tolerance = Tolerance(again)
    if not control and not run.is_adapted:  # then its first round is a second undisturbed run
        again = list(zip(wanted.steps, rounds[0], strict=False))
    for steps, line in zip(rounds, found.lines, strict=True):
        if run.hold and steps[-1].first.time < run.hold.time:
            continue  # the hold discarded its steps, except those that a later round continues from
        if Check.WEIGHTS_RESTORED in faults:  # only the batch size can then be compared, with that of any step
            line = steps
        pairs = list(zip(wanted.steps, line, strict=False))
        yield from training.RunComparison(run, pairs, len(line) - len(steps), again, tolerance).findings()


def _idle_optimizers(undisturbed: RecordedRun, run: RecordedRun, steps: int) -> Iterator[Finding]:
    """Finds a further optimizer that has taken fewer steps than it does undisturbed, in that many of the first's."""
    until = undisturbed.recording.steps[:steps][-1].first.time
    for name in undisturbed.recording.optimizers[1:]:
        takes = sum(step.first.time < until for step in undisturbed.recording.rounds(name)[0])
        took = len(history.of(rounds).steps) if (rounds := run.recording.rounds(name)) else 0
        if took < takes - 1:  # the last may have been broken off
            message = f"Its {name.partition('-')[0]} took {took} steps. Undisturbed, it takes {takes} by then."
            yield _about_the_run(Verdict.UNSAFE, message, advice.for_run(run, advice.OTHER_LENGTH))


def _causes(findings: list[Finding], faults: set[Check]) -> list[Finding]:
    """Returns one finding for each check: the first of its most serious ones, or its last if all are safe.

    Findings that only follow from another fault are left out.
    """
    worst: dict[Check, Finding] = {}
    for finding in findings:
        before = _BY_WEIGHT.index(worst[finding.check].verdict) if finding.check in worst else 0
        if not before or _BY_WEIGHT.index(finding.verdict) > before:
            worst[finding.check] = finding
    faults = faults | {check for check in _INPUTS if check in worst and worst[check].verdict is Verdict.UNSAFE}
    left_out = {*(_OUTPUTS if faults else ()), *([Check.SAMPLES] if Check.BATCH in faults else ())}
    if Check.WEIGHTS_RESTORED in faults:
        left_out = set(Check) - {Check.BATCH}
    elif Check.WEIGHTS in worst and worst[Check.WEIGHTS].verdict is Verdict.SAFE:
        message = "None was compared, because the runs saved no tensors at the same step."
        worst.setdefault(Check.CHECKPOINTS, Finding(check=Check.CHECKPOINTS, verdict=None, message=message))
    else:
        left_out.add(Check.CHECKPOINTS)
    return [finding for check, finding in worst.items() if check not in left_out]


def _resizing(run: RecordedRun) -> Iterator[Finding]:
    if run.hold:
        yield Finding(check=Check.RESIZABLE, verdict=None, message=f"It would be held. {run.hold.message}")
    elif run.resize_mode == ResizeMode.SAME_RUN and run.is_complete and not run.has_one_size:
        yield Finding(check=Check.RESIZABLE, verdict=Verdict.SAFE, message="It was resized, and not held.")


def _nothing_to_compare(run: RecordedRun) -> Finding:
    if run.reason in _REFUSALS:
        return _refusal(run)
    what = "stepped with another optimizer than the first" if run.recording.steps else "took no step, before any change"
    message = f"The second run {what}.\n{run.problem}".strip()
    if run.is_adapted and not run.hold:  # a held job runs the stock loop, and may have found the first run's files
        return _about_the_run(Verdict.UNSAFE, message, advice.for_run(run, advice.LEFT_OVER))
    return _about_the_run(Verdict.UNKNOWN, message, advice.LEFT_OVER)


def _problem_of_control(control: RecordedRun, wanted: History) -> Finding | None:
    steps = control.recording.steps
    has_trained = len(steps) >= _FEWEST_STEPS and control.ending in (Ending.STOPPED, Ending.FINISHED)
    if has_trained and not history.source_of(steps[0], [wanted.steps]):
        return None
    message = f"The runs differ, and a third one to tell why did not repeat the first.\n{control.problem}".strip()
    return _about_the_run(Verdict.UNKNOWN, message, advice.LEFT_OVER)


def _refusal(run: RecordedRun) -> Finding:
    check, hint = _REFUSALS[run.reason]
    message = (
        f"The job failed with {run.reason}{f' after the {run.disturbances[-1].name}' if run.disturbances else ''}."
    )
    cause = run.problem.partition("\n")[0]  # without the traceback
    return Finding(check=check, verdict=Verdict.UNSAFE, message=f"{message}\n{cause}", advice=hint)


def _ending(undisturbed: RecordedRun, run: RecordedRun, wanted: History, found: History) -> Iterator[Finding]:
    latest = run.disturbances[-1].name if run.disturbances else None
    when = f"after the {latest}" if latest else "before any change"
    fault = Verdict.UNSAFE if latest or run.is_adapted else Verdict.UNKNOWN
    starts = [resumption.resumed_from or 0 for resumption in found.resumptions]
    has_resumed = all(starts) or run.is_adapted or run.resizes_in_place
    has_no_folder = (run.reason, latest) == (Reason.STATE_LOST, LOSS_OF_ALL) and _NO_CHECKPOINT_DIR in run.problem
    took, takes, is_whole = len(found.steps), len(wanted.steps), undisturbed.ending is Ending.FINISHED
    if has_no_folder:
        message = f"It has no checkpoints, so it failed with StateLost {when}."
        yield Finding(check=Check.RUN, verdict=None, message=message, advice=advice.CHECKPOINT_DIR)
    if run.reason in _REFUSALS:
        yield _refusal(run)
    elif run.ending is Ending.FAILED and not has_no_folder:
        hint = advice.FAILS_IN_PLACE if run.resizes_in_place else advice.FAILS_LATER
        yield _about_the_run(fault, f"It failed {when}.\n{run.problem}", advice.for_run(run, hint))
    elif run.ending is Ending.STUCK:
        yield _about_the_run(fault, f"It stopped stepping {when}.\n{run.problem}", advice.HANGS_LATER)
    elif has_resumed and run.ending is Ending.FINISHED and took < takes:
        message = f"It ended at step {took}, {when}. Undisturbed, it takes {'' if is_whole else 'at least '}{takes}."
        yield _about_the_run(fault, message, advice.for_run(run, advice.OTHER_LENGTH))
    elif has_resumed and is_whole and took > takes:
        message = f"It went on after step {takes}, {when}. Undisturbed, it ends there."
        yield _about_the_run(fault, message, advice.for_run(run, advice.OTHER_LENGTH))
    elif not (run.is_complete or has_no_folder) or max(starts, default=math.inf) >= takes:
        message = f"Its {takes} steps were too few for all the changes."
        yield _about_the_run(Verdict.UNKNOWN, message, advice.TOO_SHORT)


def _ranks_agree(step: Step) -> bool:
    return all(distances.is_near(record.weights, step.weights, _SAME_ON_ALL_RANKS) for record in step.records)


def _about_the_run(verdict: Verdict, message: str, hint: str) -> Finding:
    return Finding(check=Check.RUN, verdict=verdict, message=message.strip(), advice=hint)
