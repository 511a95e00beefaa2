"""The library's checkpoints belong to their job, and only whole ones count, whatever the storage does."""

import errno
import io
import os
import random
import shutil

import pytest
import torch
import torch.distributed as dist
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem

import elasticjob
from elasticjob.protocol import records
from elasticjob.training import runner
from elasticjob.training.errors import CannotResume, SettingsChanged
from elasticjob.training.settings import edits
from elasticjob.training.storage import lease, reports
from elasticjob.training.storage.backends import Mounted
from elasticjob.training.storage.folder import Folder
from elasticjob.training.storage.record import Record
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(runner, "_has_run", False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns the State of a new process of that job."""
    monkeypatch.setenv("ELASTICJOB_REPORTS", str(tmp_path / "worker"))
    monkeypatch.setattr(reports, "_notices", {})

    def begin(job, rate=1.0, place=tmp_path / "saved", **options):
        monkeypatch.setenv("ELASTICJOB_RUN_ID", f"{job}-run")
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        return elasticjob.State(model=model, optimizer=optimizer, writer="", checkpoint_dir=place, **options)

    return begin


@elasticjob.run
def train(state, steps):
    while state.step < steps:
        state.model.weight.grad = -torch.ones(1, 1)
        state.optimizer.step()
        state.commit()
    return state.model.weight.item()


def save(state, step):
    state._replica.step, state.writer = step, state._checkpoints.folder.owner
    state._checkpoints.save(state._replica)


def resume(state, after=-1, has_stepped=True):
    return state._checkpoints.restore(state._replica, after, has_stepped) and (state.writer, state.step)


@pytest.mark.parametrize("second", ["a", "b"])
def test_a_checkpoint_of_step_0_does_not_override_a_corrected_rate(start, second):
    train(start("a", rate=1.0), 0)
    assert train(start(second, rate=2.0), 3) == 6


def test_a_new_job_says_whose_checkpoint_it_resumes_from_and_leaves_that_jobs_alone(start, tmp_path):
    train(start("a"), 3)
    assert train(start("b", keep_checkpoints=1), 5) == 5
    notice = records.decode(records.Notice, (tmp_path / "worker.notice").read_bytes())
    assert (notice.kind, "step-000000003.pt, which the job a wrote" in notice.message) == ("foreign", True)
    assert records.decode(records.Checkpoint, (tmp_path / "worker.checkpoint").read_bytes()).step == 5
    assert train(start("a"), 0) == 3


@pytest.mark.parametrize("second", ["a", "b"])
def test_another_rate_is_refused_by_name_after_an_edit_or_in_another_job(start, monkeypatch, second):
    monkeypatch.setattr(edits, "read_program", lambda: {"the arguments": "first"})
    train(start("a"), 3)
    monkeypatch.setattr(edits, "read_program", lambda: {"the arguments": "edited" if second == "a" else "first"})
    with pytest.raises(SettingsChanged, match=r"lr is 2\.0, but was 1\.0"):
        train(start(second, rate=2.0), 5)
    assert train(start("a"), 5) == 5


def test_a_rate_that_follows_the_world_size_is_no_edit(start):
    train(start("a"), 3)
    assert train(start("a", rate=2.0), 5) == 5


def test_another_jobs_later_checkpoint_neither_stops_saving_nor_replaces_the_state(start):
    ours = start("a")
    save(start("b"), 60)
    save(ours, 10)
    assert (resume(ours, after=10), resume(start("a"))) == (None, ("a-run", 10))


def test_the_second_of_two_live_jobs_is_refused_but_not_one_that_follows_a_killed_job(start, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "_PATIENCE", 0.2)
    first = start("a")._checkpoints.lease
    first.hold()
    try:
        with monkeypatch.context() as patient:
            patient.setattr(lease, "_RENEWALS_TO_EXPIRE", 6000)
            until((tmp_path / "saved/.a-run.lease").exists, "the lease")
            with pytest.raises(CannotResume, match="The job a is running in"):
                train(start("b"), 1)
    finally:
        first.release()
    (tmp_path / "saved/.a-run.lease").touch()
    assert train(start("b"), 1) == 1
    assert not list(tmp_path.glob("saved/*.lease"))


class CommitsFailedUploads(MemoryFileSystem):
    """Publishes whatever has arrived when a file is closed, as adlfs does."""

    protocol, failures = "flaky", 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("flaky://", "/"))

    def _open(self, path, mode="rb", **options):
        if mode != "wb" or not (path.endswith(".pt") and self.failures):
            return super()._open(path, mode, **options)
        type(self).failures -= 1
        files = self

        class Upload(io.BytesIO):
            def write(self, data):
                if self.tell() > 100:
                    files.pipe_file(path, self.getvalue())
                    raise ConnectionError("503 ServerBusy")
                return super().write(data)

        return Upload()


def test_a_failed_upload_that_the_driver_publishes_does_not_count_as_saved(start, tmp_path, monkeypatch):
    register_implementation("flaky", CommitsFailedUploads, clobber=True)
    state = start("a", place=(url := f"flaky://{tmp_path.name}"))
    save(state, 100)
    monkeypatch.setattr(CommitsFailedUploads, "failures", 1)
    with pytest.raises(OSError, match="503"):
        save(state, 200)
    assert resume(start("a", place=url)) == ("a-run", 100)
    save(state, 200)
    assert resume(start("a", place=url)) == ("a-run", 200)


def test_a_listing_that_lags_prunes_no_checkpoint(tmp_path):
    class Lagging(Mounted):
        def listing(self, folder=""):
            return {name: sign for name, sign in super().listing(folder).items() if name.endswith(".sharded")}

    (newest := tmp_path / "step-000000100.sharded").mkdir()
    (newest / ".metadata").touch()
    Folder(Mounted(tmp_path), "a").add(Record(100, newest.name, "a"))
    Folder(Lagging(tmp_path), "a").prune(104, keep=1)
    assert Folder(Mounted(tmp_path), "a").has(100)


def test_a_mounted_bucket_that_cannot_rename_takes_checkpoints_and_puts_a_torn_one_aside(start, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.delenv("ELASTICJOB_REPORTS")
    train(start("a"), 3)
    train(start("a"), 5)
    (tmp_path / "saved/step-000000005.pt").write_bytes(b"PK")
    assert train(start("a"), 0) == 3
    assert (tmp_path / "saved/step-000000005.torn").exists()


@pytest.mark.parametrize("seed", range(20))
def test_saving_damaging_deleting_and_pruning_never_lose_the_last_whole_one_or_pick_another_jobs(start, tmp_path, seed):
    chance, steps, sound = random.Random(seed), {"a": 0, "b": 1}, {"a": [], "b": []}
    for _ in range(25):
        job, action = chance.choice("ab"), chance.choice(["save"] * 4 + ["flip", "cut", "delete", "crash", "resume"])
        path = tmp_path / f"saved/step-{chance.choice(sound[job] or [0]):09d}.pt"
        if action == "save":
            steps[job] += 2 * chance.randint(1, 3)  # the two never save the same step
            save(start(job), steps[job])
            assert len(list(tmp_path.glob(f"saved/*.{job}-run.record"))) <= 2
            sound[job] = [*(step for step in sound[job] if (path.parent / f"step-{step:09d}.pt").exists()), steps[job]]
        elif action == "resume" and sound[job]:
            assert resume(start(job)) == (f"{job}-run", sound[job][-1])
        elif action == "crash" and sound[job]:  # a writer was killed before its record
            shutil.copy(path, path.with_name(f"step-{steps[job] + 2:09d}.pt"))
        elif sound[job] and action != "resume":
            data = bytearray(path.read_bytes())
            data[chance.randrange(len(data))] ^= 1
            path.unlink() if action == "delete" else path.write_bytes(data if action == "flip" else data[:-1])
            sound[job].remove(int(path.stem[5:]))
    for job in filter(sound.get, "ab"):
        assert resume(start(job)) == (f"{job}-run", sound[job][-1])
