"""The verdicts, on recordings of a small training that is worked out here with no torch."""

import math
import random
from dataclasses import dataclass

import pytest

from elasticjob.protocol.recording import EMPTY, Inputs, StepRecord
from elasticjob.rehearsal import schedule
from elasticjob.rehearsal.checks import judge
from elasticjob.rehearsal.result import Result
from elasticjob.rehearsal.run import Disturbance, Ending, Run

ROUNDS = [(3, 9), (1, 9), (3, 9), (2, 30)]  # the ranks and the steps of each
BATCH, WEIGHTS = 12, 8


@dataclass
class Script:
    """Gradient descent with momentum, which saves at every few steps."""

    saves_every: int = 4
    forgets: str = ""  # a part of its state
    own_batch: bool = False
    sums_losses: bool = False
    unseeded: str = ""  # "weights" or "order"
    dropout: bool = False
    pads: bool = False
    warm_up: int = 0
    shards: bool = False
    has_indices: bool = True

    def run(self, rounds, seed, ending=Ending.STOPPED):
        run, dice, saved = Run(ending=ending, is_complete=len(rounds) == len(ROUNDS)), random.Random(seed), None
        for number, (ranks, steps) in enumerate(rounds):
            start = [dice.random() if self.unseeded == "weights" else 1.0] * WEIGHTS
            state = fresh = {"weights": start, "momentum": [0.0] * WEIGHTS, "rate": 0, "scheduler": 0, "position": 0}
            if saved and self.forgets != "weights":
                state = saved | ({self.forgets: fresh[self.forgets]} if self.forgets in fresh else {})
            if number:
                run.disturbances.append(Disturbance(["shrink", "growth", "killed node"][number - 1], 100 * number))
            for step in range(1, steps + 1):
                before, (state, samples) = state, self._step(state, ranks, dice)
                run.recording.add(self._records(number, step, ranks, before, state, samples))
                saved = state if step % self.saves_every == 0 else saved
        return run

    def _rate(self, state):
        return 0.0 if state["rate"] < self.warm_up else 0.01 * 0.99 ** state["rate"]

    def _step(self, state, ranks, dice):
        size = 4 * ranks if self.own_batch else BATCH
        samples = [*range(state["position"] * size, (state["position"] + 1) * size)]
        samples = dice.sample(range(10**6), size) if self.unseeded == "order" else samples
        samples += [1] * (self.pads and ranks == 2 and state["position"] % 10 == 9)
        scale = (1 / ranks if self.sums_losses else 1) * (dice.random() if self.dropout and ranks != 3 else 1)
        gradient = [scale * (1 + math.sin(sum(samples) + at)) for at in range(WEIGHTS)]
        momentum = [0.9 * m + g for m, g in zip(state["momentum"], gradient, strict=True)]
        weights = [w - self._rate(state) * m for w, m in zip(state["weights"], momentum, strict=True)]
        counts = {name: state[name] + 1 for name in ("rate", "scheduler", "position")}
        return {"weights": weights, "momentum": momentum} | counts, samples

    def _records(self, number, step, ranks, before, after, samples):
        for rank in range(ranks):

            def own(values, rank=rank):
                return [None if self.shards and at % ranks != rank else value for at, value in enumerate(values)]

            share = samples[rank::ranks]
            has_lost = self.forgets == "momentum on one rank" and number and rank == 1
            yield StepRecord(
                *(100 * number + step, "a port", rank, ranks, "SGD", step, [self._rate(before)]),
                schedulers={"StepLR": before["scheduler"]},
                inputs=Inputs(list(map(str, share)), share if self.has_indices else None, len(share)),
                weights_before=own(before["weights"]),
                weights=own(after["weights"]),
                state_before={EMPTY: own([0] * WEIGHTS)} | ({} if has_lost else {"momentum": own(before["momentum"])}),
                state={"momentum": own(after["momentum"])},
                generators=[after["position"]],  # as when the script seeds each step's samples
                is_distributed=True,
                has_saved=step > 1 and step % self.saves_every == 1,
                has_random_layers=self.dropout,
                has_batch_norm=False,
            )


def rehearse(script, rounds=ROUNDS, ending=Ending.STOPPED):
    undisturbed = script.run([(3, 60)], seed=1)
    assert not judge.obstacles(undisturbed)
    return judge.compare(undisturbed, script.run(rounds, seed=2, ending=ending))


def checks_with(result, verdict):
    return [finding.check for finding in result.findings if finding.verdict == verdict]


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
        (Script(forgets="rate", dropout=True), ["LearningRate"]),
        (Script(forgets="position"), ["Samples"]),
        (Script(forgets="position", dropout=True, has_indices=False), ["Samples"]),
        (Script(forgets="position", unseeded="weights"), ["Samples"]),
        (Script(own_batch=True), ["GlobalBatch"]),
        (Script(own_batch=True, unseeded="order"), ["GlobalBatch"]),
        (Script(sums_losses=True), ["WeightsAgree"]),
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
        (Script(), ["RepeatedSteps"]),
        (Script(saves_every=1, unseeded="weights"), ["Determinism"]),
        (Script(saves_every=1, unseeded="order"), ["Samples", "Determinism"]),
        (Script(saves_every=1, dropout=True), ["WeightsAgree"]),
        (Script(saves_every=1, pads=True), ["Samples", "WeightsAgree"]),
    ],
)
def test_what_is_not_the_scripts_fault_is_only_noted(script, notes):
    result = rehearse(script)
    assert (result.verdict, checks_with(result, None)) == ("Safe", notes)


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
        (ROUNDS, Ending.FINISHED, "Unsafe", "ended at step 54"),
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
