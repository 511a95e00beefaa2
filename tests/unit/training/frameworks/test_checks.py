"""A step that depends on the number of nodes is refused before it is committed, and one that only reports is not."""

import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import all_reduce, get_world_size
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.checks.checks import Checks
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import rng
from elasticjob.training.frameworks.virtual.buckets import Buckets
from elasticjob.training.frameworks.virtual.passes import Passes, rates_of, refuse_inexact_layers, refuse_own_reduction
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state.replica import Replica
from tests.support.ranks import on_ranks

FULL, STEPS, RANK = 2, 7, 0
ROWS = torch.arange(2.0 * STEPS * FULL * 3).cos().view(STEPS, FULL, 3, 2)


def gathered(tensor):
    rows = [torch.empty_like(tensor) for _ in range(get_world_size())]
    dist.all_gather(rows, tensor.detach())
    return torch.cat(rows)


def summed(tensor):
    all_reduce(total := tensor.detach().clone())
    return total


class Model(nn.Module):
    """Each method from `plain` on is the loss of one script."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))
        self.register_buffer("seen", torch.zeros(()))
        self.world_size, self.losses = FULL, []
        self.kind, self.step, self.calls, self.scale, self.logged = kind, 0, 0, 1.0, []

    def forward(self, batch):
        output = self.layers(batch)
        output.batch = batch
        return getattr(self, self.kind)(output, output.square().mean())

    def validate(self):
        all_reduce(total := torch.ones(()))
        return total / self.world_size

    def plain(self, output, loss):
        self.calls += 1
        return loss / self.calls

    def reports(self, output, loss):
        self.logged.append([int(summed(loss)), gathered(output).mean().item() / get_world_size()])
        self.scale += len(gathered(output))
        if os.environ["RANK"] == "0":
            print(loss)
        return loss

    def gathers_negatives(self, output, loss):
        return loss + (output @ gathered(output).T).logsumexp(1).mean()

    def gathers_with_gradients(self, output, loss):
        return loss + torch.cat(differentiable.all_gather(output.detach())).mean() * loss

    def gathers_in_a_graph(self, output, loss):
        summed(loss)
        return loss * functional.all_reduce(loss.detach(), "sum", dist.group.WORLD).wait()

    def gathers_only_among_several(self, output, loss):
        return self.gathers_negatives(output, loss) if get_world_size() > 1 else loss

    def gathers_later(self, output, loss):
        others = gathered(output)
        return loss + (output * others.mean()).mean() if self.step == 5 else loss

    def warms_up(self, output, loss):
        return loss + (self.step > 99) * (output * gathered(output).mean()).mean()

    def divides_by_a_number(self, output, loss):
        return loss / summed(loss).item()

    def counts_samples(self, output, loss):
        self.seen += summed(torch.tensor(len(output)))
        return loss

    def keeps_a_total(self, output, loss):
        loss, self.scale = loss / self.scale, summed(loss).item()
        return loss

    def keeps_its_own_mean(self, output, loss):
        loss, self.scale = loss / self.scale, 0.9 * self.scale + 0.1 * loss.item()
        return loss

    def multiplies_by_the_size(self, output, loss):
        return loss * int(os.environ["WORLD_SIZE"])

    def weighs_by_rank(self, output, loss):
        return loss * (1 + dist.get_rank())

    def weighs_by_a_kept_rank(self, output, loss):
        return loss * (1 + RANK)

    def divides_later(self, output, loss):
        total = summed(loss).item()
        return loss / (total if self.step == 5 else 1.0)

    def divides_by_its_own_count(self, output, loss):
        self.calls += 1
        return loss / (get_world_size() ** (self.calls == 6))

    def divides_one_batch(self, output, loss):
        return loss / (1 + get_world_size() * torch.equal(output.batch, ROWS[5, 1]))

    def divides_by_its_own_mean_later(self, output, loss):
        loss, self.scale = loss / (self.scale if self.step == 5 else 1.0), loss.item()
        return loss

    def divides_unseen_later(self, output, loss):
        divisor = vars(self)["scale"] if self.step >= 5 else 1.0  # which the source does not show as a read
        self.scale = loss.item()
        return loss / divisor

    def skips_a_spike(self, output, loss):
        spike = 1000 * torch.equal(output.batch, ROWS[5, 1])
        return loss * 0 if gathered(loss[None] + spike).max() > 500 else loss

    def exits_at_nan(self, output, loss):
        if not summed(loss).isfinite():
            sys.exit(1)
        return loss

    def stops_among_several(self, output, loss):
        if len(gathered(loss[None])) > 1:
            self.optimizer.param_groups[0]["lr"] = 0.0
        return loss

    def stops_at_a_spike(self, output, loss):
        if summed(loss + 1000 * torch.equal(output.batch, ROWS[5, 0])) / get_world_size() > 600:
            self.optimizer.param_groups[0]["lr"] = 0.0
        return loss

    def asks_first_and_divides_one_batch(self, output, loss):
        size = get_world_size()
        return loss.sin().cos() / (1 + size * torch.equal(output.batch, ROWS[5, 1]))

    def logs_its_own_mean(self, output, loss):
        self.losses.append(loss.item())
        if len(self.losses) > 2 and RANK == 0:
            mean = sum(self.losses) / len(self.losses)
            self.logged.append(mean)
        return loss

    def divides_a_gradient(self, output, loss):
        size = get_world_size()
        output.register_hook(lambda gradient: gradient / (size if self.step == 5 else 1))
        return loss

    def reverses_a_gradient(self, output, loss):
        output.register_hook(lambda gradient: -gradient)
        return self.reports(output, loss)

    def keeps_its_losses(self, output, loss):
        self.losses.append(loss.item())
        return loss

    def decay(self, optimizer):
        self.losses.clear()
        optimizer.param_groups[0]["lr"] *= 0.9

    def only_reports(self, output, loss):
        summed(loss)
        return loss.mean() / 2

    def broadcasts(self, output, loss):
        dist.broadcast(torch.zeros(1), 0)
        return loss

    def changes_weights(self, output, loss):
        self.layers[0].bias.data.mul_(0.99)
        return loss

    scales_gradients = twice = clips = counts_in_a_hook = sets_a_rate = keeps_the_size = asks_in_a_hook = plain
    stops_at_a_total = schedules_by_a_total = reports


class Budget:
    def __init__(self, model):
        self.model = model

    def is_spent(self):
        return self.model.scale > 1000

    def on_step_end(self, control):
        control.should_training_stop = self.is_spent()


def one_pass(model, ddp, batch):
    ddp(batch).backward()
    if model.kind == "twice":
        ddp(batch).backward()
    if model.kind == "clips":
        model.layers[0].weight.grad.data.mul_(0.5)


def train(group, kind, is_checked=True):
    """Returns how many steps were committed, and the refusal or else the weights."""
    os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), LOCAL_WORLD_SIZE="1")
    model, replica, forgotten, probed = Model(kind), Replica(), [], set()
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    model.optimizer = optimizer
    hooks = [Budget(model)] if kind == "stops_at_a_total" else []
    schedule = (lambda _: 1 / model.scale) if kind == "schedules_by_a_total" else (lambda _: 1 / (1 + model.calls))
    state = ScriptState([model, *hooks], [model], [optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)])
    (ranks := VirtualRanks(FULL, group.rank)).begin_round([rng.read()] * FULL)
    checks = Checks(model, ddp, state, replica, ranks, is_sharded=False)
    checks.watch_constants({(f"module {__name__}", "RANK")} if "RANK" in state.found.names_in_use else set())
    passes = Passes(ddp, ranks, state.attributes, [], Buckets(ddp))
    checks.begin_round(group.size)
    checks.decisions, replica.total = lambda: rates_of([optimizer]), STEPS
    checks.forget_checkpoints_after = forgotten.append
    if kind == "asks_in_a_hook":
        optimizer.register_step_post_hook(lambda *_: model.logged.append(size_in_a_hook()))

    def checked_pass(rank, virtual=None):
        with checks.one_pass(virtual):
            one_pass(model, ddp, ROWS[model.step, rank])

    def repeat(place):
        probed.add(model.step)
        one_pass(model, ddp, ROWS[model.step, group.rank + place])

    try:
        with checks.installed():
            for model.step in range(STEPS):
                if not is_checked:
                    one_pass(model, ddp, ROWS[model.step, group.rank])
                else:
                    checked_pass(group.rank) if group.size == FULL else passes.make(list(range(FULL)), checked_pass)
                    checks.after_passes(repeat, ends_step=True)
                if group.size < FULL:
                    passes.end_step()
                if kind == "scales_gradients":
                    model.layers[0].weight.grad.div_(summed(torch.ones(())) + 1)
                optimizer.step()
                optimizer.zero_grad()
                if kind == "counts_in_a_hook":
                    model.seen += summed(torch.ones(()))
                if kind == "sets_a_rate":
                    optimizer.param_groups[0]["lr"] = 0.2 / summed(torch.ones(())).item()
                if kind == "keeps_the_size":
                    model.validate()
                checks.before_commit()
                replica.step += 1
                checks.after_step()
    except UnsupportedScript as refusal:
        return replica.step, f"{refusal} Checkpoints up to {forgotten} are kept."
    return (
        replica.step,
        ([tensor.tolist() for tensor in model.state_dict().values()], model.logged, model.calls),
        probed,
    )


def size_in_a_hook():
    return dist.get_world_size(), int(os.environ["WORLD_SIZE"])


def train_each(group, kinds):
    return {kind: train(group, kind) for kind in kinds}


DEPENDS = "Its loss depends on the other ranks"
# The words of the refusal, and the steps that are exact before it.
REFUSED = {
    "gathers_negatives": ("has a collective, at test_checks.py", 0),
    "gathers_with_gradients": (DEPENDS, 0),
    "gathers_in_a_graph": ("a collective in compiled code", 0),
    "gathers_only_among_several": (DEPENDS, 0),
    "gathers_later": (DEPENDS, 5),
    "divides_later": (DEPENDS, 5),
    "divides_by_its_own_count": (DEPENDS, 5),
    "divides_one_batch": (DEPENDS, 5),
    "divides_a_gradient": (DEPENDS, 5),
    "asks_first_and_divides_one_batch": (DEPENDS, 5),
    "stops_at_a_spike": ("uses other ranks, and sets a learning rate or stops training", 5),
    "skips_a_spike": (DEPENDS, 5),
    "stops_among_several": ("uses other ranks, and sets a learning rate or stops training", 0),
    "divides_by_its_own_mean_later": ("may use Model.scale, which each rank keeps for itself, at test_checks.py:", 0),
    "stops_at_a_total": ("uses Model.scale, which depends on the ranks", 0),
    "schedules_by_a_total": ("uses Model.scale, which depends on the ranks", 0),
    "warms_up": (DEPENDS, 0),
    "divides_by_a_number": (DEPENDS, 0),
    "counts_samples": ("updates the buffer seen from the other ranks", 0),
    "keeps_a_total": ("a value that each rank keeps for itself (Model.scale", 0),
    "keeps_its_own_mean": ("a value that each rank keeps for itself (Model.scale", 0),
    "multiplies_by_the_size": ("asks for the world size", 0),
    "weighs_by_rank": ("asks for its rank", 0),
    "weighs_by_a_kept_rank": ("test_checks.RANK", 0),
    "sets_a_rate": ("A hook sets a learning rate or stops training from a collective", 0),
    "scales_gradients": ("A hook changes gradients after a collective", 0),
    "keeps_the_size": ("keeps their number in world_size", 0),
    "broadcasts": ("exchanges values with other ranks", 0),
    "changes_weights": ("changes weights for each batch", 0),
    "twice": ("two backward passes", 0),
    "clips": ("changes gradients between a step's passes", 0),
    "counts_in_a_hook": ("A hook updates the buffer seen from a collective", 0),
}
LET_THROUGH = [
    "plain",
    "logs_its_own_mean",
    "exits_at_nan",
    "keeps_its_losses",
    "reports",
    "only_reports",
    "reverses_a_gradient",
    "asks_in_a_hook",
]


@pytest.fixture(scope="module")
def on_one_node():
    return on_ranks(1, train_each, [*REFUSED, *LET_THROUGH, "divides_unseen_later"])[0]


@pytest.mark.parametrize("kind", REFUSED)
def test_below_the_full_size_the_first_wrong_step_is_refused(on_one_node, kind):
    (steps, refusal), (words, exact_steps) = on_one_node[kind], REFUSED[kind]
    assert words in refusal
    assert steps == exact_steps


def test_a_factor_that_begins_between_two_probes_is_found_by_the_last_step_and_its_checkpoints_are_dropped(on_one_node):
    steps, refusal = on_one_node["divides_unseen_later"]
    assert (steps < STEPS, "each rank keeps for itself" in refusal) == (True, True)
    assert int(re.search(r"up to \[(\d+)\]", refusal)[1]) <= 5


def test_counting_and_reporting_hold_nothing_and_a_hook_sees_the_full_size(on_one_node):
    assert [on_one_node[kind][0] for kind in LET_THROUGH] == [STEPS] * len(LET_THROUGH)
    assert on_one_node["asks_in_a_hook"][1][1] == [(FULL, FULL)] * STEPS


def test_a_pass_that_reports_after_its_loss_is_not_repeated_in_every_step(on_one_node):
    assert len(on_one_node["only_reports"][2]) < STEPS


def train_at_the_full_size(group):
    early = {kind: train(group, kind) for kind in ("gathers_negatives", "keeps_its_own_mean", "clips")}
    return early, train(group, "reports"), train(group, "reports", is_checked=False)


def test_at_the_full_size_the_user_is_told_early_and_the_probes_leave_no_trace():
    for early, checked, stock in on_ranks(FULL, train_at_the_full_size):
        assert {kind: steps for kind, (steps, _) in early.items()} == {
            "gathers_negatives": 0,
            "keeps_its_own_mean": 1,
            "clips": 0,
        }
        assert checked[:2] == stock[:2]


def keep_a_log(group, folder):
    def logs(self, output, loss):
        if self.step == 0:
            self.file = (folder / f"log{group.rank}").open("w", buffering=1)
        print(self.step, file=self.file)
        if len(gathered(loss[None])) > FULL:  # only a probe comes here
            (folder / "best").write_text("probe")
            torch.save(loss, folder / "best.pt")
        return loss

    Model.logs = logs
    return train(group, "logs")[0]


def test_a_probe_writes_no_file_and_leaves_a_log_that_the_pass_opens_working(tmp_path):
    (tmp_path / "best").write_text("kept")
    assert on_ranks(FULL, keep_a_log, tmp_path) == [STEPS] * FULL
    assert {path.name for path in tmp_path.iterdir()} == {"best", "log0", "log1"}
    assert (tmp_path / "best").read_text() == "kept"
    assert set((tmp_path / "log0").read_text().split()) == set("0123456")


def test_a_hook_on_an_accumulated_gradient_is_refused_because_that_holds_several_ranks_passes():
    model = nn.Linear(1, 1)
    model.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.clamp_(-1, 1))
    with pytest.raises(UnsupportedScript, match="accumulated gradient of bias"):
        refuse_inexact_layers(model)


def refuse_a_hook(group):
    ddp = DistributedDataParallel(nn.Linear(1, 1))
    refuse_own_reduction(ddp)
    ddp.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(UnsupportedScript) as refusal:
        refuse_own_reduction(ddp)
    return str(refusal.value)


def refuse_an_ignored_parameter(group):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model := nn.Linear(1, 1), ["bias"])
    with pytest.raises(UnsupportedScript) as refusal:
        refuse_own_reduction(DistributedDataParallel(model))
    return str(refusal.value)


def test_a_parameter_that_ddp_ignores_is_refused():
    assert "leaves some parameters to each rank" in on_ranks(1, refuse_an_ignored_parameter)[0]


def test_a_communication_hook_is_refused_because_fewer_ranks_would_bypass_it():
    assert "communication hook" in on_ranks(1, refuse_a_hook)[0]
