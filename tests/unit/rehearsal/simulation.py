"""Recordings of a small training that is worked out here with no torch, and their verdicts."""

import math
import random
from dataclasses import dataclass

from elasticjob.protocol.recording import EMPTY, LEAST_NOISE, Inputs, SaveRecord, StepRecord
from elasticjob.rehearsal.checks import judge
from elasticjob.rehearsal.result import Result
from elasticjob.rehearsal.run import LOSS_OF_ALL, Disturbance, Ending, RecordedRun

ROUNDS = [(3, 9), (1, 9), (3, 9), (2, 9), (1, 21)]  # the ranks and the steps of each
CHANGES = ["shrink", "growth", "killed node", LOSS_OF_ALL]
ADAPTED = {"framework": "transformers", "resize_mode": "SameRun"}
BATCH, WEIGHTS = 12, 8


@dataclass
class Script:
    """Gradient descent with momentum, which saves at every few steps."""

    saves_every: int = 4
    forgets: str = ""  # a part of its state
    own_batch: bool = False
    sums_losses: bool = False
    unseeded: str = ""  # "weights" or "order"
    draws: bool = False
    batch_norm: bool = False
    scheduler: str = "StepLR"
    off_by: float = 0  # the share by which its gradients are wrong on one rank
    rounding: float = 1e-7
    pads: bool = False
    warm_up: int = 0
    shards: bool = False
    has_indices: bool = True
    head: str = ""  # what is special about its last weight, which is a tensor by itself and is in no checkpoint

    def run(self, rounds, seed, noise=0, **facts):
        run, dice, saved = RecordedRun(is_complete=len(rounds) == len(ROUNDS), **facts), random.Random(seed), None
        saves = []
        for number, (ranks, steps) in enumerate(rounds):
            start = [dice.random() if self.unseeded == "weights" else 1.0] * WEIGHTS
            start[-1] += dice.random() * (self.head == "unseeded")
            counts = {"rate": 0, "scheduler": 0, "position": 0}
            state = fresh = {"weights": start, "average": start, "momentum": [0.0] * WEIGHTS} | counts
            if saved and self.forgets != "weights":
                state = saved | ({self.forgets: fresh[self.forgets]} if self.forgets in fresh else {})
            if number:
                run.disturbances.append(Disturbance(CHANGES[number - 1], 100 * number))
            for step in range(1, steps + 1):
                before, (state, samples) = state, self._step(state, ranks, dice, noise)
                run.recording.add(self._records(number, step, ranks, before, state, samples))
                if step % self.saves_every == 0:
                    saved = state
                    tensors = {name: state[name][:-1] for name in ("weights", "average")}
                    saves.append(SaveRecord(100 * number + step, tensors))
        run.recording.add_saves(saves, run.ending is Ending.FINISHED)
        return run

    def _rate(self, state):
        return 0.0 if state["rate"] < self.warm_up else 0.01 * 0.99 ** state["rate"]

    def _step(self, state, ranks, dice, noise):
        size = 4 * ranks if self.own_batch else BATCH
        samples = [*range(state["position"] * size, (state["position"] + 1) * size)]
        samples = dice.sample(range(10**6), size) if self.unseeded == "order" else samples
        samples += [1] * (self.pads and ranks == 2 and state["position"] % 10 == 9)
        scale = (1 / ranks if self.sums_losses else 1) * (1 + self.off_by * (ranks == 1))
        scale *= dice.random() if (self.draws or self.batch_norm) and ranks != 3 else 1
        noise = noise or self.rounding * (ranks != 3) / 2
        errors = [dice.uniform(1 - noise, 1 + noise) for _ in range(WEIGHTS)]
        gradient = [scale * error * (1 + math.sin(sum(samples) + at)) for at, error in enumerate(errors)]
        gradient[-1] = self._gradient_of_head(gradient[-1], state, ranks, dice)
        momentum = [0.9 * m + g for m, g in zip(state["momentum"], gradient, strict=True)]
        weights = [w - self._rate(state) * m for w, m in zip(state["weights"], momentum, strict=True)]
        counts = {name: state[name] + 1 for name in ("rate", "scheduler", "position")}
        average = [0.99 * a + 0.01 * w for a, w in zip(state["average"], weights, strict=True)]
        return {"weights": weights, "average": average, "momentum": momentum} | counts, samples

    def _gradient_of_head(self, usual, state, ranks, dice):
        if self.head == "random":
            return usual * dice.random()
        return {
            "summed": usual * ranks,
            "slightly off": usual * (1 + 0.005 * (ranks == 1)),
            "idle at full size": usual * (ranks != 3),
            "idle": 0.0,
            # Adam scales up what rounding leaves of a zero gradient, and any change of the sum draws that anew.
            "only rounding": random.Random(repr((state["weights"], ranks))).gauss(0, 1),
        }.get(self.head, usual)

    def _records(self, number, step, ranks, before, after, samples):
        for rank in range(ranks):

            def own(values, rank=rank):
                return [None if self.shards and at % ranks != rank else value for at, value in enumerate(values)]

            share = samples[rank::ranks]
            has_lost = self.forgets == "momentum on one rank" and number and rank == 1
            yield StepRecord(
                *(100 * number + step, "a port", rank, ranks, "SGD", step, [self._rate(before)]),
                schedulers={self.scheduler: before["scheduler"]},
                inputs=Inputs(list(map(str, share)), share if self.has_indices else None, len(share)),
                tensors={"the body": WEIGHTS - 1, "the head": 1},
                weights_before=own(before["weights"]),
                weights=own(after["weights"]),
                state_before={EMPTY: own([0] * WEIGHTS)} | ({} if has_lost else {"momentum": own(before["momentum"])}),
                state={"momentum": own(after["momentum"])},
                generators=[after["position"]],  # as when the script seeds each step's samples
                is_distributed=True,
                has_saved=step > 1 and step % self.saves_every == 1,
                has_random_layers=self.draws,
                has_batch_norm=self.batch_norm,
                has_dropout=False,
                epsilon=1e-7,
                noise=max(LEAST_NOISE, self.rounding),
            )


def rehearse(script, rounds=ROUNDS, ending=Ending.STOPPED, *, stock=None, steps=60, **facts):
    """`stock` is the script as it runs undisturbed, if that differs. `facts` are fields of the disturbed run."""
    stock = stock or script
    undisturbed = stock.run([(3, steps)], seed=1)
    if obstacles := judge.obstacles(undisturbed):
        return Result.of(obstacles)
    disturbed = script.run(rounds, seed=2, ending=ending, **facts)
    result = judge.compare(undisturbed, disturbed)
    if judge.needs_control(disturbed, result):
        control = stock.run([(3, steps)], seed=3, noise=max(LEAST_NOISE, stock.rounding))
        return judge.compare(undisturbed, disturbed, control)
    return result


def checks_with(result, verdict):
    return [finding.check for finding in result.findings if finding.verdict == verdict]
