"""Puts the checks together. A script is safe only if it has been seen to train after every change."""

import math
from collections.abc import Iterator

from elasticjob.rehearsal.checks import advice, distances, history, samples, state, training
from elasticjob.rehearsal.checks.history import History
from elasticjob.rehearsal.recording import Step
from elasticjob.rehearsal.result import Check, Finding, Result, Verdict
from elasticjob.rehearsal.run import Ending, Run

_FEWEST_STEPS = 8
_SAME_ON_ALL_RANKS = 1e-6


def obstacles(run: Run) -> list[Finding]:
    """What an undisturbed run shows that makes a second one pointless."""
    steps = run.recording.steps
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


def compare(undisturbed: Run, disturbed: Run) -> Result:
    """The undisturbed run must have no obstacles."""
    names = [name for name in undisturbed.recording.optimizers if disturbed.recording.rounds(name)]
    if not names and disturbed.ending is not Ending.FINISHED:
        message = f"The second run took no step, before any change.\n{disturbed.problem}"
        return Result.of([_about_the_run(Verdict.UNKNOWN, message, advice.LEFT_OVER)])
    wanted, found = ([history.of(run.recording.rounds(n)) for n in names] for run in (undisturbed, disturbed))
    if not names or history.source_of(disturbed.recording.rounds(names[0])[0][0], [wanted[0].steps]):
        message = "The second run went on from the first one's checkpoint."
        return Result.of([_about_the_run(Verdict.UNKNOWN, message, advice.LEFT_OVER)])

    findings = list(state.findings(undisturbed, disturbed, found))
    if not all(_ranks_agree(step) for other in found for step in other.steps):
        message = "After a change, the ranks hold different weights."
        findings.append(Finding(check=Check.RANKS, verdict=Verdict.UNSAFE, message=message, advice=advice.RANKS_DRIFT))
    if found[0].resumptions:
        findings += _training(disturbed, names, wanted, found, findings)
    findings = [*_ending(undisturbed, disturbed, wanted[0], found[0]), *findings]
    return Result.of(findings, state.changes(disturbed, found[0]))


def _training(
    run: Run, names: list[str], wanted: list[History], found: list[History], earlier: list[Finding]
) -> list[Finding]:
    """For each check, the first optimizer's finding, unless another's is worse."""
    faults = {finding.check for finding in earlier if finding.verdict is Verdict.UNSAFE}
    by_check: dict[Check, Finding] = {}
    for name, one, other in zip(names, wanted, found, strict=True):
        rounds = run.recording.rounds(name)
        pairs: samples.Pairs = list(zip(one.steps, other.steps, strict=False))
        if Check.WEIGHTS_RESTORED in faults:  # then only its batch can be compared, with that of any step
            pairs = list(zip(one.steps, rounds[1 % len(rounds)], strict=False))
        comparison = training.Comparison(run, pairs, list(zip(one.steps, rounds[0], strict=False)))
        for finding in comparison.findings(has_its_state=not faults):
            if finding.check not in by_check or finding.verdict is Verdict.UNSAFE:
                by_check[finding.check] = finding
    return [f for f in by_check.values() if Check.WEIGHTS_RESTORED not in faults or f.check is Check.BATCH]


def _ending(undisturbed: Run, run: Run, wanted: History, found: History) -> Iterator[Finding]:
    when = f"after the {run.disturbances[-1].name}" if run.disturbances else "before any change"
    fault = Verdict.UNSAFE if run.disturbances else Verdict.UNKNOWN
    has_resumed = all(resumption.resumed_from for resumption in found.resumptions)
    last_change = (found.resumptions[-1].resumed_from or 0) if found.resumptions else math.inf
    if run.ending is Ending.FAILED:
        hint = advice.FAILS_IN_PLACE if run.resizes_in_place and not run.framework else advice.FAILS_LATER
        yield _about_the_run(fault, f"It failed {when}.\n{run.problem}", advice.for_run(run, hint))
    elif run.ending is Ending.STUCK:
        yield _about_the_run(fault, f"It stopped stepping {when}.\n{run.problem}", advice.HANGS_LATER)
    elif run.ending is Ending.FINISHED and has_resumed and len(found.steps) < len(wanted.steps):
        length = f"{'' if undisturbed.ending is Ending.FINISHED else 'at least '}{len(wanted.steps)}"
        message = f"It ended at step {len(found.steps)}, {when}. Undisturbed, it takes {length}."
        yield _about_the_run(fault, message, advice.for_run(run, advice.ENDS_EARLY))
    elif not run.is_complete or last_change >= len(wanted.steps):
        message = f"Its {len(wanted.steps)} steps were too few for all the changes."
        yield _about_the_run(Verdict.UNKNOWN, message, advice.TOO_SHORT)


def _ranks_agree(step: Step) -> bool:
    return all(distances.is_near(record.weights, step.weights, _SAME_ON_ALL_RANKS) for record in step.records)


def _about_the_run(verdict: Verdict, message: str, hint: str) -> Finding:
    return Finding(check=Check.RUN, verdict=verdict, message=message.strip(), advice=hint)
