"""The verdicts, on simulated recordings."""

import math
import random

import pytest

from elasticjob.rehearsal import schedule
from elasticjob.rehearsal.checks import distances, judge
from elasticjob.rehearsal.result import Result
from elasticjob.rehearsal.run import Ending, Hold
from tests.unit.rehearsal.simulation import ADAPTED, ROUNDS, WEIGHTS, Script, checks_with, rehearse


@pytest.mark.parametrize(
    ("script", "faults"),
    [
        (Script(forgets="weights"), ["WeightsRestored"]),
        (Script(forgets="weights", unseeded="weights"), ["WeightsRestored"]),
        (Script(forgets="weights", own_batch=True), ["WeightsRestored", "GlobalBatch"]),
        (Script(saves_every=1000), ["WeightsRestored"]),
        (Script(forgets="momentum"), ["OptimizerRestored"]),
        (Script(forgets="momentum", unseeded="order", shards=True), ["OptimizerRestored"]),
        (Script(forgets="momentum on one rank"), ["OptimizerRestored"]),
        (Script(forgets="scheduler"), ["LearningRate"]),
        (Script(forgets="rate"), ["LearningRate"]),
        (Script(forgets="rate", draws=True), ["LearningRate"]),
        (Script(forgets="position"), ["Samples"]),
        (Script(forgets="position", draws=True, has_indices=False), ["Samples"]),
        (Script(forgets="position", unseeded="weights"), ["Samples"]),
        (Script(own_batch=True), ["GlobalBatch"]),
        (Script(own_batch=True, unseeded="order"), ["GlobalBatch"]),
        (Script(sums_losses=True), ["WeightsAgree"]),
        (Script(sums_losses=True, rounding=2**-7), ["WeightsAgree"]),
        (Script(off_by=0.002), ["WeightsAgree"]),
        (Script(head="summed"), ["WeightsAgree"]),
        (Script(head="summed", shards=True), ["WeightsAgree"]),
        (Script(head="summed", rounding=2**-7), ["WeightsAgree"]),
        (Script(head="slightly off"), ["WeightsAgree"]),
        (Script(head="idle at full size"), ["WeightsAgree"]),
        (Script(head="only rounding", off_by=0.002), ["WeightsAgree"]),
        (Script(forgets="average"), ["CheckpointsAgree"]),
    ],
)
def test_each_mistake_is_named_alone_with_what_to_change(script, faults):
    result = rehearse(script)
    assert (result.verdict, checks_with(result, "Unsafe")) == ("Unsafe", faults)
    assert all(finding.advice for finding in result.findings if finding.check in faults)


@pytest.mark.parametrize(
    ("script", "notes"),
    [
        (Script(saves_every=1), []),
        (Script(saves_every=1, shards=True), []),
        (Script(saves_every=1, warm_up=12), []),
        (Script(saves_every=1, head="idle"), []),
        (Script(saves_every=1, head="only rounding"), []),
        (Script(saves_every=1, head="only rounding", warm_up=12), []),
        (Script(), ["RepeatedSteps"]),
        (Script(saves_every=1, rounding=2**-7), []),
        (Script(saves_every=1, forgets="scheduler", scheduler="ExponentialLR"), []),
    ],
)
def test_what_is_not_the_scripts_fault_is_only_noted(script, notes):
    result = rehearse(script)
    assert (result.verdict, checks_with(result, None)) == ("Safe", notes)
    assert {"WeightsAgree", "CheckpointsAgree"} <= set(checks_with(result, "Safe"))


@pytest.mark.parametrize(
    ("script", "check"),
    [
        (Script(unseeded="weights"), "Determinism"),
        (Script(unseeded="order"), "Determinism"),
        (Script(head="unseeded"), "Determinism"),
        (Script(head="random"), "Determinism"),
        (Script(head="random", warm_up=3), "Determinism"),
        (Script(draws=True), "WeightsAgree"),
        (Script(draws=True, sums_losses=True), "WeightsAgree"),
        (Script(batch_norm=True), "WeightsAgree"),
        (Script(pads=True, saves_every=1), "WeightsAgree"),
        (Script(rounding=0.5), "WeightsAgree"),
        (Script(forgets="scheduler", scheduler="LambdaLR"), "LearningRate"),
    ],
)
def test_a_script_is_not_called_safe_unless_it_is_known_to_be_the_same_run(script, check):
    result = rehearse(script)
    assert (result.verdict, checks_with(result, "Unknown")) == ("Unknown", [check])
    assert all(finding.advice for finding in result.findings if finding.check == check)


@pytest.mark.parametrize(
    ("head", "check", "words"),
    [
        ("summed", "WeightsAgree", "After step 9 they differ in 1 of 2 tensors: the head differs by"),
        ("idle at full size", "WeightsAgree", "the head trains in only one of the runs"),
        ("only rounding", "WeightsAgree", "over 2% in the head,"),
        ("random", "Determinism", "differ in the head."),
    ],
)
def test_the_finding_names_the_tensor(head, check, words):
    (message,) = [finding.message for finding in rehearse(Script(head=head)).findings if finding.check == check]
    assert words in message


def test_a_wrong_round_counts_even_if_a_later_loss_has_undone_its_steps():
    result = rehearse(Script(off_by=0.01, saves_every=10), [(3, 12), (1, 8), (3, 8), (2, 4), (2, 50)])
    assert [change.resumed_from for change in result.changes] == [10] * 4
    assert checks_with(result, "Unsafe") == ["WeightsAgree"]


def test_an_adapters_difference_from_stock_is_not_taken_for_chance():
    result = rehearse(Script(warm_up=3), stock=Script(), **ADAPTED)
    assert (result.verdict, checks_with(result, "Unsafe")) == ("Unsafe", ["LearningRate"])
    assert checks_with(rehearse(Script(unseeded="order"), **ADAPTED), "Unsafe") == []


def test_a_held_job_may_go_back_to_step_0_and_the_steps_that_it_drops_do_not_count():
    script, rounds = Script(off_by=0.1, saves_every=1000), [(3, 9), (1, 2), (3, 9), (3, 9), (3, 61)]
    result = rehearse(script, rounds, framework="lightning", resize_mode="Held", hold=Hold("It gathers.", 150))
    assert (result.verdict, result.findings[0].message) == ("Safe", "It would be held. It gathers.")
    assert checks_with(rehearse(script, rounds, **ADAPTED), "Unsafe") == ["WeightsAgree"]


@pytest.mark.parametrize(
    ("reason", "rounds", "check", "words"),
    [
        ("DidNotResume", ROUNDS[:1], "WeightsRestored", "--resume-arg"),
        ("NoProcessGroup", [], "Ranks", "init_process_group"),
        ("StateDiffers", ROUNDS[:2], "Ranks", "every rank"),
        ("UnsupportedScript", [], "Resizable", "--resize-policy Auto"),
    ],
)
def test_a_job_that_fails_by_name_is_not_safe_for_that_reason(reason, rounds, check, words):
    result = rehearse(Script(), rounds, Ending.FAILED, reason=reason, problem="The cause.\nTraceback")
    (fault,) = [finding for finding in result.findings if finding.verdict == "Unsafe"]
    assert (fault.check, fault.message.endswith("The cause."), words in fault.advice) == (check, True, True)


@pytest.mark.parametrize(
    ("problem", "verdict"), [("Give State a checkpoint_dir.", "Safe"), ("Its checkpoint_dir is empty.", "Unsafe")]
)
def test_the_loss_of_all_may_end_only_a_job_that_keeps_no_checkpoints(problem, verdict):
    rounds, facts = [*ROUNDS[:-1], (1, 0)], {"reason": "StateLost", "problem": problem, "resizes_in_place": True}
    result = rehearse(Script(saves_every=1), rounds, Ending.FAILED, **facts)
    assert (result.verdict, "loss of all nodes" in result.findings[0].message) == (verdict, True)


def test_a_script_that_trains_for_longer_after_a_change_is_not_safe():
    result = judge.compare(Script().run([(3, 50)], seed=1, ending=Ending.FINISHED), Script().run(ROUNDS, seed=2))
    assert (result.verdict, "went on after step 50" in result.findings[0].message) == ("Unsafe", True)


@pytest.mark.parametrize("seed", range(10))
def test_the_weights_tell_where_each_round_has_resumed(seed):
    dice = random.Random(seed)
    every, lengths = dice.randint(1, 5), [dice.randint(5, 12) for _ in ROUNDS]
    result = rehearse(Script(saves_every=every), [(ranks, n) for (ranks, _), n in zip(ROUNDS, lengths, strict=True)])
    assert [change.repeated_steps for change in result.changes] == [length % every for length in lengths[:-1]]
    assert result.verdict == "Safe"


@pytest.mark.parametrize(
    ("rounds", "ending", "verdict", "words"),
    [
        (ROUNDS[:2], Ending.FAILED, "Unsafe", "failed after the shrink"),
        (ROUNDS[:3], Ending.STUCK, "Unsafe", "stopped stepping after the growth"),
        (ROUNDS, Ending.FINISHED, "Unsafe", "ended at step 53"),
        (ROUNDS[:1], Ending.FAILED, "Unknown", "before any change"),
        ([], Ending.FINISHED, "Unknown", "the first one's checkpoint"),
        ([(3, 32), (1, 28)], Ending.FINISHED, "Unknown", "too few for all the changes"),
    ],
)
def test_a_run_that_ends_early_is_never_safe(rounds, ending, verdict, words):
    result = rehearse(Script(), rounds, ending)
    assert (result.verdict, words in result.findings[0].message) == (verdict, True)


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        (lambda record: {"is_distributed": False}, "Unsafe", "no process group"),
        (lambda record: {"weights": [w + record.rank for w in record.weights]}, "Unknown", "different weights"),
        (lambda record: {"weights": [math.nan] * WEIGHTS}, "Unknown", "NaN"),
        (lambda record: {"weights": [1.0] * WEIGHTS}, "Unknown", "did not change"),
    ],
)
def test_the_undisturbed_run_alone_may_settle_it(change, verdict, words):
    run = Script().run([(3, 60)], seed=1)
    for step in run.recording.steps:
        step.records = [record._replace(**change(record)) for record in step.records]
    result = Result.of(judge.obstacles(run))
    assert (result.verdict, words in result.findings[0].message) == (verdict, True)


@pytest.mark.parametrize(
    ("steps", "saved_after", "in_place", "is_enough", "stretches"),
    [
        (60, [], True, True, (7, 7)),
        (300, [], False, False, (8, 8)),
        (108, [20, 40], False, True, (22, 22)),
        (300, [100, 200], False, False, (102, 8)),
        (10, [], False, False, (2, 2)),
    ],
)
def test_changes_wait_for_a_checkpoint(steps, saved_after, in_place, is_enough, stretches):
    assert schedule.is_enough(steps, saved_after, in_place) == is_enough
    assert schedule.stretches(steps, saved_after, in_place) == stretches


def test_a_later_phase_with_another_optimizer_is_not_taken_for_tested():
    run = Script().run([(3, 20)], seed=1)
    run.recording.add(
        [record._replace(optimizer="Adam", time=50, number=1) for record in run.recording.steps[0].records]
    )
    assert [(finding.verdict, "another optimizer" in finding.message) for finding in judge.obstacles(run)] == [
        ("Unknown", True)
    ]


@pytest.mark.parametrize(("last_round", "verdict"), [(len(ROUNDS), "Safe"), (1, "Unsafe"), (0, "Unsafe")])
def test_a_second_optimizer_must_go_on_stepping_too(last_round, verdict):
    runs = Script(saves_every=1).run([(3, 60)], seed=1), Script(saves_every=1).run(ROUNDS, seed=2)
    for run, rounds in zip(runs, (1, last_round), strict=True):
        for step in [step for steps in run.recording.rounds()[:rounds] for step in steps]:
            run.recording.add([record._replace(optimizer="Adam") for record in step.records])
    assert judge.compare(*runs).verdict == verdict


def test_an_infinite_value_agrees_only_with_the_same():
    assert not distances.is_near([1.0, math.inf], [1.0, 2.0], 0.01)
    assert not distances.is_near([1.0, 2.0], [1.0, math.inf], 0.01)
    assert distances.is_near([1.0, math.inf], [1.0, math.inf], 0.01)
    assert distances.is_near([1.0, None], [None, 2.0], 0.01)
