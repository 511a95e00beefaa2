"""A loss that uses each rank's own values is stock DDP's after a shrink, or else it is refused."""

import copy
import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elasticjob.training.compat.ddp import release
from elasticjob.training.errors import NeedsFullSize, UnsupportedScript
from elasticjob.training.frameworks.checks.checks import Checks
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.passes import for_round
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups.wrappers import Renewable
from elasticjob.training.model_state.replica import Replica
from tests.support.ranks import on_ranks

FULL, STEPS, ACCUMULATION = 3, 6, 2
ROWS = torch.arange(6.0 * STEPS * ACCUMULATION * FULL).cos().double().view(STEPS, ACCUMULATION, FULL, 3, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(2, 1, dtype=torch.float64)

    def forward(self, batch):
        return self.weigh(self.layer(batch).square().mean())

    def end_step(self, step):
        pass


class Number(Model):
    usual = 1.0

    def weigh(self, loss):
        self.usual = 0.5 * self.usual + loss.item()
        return loss / self.usual


class Scalar(Model):
    first = None

    def weigh(self, loss):
        self.first = loss.detach() if self.first is None else self.first
        return loss / (1 + self.first)


class Buffer(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(2, dtype=torch.float64))

    def weigh(self, loss):
        return loss / self.level.lerp_(loss.detach().expand(2), 0.5).sum()


class Counter(Model):
    """Has the same count on all ranks, which its passes and its hook both change."""

    count = 0

    def weigh(self, loss):
        self.count += 1
        return loss / self.count

    def end_step(self, step):
        self.count += 3


class Scheduled(Model):
    """Has a hook that calls a method which is no module."""

    usual = share = 1.0

    def weigh(self, loss):
        self.usual = 0.5 * self.usual + loss.item()
        return self.share * loss / self.usual

    def schedule(self, step):
        return 0.9**step

    def end_step(self, step):
        self.share = self.schedule(step)


class NamedByAHook(Number):
    def end_step(self, step):
        if self.usual > 100:
            self.usual = 1.0


class ChangedThroughItsPass(Number):
    def end_step(self, step):
        if step == 3:
            self(ROWS[0, 0, 0])


class ReadThroughItsPass(Model):
    level = 1.0

    def typical(self):
        return self.level

    def weigh(self, loss):
        self.level = 0.5 * self.level + loss.item()
        return loss / self.typical()

    def end_step(self, step):
        self.layer.bias.data.mul_(self.typical())


class CopiedByAHook(Model):
    latest = floor = 1.0

    def weigh(self, loss):
        self.latest = loss.item()
        return loss / self.floor

    def end_step(self, step):
        if step == 3:
            self.floor = self.latest


class Broadcast(Buffer):
    """DDP would give it rank 0's buffer in the middle of a pass that has two forward calls."""


class OfNumPy(Model):
    def weigh(self, loss):
        self.single = np.float32(0.5 * getattr(self, "single", 1) + loss.item())
        return loss / float(self.single)


class Mean(Model):
    """Has a name that its hook calls as a method."""

    mean = 1.0

    def weigh(self, loss):
        self.mean = 0.5 * self.mean + loss.item()
        return loss / self.mean

    def end_step(self, step):
        self.layer.bias.data.sub_(self.layer.weight.mean() / 10)


class NamedByAClosure(Number):
    def __init__(self):
        super().__init__()
        self.hooks = [lambda: setattr(self, "usual", max(self.usual, 0.06))]


class Aliased(Model):
    def __init__(self):
        super().__init__()
        self.statistics = self.view = [1.0]

    def weigh(self, loss):
        self.statistics[0] += loss.item()
        return loss / self.statistics[0]


class Logger(Model):
    """Counts its epochs if it has any losses to log."""

    def __init__(self):
        super().__init__()
        self.losses, self.epoch = [], 1

    def weigh(self, loss):
        self.losses.append(loss.item())
        return loss / self.epoch

    def end_step(self, step):
        if self.losses:
            self.epoch += 1
            self.losses.clear()


class UnevenLogger(Logger):
    def weigh(self, loss):
        if loss > 0.1:
            self.losses.append(loss.item())
        return loss / self.epoch


class CopiedThroughACall(Model):
    usual = floor = 1.0

    def forward(self, batch):
        loss = self.layer(batch).square().mean()
        if torch.is_grad_enabled():
            self.usual = 0.5 * self.usual + loss.item()
        return loss / (self.usual + self.floor)

    def end_step(self, step):
        if step == 3:
            with torch.no_grad():
                self.floor = self(ROWS[0, 0, 0]).item()


class Growing(Model):
    def __init__(self):
        super().__init__()
        self.seen = []

    def weigh(self, loss):
        self.seen += [loss.item()] * 40
        return loss / max(self.seen)


EXACT = [Number, Scalar, Buffer, Counter, Mean, Logger, Scheduled]
REFUSED = {
    NamedByAHook: "each rank keeps for itself (NamedByAHook.usual",
    ChangedThroughItsPass: "A hook changes ChangedThroughItsPass.usual",
    Growing: "own Growing.seen. It has grown",
    ReadThroughItsPass: "each rank keeps for itself (ReadThroughItsPass.level",
    CopiedByAHook: "may use CopiedByAHook.latest",
    NamedByAClosure: "each rank keeps for itself (NamedByAClosure.usual",
    Aliased: "each rank keeps for itself (Aliased.statistics",
    Broadcast: "each rank keeps for itself (the buffer level",
    OfNumPy: "each rank keeps for itself (OfNumPy.single",
}


def train(group, kind, steps, before=None):
    """Returns a refusal, or what a later round needs. At the full size, the passes are stock DDP's."""
    os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), LOCAL_WORLD_SIZE="1")
    model, replica = kind(), Replica()
    with (renewable := Renewable()).recording():
        ddp = DistributedDataParallel(model, broadcast_buffers=kind is Broadcast)
    release(ddp)
    optimizer, state, entries = torch.optim.SGD(model.parameters(), 0.1), ScriptState([model], [model]), None
    if before:  # the last rank is the donor
        weights, attributes, _ = copy.deepcopy(before[-1])
        model.load_state_dict(weights)
        state.attributes.restore(attributes)
        entries = [own[0] for *_, own in before]
    (ranks := VirtualRanks(FULL, group.rank)).follow([model], state.values)
    checks = Checks(model, ddp, state, replica, ranks, is_sharded=False)
    checks.begin_round(group.size)
    ranks.begin_round(entries or [rng.read()] * FULL)
    passes = for_round(renewable, ranks, state.attributes, [])

    def one_pass(batch, virtual=None):
        with checks.one_pass(virtual):
            ddp(batch).backward()

    try:
        with checks.installed():
            for replica.step in steps:
                for number, batches in enumerate(ROWS[replica.step], 1):
                    own = [batches[rank.number] for rank in ranks.local]
                    with nullcontext() if number == ACCUMULATION else ddp.no_sync():
                        passes.make(own, one_pass) if passes else one_pass(own[0])
                        checks.after_passes(lambda _, batch=own[0]: ddp(batch).backward(), number == ACCUMULATION)
                if passes:
                    passes.end_step()
                optimizer.step()
                optimizer.zero_grad()
                model.end_step(replica.step)
                checks.before_commit()
                replica.step += 1
                checks.after_step()
    except (NeedsFullSize, UnsupportedScript) as refusal:
        return f"{type(refusal).__name__}: {refusal}"
    return model.state_dict(), state.attributes.changes(), [rank.entry for rank in ranks.local]


def train_each(group, kinds, steps, before=None):
    return [train(group, kind, steps, before and before[number]) for number, kind in enumerate(kinds)]


def by_kind(size, *arguments):
    return list(zip(*on_ranks(size, train_each, *arguments), strict=True))


@pytest.fixture(scope="module")
def undisturbed():
    return dict(zip(kinds := [*EXACT, *REFUSED], by_kind(FULL, kinds, range(STEPS)), strict=True))


@pytest.mark.parametrize(("size", "step"), [(1, 1), (2, 1), (2, 3), (3, 1)])
def test_each_rank_keeps_its_values_in_new_processes(undisturbed, size, step):
    found = by_kind(size, EXACT, range(step, STEPS), by_kind(FULL, EXACT, range(step)))
    for kind, (first, *_) in zip(EXACT, found, strict=True):
        assert not isinstance(first, str), first
        torch.testing.assert_close(first[:2], undisturbed[kind][0][:2], rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_value_that_cannot_be_kept_is_refused(undisturbed, kind):
    assert all(REFUSED[kind] in found for found in undisturbed[kind])


def test_a_single_process_finds_a_value_that_a_hook_works_out_from_a_ranks_own():
    (copied,), (counted,) = by_kind(1, [CopiedByAHook, UnevenLogger], range(STEPS))
    assert ("may use CopiedByAHook.latest" in copied, "may use UnevenLogger.losses" in counted) == (True, True)


def test_a_hook_that_calls_the_model_does_not_pass_one_ranks_value_on_to_the_others():
    first = by_kind(FULL, [CopiedThroughACall], range(1))
    found = first if isinstance(first[0][0], str) else by_kind(1, [CopiedThroughACall], range(1, STEPS), first)
    assert "UnsupportedScript" in found[0][0]


def test_a_value_that_the_loss_does_not_need_is_no_longer_sent(undisturbed):
    assert [own[0].get("values") for *_, own in undisturbed[Counter]] == [[]] * FULL


def test_the_first_step_needs_the_full_size():
    assert on_ranks(1, train, Number, range(1)) == ["NeedsFullSize: Each rank has to work out its first Number.usual."]
