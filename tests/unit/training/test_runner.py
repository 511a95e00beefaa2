"""The library in one process, as under plain `python`: checkpoints, and what it refuses."""

import logging
import shutil
import threading
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import elasticjob
from elasticjob.training import runner
from elasticjob.training.errors import SettingsChanged
from elasticjob.training.storage import folder as folder_module

DATASET = [(torch.tensor([i / 10, 1.0]), torch.tensor([i / 5])) for i in range(10)]


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(runner, "_has_run", False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


class Script:
    def __init__(self, folder=None, epochs=2, batch=4, micro=None, **extra):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "seen": []}
        self.state = elasticjob.State(checkpoint_dir=folder, **parts | extra)
        self.sampler = elasticjob.Sampler(
            self.state, 10, global_batch_size=batch, epochs=epochs, micro_batch_size=micro
        )

    def train(self, before_step=lambda state: None, commit=elasticjob.State.commit):
        @elasticjob.run
        def train(state):
            ddp = DistributedDataParallel(self.model)
            for x, y in DataLoader(DATASET, batch_sampler=self.sampler):
                self.optimizer.zero_grad()
                state.seen.append(len(x))
                (nn.functional.mse_loss(ddp(x), y) * self.sampler.loss_weight).backward()
                before_step(state)
                self.optimizer.step()
                self.scheduler.step()
                commit(state)

        train(self.state)
        return self

    def assert_same_as(self, other):
        ours, theirs = (script.state._replica.export() for script in (self, other))
        torch.testing.assert_close(ours | {"generators": 0}, theirs | {"generators": 0})


def fail_at(step):
    def fail(state):
        if state.step == step:
            raise KeyError("bad batch")

    return fail


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".record")


def test_an_error_passes_through_and_the_last_commit_is_saved_without_the_broken_step(tmp_path):
    with pytest.raises(KeyError, match="bad batch"):
        Script(tmp_path).train(fail_at(4))
    assert names(tmp_path) == ["step-000000000.pt", "step-000000004.pt"]
    resumed = Script(tmp_path).train()
    resumed.assert_same_as(Script().train())
    assert (resumed.state.step, resumed.state.seen) == (6, [4, 4, 2] * 2)
    assert names(tmp_path) == ["step-000000004.pt", "step-000000006.pt"]


def test_a_dirty_state_is_not_saved(tmp_path):
    with pytest.raises(KeyError):
        Script(tmp_path).train(commit=lambda state: (fail_at(2)(state), state.commit()))
    assert names(tmp_path) == ["step-000000000.pt"]


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(tmp_path, monkeypatch):
    disk_is_free, save, seen = threading.Event(), torch.save, {}

    def slow_save(tree, file):
        if threading.current_thread() is not threading.main_thread():
            assert disk_is_free.wait(60)
        save(tree, file)

    def observe(state):
        seen[state.step] = state.model[0].weight.detach().clone()
        if state.step == 5:
            found = [name for name in names(tmp_path) if not name.endswith("partial")]
            disk_is_free.set()
            assert found == ["step-000000000.pt", "step-000000001.claim"]

    monkeypatch.setattr(torch, "save", slow_save)
    Script(tmp_path, checkpoint_interval=0, keep_checkpoints=9).train(observe)
    saved = torch.load(tmp_path / "step-000000001.pt", weights_only=True)
    assert torch.equal(saved["objects"]["model"]["0.weight"], seen[1])
    assert saved["values"] == {"seen": [4]}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:200] + bytes(50) + data[250:]],
    ids=["empty", "cut short", "a hole"],
)
def test_a_torn_checkpoint_is_skipped_with_a_warning(tmp_path, caplog, damage):
    Script(tmp_path, epochs=1).train()
    Script(tmp_path).train()
    newest = tmp_path / "step-000000006.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    with caplog.at_level(logging.WARNING):
        resumed = Script(tmp_path).train()
    assert f"Skipping the torn checkpoint {newest}" in caplog.text
    assert "Resuming from" in caplog.text
    resumed.assert_same_as(Script().train())


def test_with_only_torn_checkpoints_the_state_is_lost(tmp_path):
    (tmp_path / "step-000000003.pt").write_bytes(b"PK")
    for _ in range(2):
        with pytest.raises(elasticjob.StateLost, match="is torn"):
            Script(tmp_path).train()


def test_a_dead_writers_claim_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "_WRITER_TIMEOUT", 0.1)
    for name in ("step-000000000.claim", "step-000000000.0a.partial", "notes.txt"):
        (tmp_path / name).touch()
    Script(tmp_path).train()
    assert names(tmp_path) == ["notes.txt", "step-000000000.pt", "step-000000006.pt"]


def test_a_checkpoint_of_version_1_opens_whole(tmp_path):
    stored = torch.load(shutil.copy(Path(__file__).with_name("checkpoint-v1.pt"), tmp_path / "step-000000003.pt"))

    def commit_with_the_stored_numbers(state):
        """Adam magnifies the rounding of a bias before BatchNorm, and that differs with the number of threads."""
        if state.step == 2:
            state.model.load_state_dict(stored["objects"]["model"])
            state.optimizer.load_state_dict(stored["objects"]["optimizer"])
        state.commit()

    resumed, entered = Script(tmp_path), []
    resumed.train(lambda state: entered.append(state.step))
    resumed.assert_same_as(Script().train(commit=commit_with_the_stored_numbers))
    assert entered == [3, 4, 5]


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [({"version": 2}, "format version 2"), ({"version": 1, "values": Fraction(1, 2)}, "Weights only load failed")],
)
def test_a_newer_or_unsafe_checkpoint_is_refused_and_kept(tmp_path, contents, complaint):
    torch.save(contents, tmp_path / "step-000000003.pt")
    with pytest.raises(Exception, match=complaint):
        Script(tmp_path).train()
    assert names(tmp_path) == ["step-000000003.pt"]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"batch": 5}, r"global_batch_size=5.*took its 6 steps with.*global_batch_size=4"),
        ({"average": nn.Linear(1, 1)}, r"The State has \['average', "),
    ],
)
def test_a_script_that_does_not_match_its_checkpoint_is_refused(tmp_path, changes, complaint):
    Script(tmp_path).train()
    with pytest.raises(SettingsChanged if "batch" in changes else ValueError, match=complaint):
        Script(tmp_path, **changes).train()


def init_first(script):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    script.train()


@pytest.mark.parametrize(
    ("options", "misuse", "complaint"),
    [
        ({}, lambda s: s.train(commit=lambda state: None), "stepped twice with no state.commit"),
        ({"epochs": 1, "batch": 10}, lambda s: s.train(commit=lambda state: None), "returned after optimizer.step"),
        ({}, lambda s: s.train(lambda state: state.commit()), "more often than the Sampler has steps"),
        ({}, lambda s: s.state.commit(), "outside the function"),
        ({"optimizer": None}, Script.train, "Adam changes the model, but is not in the State"),
        ({"micro": 2}, Script.train, "loop over sampler.steps"),
        ({}, lambda s: s.train(lambda state: setattr(state, "late", nn.ReLU())), "must be set before training"),
        ({"ratio": Fraction(1, 2)}, Script.train, "state.ratio can't go into a checkpoint"),
        ({}, lambda s: setattr(s.state, "step", 3), "'step' is the State's own"),
        ({}, lambda s: elasticjob.Sampler(s.state, 1, global_batch_size=1), "takes one Sampler"),
        ({}, lambda s: elasticjob.run(print)(s.model), "takes an elasticjob.State first"),
        ({}, init_first, "Remove init_process_group"),
    ],
)
def test_misuse_is_named(tmp_path, options, misuse, complaint):
    with pytest.raises(Exception, match=complaint):
        misuse(Script(tmp_path, **options))


def test_sharded_state_is_refused_also_when_it_is_sharded_later():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    script = Script()
    with pytest.raises(TypeError, match=r"model is sharded.*state.attach"):
        script.train(lambda state: fully_shard(state.model[2]))
    with pytest.raises(TypeError, match="optimizer is sharded"):
        elasticjob.State(optimizer=ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.Adam))
