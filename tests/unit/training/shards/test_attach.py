"""Attached parts with no agent, as under stock torchrun: their checkpoints, and what is refused."""

import shutil
from contextlib import suppress
from itertools import count
from math import inf
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate

import elasticjob
from elasticjob.training.session import Session
from elasticjob.training.shards import copies, manager
from elasticjob.training.storage.backends import Mounted
from tests.support.ranks import on_ranks
from tests.support.sharded import script

EXACTLY = {"rtol": 0, "atol": 1e-9}
VERSION_1 = Path(__file__).parents[1] / "checkpoint-v1.pt"


def run(state, function):
    return Session(state._replica, state._checkpoints, None).run(function)


def train(group, folder, kind, steps, fails_at=None, optimizer=None):
    """With the kind "whole", nothing is attached. Returns the step that it began at, and the whole state."""

    def build():
        model, parts = script.build(kind)
        if optimizer:
            parts["optimizer"] = optimizer(script.trained(parts["model"]))
            parts["decay"] = [torch.optim.lr_scheduler.StepLR(parts["optimizer"], 2)]
        return model, parts

    built = build() if kind == "whole" else None
    state = elasticjob.State(checkpoint_dir=folder, best=[], **(built[1] if built else {}))
    stream = script.stream_of(state, max_steps=steps, tensor_parallel_size=2 if kind == "tp" else 1)

    def loop():
        (model, parts), began_at = built or build(), state.step
        if not built:
            state.attach(**parts)
        for batch in stream:
            if state.step == fails_at:
                raise KeyError("bad batch")
            (model(batch) * stream.loss_weight).backward()
            script.step(parts)
            state.best.append(state.step)
            state.commit()
        assert state.best == list(range(steps))
        return began_at, script.whole_state(parts)

    with suppress(KeyError):
        return run(state, loop)


def copy_slowly(group):
    """Returns the steps at which the shards are copied, if each copy takes two steps' time on rank 1."""
    state, clock, steps, begin = elasticjob.State(), [0], [], copies.Copies.begin

    def begin_slowly(*arguments):
        steps.append(state.step)
        clock[0] += 2 * group.rank
        return begin(*arguments)

    def loop():
        state.attach(model=nn.Identity())
        while state.step < 100:
            clock[0] += 1
            state.commit()

    copies.Copies.begin, manager.time = begin_slowly, SimpleNamespace(monotonic=lambda: clock[0])
    run(state, loop)
    return steps


def test_all_ranks_keep_to_the_lag_of_the_one_whose_copies_cost_most():
    assert on_ranks(2, copy_slowly) == [[0, 10, 20, 40, 80]] * 2


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".record")


def test_a_checkpoint_opens_at_any_size_and_with_any_sharding_or_none(tmp_path):
    runs = [("whole", 1), ("fsdp", 3), ("tp", 4), ("zero", 3), ("hsdp", 4), ("whole", 1)]
    for number, (kind, size) in enumerate(runs):
        began_at, result = on_ranks(size, train, tmp_path, kind, 5 * number + 5)[0]
        assert began_at == 5 * number, kind
        torch.testing.assert_close(result, script.undisturbed(5 * number + 5), **EXACTLY)
    assert names(tmp_path) == ["step-000000025.sharded", "step-000000030.pt"]


def train_with_cached_listings(group, folder, stale, patience):
    """The first `stale` listings of the final checkpoint lack the other ranks' files, as on NFS."""
    listing, calls = Mounted.listing, count()

    def cached(self, name=""):
        found = listing(self, name)
        if name == "step-000000002.sharded" and next(calls) < stale:
            return {file: mark for file, mark in found.items() if not file.endswith(f"-{1 - group.rank}.index")}
        return found

    Mounted.listing, manager._LISTING_PATIENCE = cached, patience
    try:
        train(group, folder, "fsdp", 2)
    except OSError as error:
        return str(error)


def test_the_final_checkpoint_is_completed_once_rank_0_sees_the_other_ranks_files(tmp_path):
    assert on_ranks(2, train_with_cached_listings, tmp_path, 4, 60) == [None, None]
    assert (tmp_path / "step-000000002.sharded/.metadata").exists()


def test_a_final_checkpoint_that_stays_incomplete_is_an_error(tmp_path):
    errors = on_ranks(2, train_with_cached_listings, tmp_path, inf, 1)
    assert errors == [f"The final checkpoint in {tmp_path} lacks some ranks' files."] * 2


class WithRowSums(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            sums = parameter.grad.square().sum(-1, keepdim=True).redistribute(placements=[Replicate()])
            total = self.state[parameter]["sums"] = self.state[parameter].get("sums", 1) + sums
            parameter -= (1e-3 * parameter.grad / total).redistribute(placements=parameter.placements)


def test_an_optimizer_whose_state_has_other_shapes_than_its_parameters(tmp_path):
    expected = on_ranks(2, train, tmp_path / "undisturbed", "fsdp", 6, None, WithRowSums)[0][1]
    on_ranks(3, train, tmp_path, "fsdp", 3, None, WithRowSums)
    began_at, result = on_ranks(2, train, tmp_path, "fsdp", 6, None, WithRowSums)[0]
    assert began_at == 3
    torch.testing.assert_close(result, expected, **EXACTLY)


def load_with_torch(group, checkpoint):
    _, parts = script.build("fsdp")
    weights, moments = get_state_dict(parts["model"], parts["optimizer"])
    dcp.load(saved := {"model": weights, "optimizer": moments, "step": 0}, checkpoint_id=checkpoint)
    set_state_dict(parts["model"], parts["optimizer"], model_state_dict=weights, optim_state_dict=moments)
    return saved["step"], script.whole_state(parts)


def test_an_error_saves_the_last_commit_and_torchs_own_tools_open_that(tmp_path):
    on_ranks(3, train, tmp_path, "fsdp", 9, 4)
    checkpoint, expected = tmp_path / "step-000000004.sharded", script.undisturbed(4)
    torch.testing.assert_close(on_ranks(2, load_with_torch, checkpoint)[0], (4, expected), **EXACTLY)
    dcp_to_torch_save(checkpoint, tmp_path / "whole")
    whole = torch.load(tmp_path / "whole")
    assert whole["best"] == [0, 1, 2, 3]
    torch.testing.assert_close(whole["model"], {n: t for n, t in expected.items() if "/" not in n}, **EXACTLY)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*-1-*.distcp", lambda path: path.write_bytes(path.read_bytes().replace(b"\xbf", b"\x3f"))),
        ("*-0-*.distcp", Path.unlink),
        ("elasticjob.pt", lambda path: path.write_bytes(path.read_bytes()[:-100])),
        (".metadata", Path.unlink),
    ],
    ids=["wrong bytes", "a missing piece", "a torn manifest", "unfinished"],
)
def test_a_damaged_checkpoint_is_skipped(tmp_path, pattern, damage):
    on_ranks(2, train, tmp_path, "fsdp", 2)
    on_ranks(2, train, tmp_path, "fsdp", 4)
    damage(max(tmp_path.glob(f"step-000000004.sharded/{pattern}"), key=lambda path: path.stat().st_size))
    began_at, result = on_ranks(2, train, tmp_path, "fsdp", 6)[0]
    assert began_at == 2
    torch.testing.assert_close(result, script.undisturbed(6), **EXACTLY)


def open_version_1(group, folder):
    state = elasticjob.State(checkpoint_dir=folder, seen=[])
    elasticjob.Sampler(state, 10, global_batch_size=4, epochs=2)

    def attach():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(fully_shard(model, mesh=init_device_mesh("cpu", (group.size,))).parameters())
        state.attach(model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))

    run(state, attach)
    tree = state._replica.export()
    tensors = {"model": tree["objects"]["model"], "moments": list(state.optimizer.state_dict()["state"].values())}
    whole = torch.utils._pytree.tree_map(lambda t: getattr(t, "full_tensor", t.clone)(), tensors)
    return whole, state.step, state.seen, state.scheduler.state_dict()


def assert_is_version_1(tensors, *rest):
    objects = (saved := torch.load(VERSION_1))["objects"]
    expected = {"model": objects["model"], "moments": list(objects["optimizer"]["state"].values())}
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert rest == (3, saved["values"]["seen"], objects["scheduler"])


def test_a_checkpoint_of_version_1_opens_whole_into_shards(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "step-000000003.pt")
    assert_is_version_1(*on_ranks(3, open_version_1, tmp_path)[2])


def test_a_sharded_checkpoint_of_version_1_opens_whole(tmp_path):
    """The three ranks of the test above wrote it."""
    shutil.copytree(VERSION_1.with_suffix(".sharded"), tmp_path / "step-000000003.sharded")
    assert_is_version_1(*on_ranks(2, open_version_1, tmp_path)[1])


class OnLocalShards(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["sum"] = parameter.to_local().detach().clone()


def misuses(rank):
    """By what is said of each."""

    def sharded(module=None):
        return fully_shard(module or nn.Linear(2, 2), mesh=init_device_mesh("cpu", (2,)))

    def steps(state, kind, names):
        model = sharded()
        parts = {"model": model, "optimizer": kind(model.parameters())}
        if names:
            state.attach(max_lag=1, **{name: parts[name] for name in names})
        parts["optimizer"].step()
        state.commit()

    def overlapping(state):
        model = nn.Linear(2, 2)
        state.attach(
            model=model,
            optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=1),
        )

    return {
        "called twice": lambda state: [state.attach(model=sharded()), state.attach(other=sharded())],
        "before its steps": lambda state: [state.commit(), state.attach(model=sharded())],
        "is in the State already": lambda state: state.attach(best=sharded()),
        "weight is a DTensor": lambda state: state.attach(weight=sharded().weight),
        "max_lag must be": lambda state: state.attach(model=sharded(), max_lag=0),
        "on the meta device": lambda state: state.attach(model=sharded(nn.Linear(2, 2, device="meta"))),
        "different tensors": lambda state: state.attach(model=nn.Linear(2, 2 + rank)),
        "Turn overlap_with_ddp off": overlapping,
        "in no module of the State": lambda state: steps(state, torch.optim.SGD, ["optimizer"]),
        "SGD is not in the State": lambda state: steps(state, torch.optim.SGD, ["model"]),
        "Pass it to state.attach": lambda state: steps(state, torch.optim.SGD, []),
        "keeps plain tensors": lambda state: steps(state, OnLocalShards, ["model", "optimizer"]),
        "tensor_parallel_size=2": lambda state: state.attach(**script.build("tp")[1]),
    }


def misuse(group, folder):
    unnamed = []
    for complaint, function in misuses(group.rank).items():
        state = elasticjob.State(best=1)
        script.stream_of(state)
        with pytest.raises((TypeError, ValueError, RuntimeError)) as raised:
            run(state, lambda state=state, function=function: function(state))
        unnamed += [(complaint, raised.value)] * (complaint not in str(raised.value))

    train(group, folder, "fsdp", 1)
    for function in (lambda state: state.commit(), lambda state: state.attach(model=script.build("fsdp")[1]["model"])):
        script.stream_of(state := elasticjob.State(checkpoint_dir=folder, best=[]))
        with pytest.raises(ValueError, match=r"The State has .*, but .* has \['decay\[0\]', 'model', 'optimizer'\]"):
            run(state, lambda state=state, function=function: function(state))

    state = elasticjob.State(checkpoint_dir=folder / "whole")
    run(state, state.commit)
    state = elasticjob.State(checkpoint_dir=folder / "whole")
    with pytest.raises(ValueError, match=r"has taken 1 steps without \['model'\]"):
        run(state, lambda: state.attach(model=nn.Linear(1, 1)))
    dist.barrier()
    return unnamed, names(folder)


def test_misuse_is_named_and_harms_no_checkpoint(tmp_path):
    assert on_ranks(2, misuse, tmp_path) == [([], ["step-000000000.pt", "step-000000001.sharded", "whole"])] * 2
