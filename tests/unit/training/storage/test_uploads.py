"""What is uploaded comes back whole, with the best checkpoints, and never replaces a newer best."""

import math
import os
import time
from pathlib import Path

import pytest

from elasticjob.agent.outputs import files_to_upload
from elasticjob.training.errors import Torn
from elasticjob.training.storage import uploads as module
from elasticjob.training.storage.backends import Mounted, Remote, part_size
from elasticjob.training.storage.uploads import Upload, Uploads


class Node:
    def __init__(self, folder):
        self.disk, self.bucket, self._clock = folder / "disk", folder / "bucket", 0
        self.disk.mkdir()
        self.uploads = Uploads(Remote(f"file://{self.bucket}"), lambda record: None)

    def write(self, name, text):
        self._clock += 1
        (self.disk / name).write_text(text)
        os.utime(self.disk / name, (self._clock, self._clock))

    def files(self, *names):
        return {str(self.disk / name): Mounted(self.disk).files(name) for name in names}

    def upload(self, step, name, best=(), **options):
        self.uploads.submit(Upload(step, self.files(*filter(None, [name])), best=self.files(*best), **options))
        self.uploads.wait()

    def contents(self):
        return {file.name: file.read_text() for file in self.disk.iterdir()}

    def after_its_loss(self):
        for file in self.disk.iterdir():
            file.unlink()
        self.uploads.download(self.uploads.newest(math.inf))
        return self.contents()


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_the_two_newest_and_the_best_are_kept_and_the_best_is_uploaded_once(node):
    node.write("best", "b")
    for step in range(1, 6):
        node.write("last", f"step {step}")
        node.upload(step, "last", ["best"])
    assert node.after_its_loss() == {"best": "b", "last": "step 5"}
    assert (len(list(node.bucket.rglob("best"))), len(list(node.bucket.glob("*.record")))) == (1, 3)


def test_a_second_save_of_one_step_keeps_the_best_that_the_first_has_uploaded(node):
    for name in ("best", "last"):
        node.write(name, name)
        node.upload(4, name, ["best"])
    assert node.after_its_loss() == {"best": "best", "last": "last"}


def test_a_newer_best_with_weights_alone_is_uploaded_and_is_never_replaced_by_the_older(node):
    node.write("best", "old")
    node.write("last", "l")
    node.upload(4, "last", ["best"])
    node.write("best", "new")
    node.uploads.download_best([str(node.disk / "best")])
    assert node.contents()["best"] == "new"
    node.upload(4, None, ["best"], node=None)
    assert node.after_its_loss() == {"best": "new", "last": "l"}


def test_a_best_that_has_just_been_deleted_does_not_cost_the_checkpoint(node):
    node.write("best", "b")
    node.write("last", "l")
    upload = Upload(4, node.files("last"), best=node.files("best"))
    (node.disk / "best").unlink()
    node.uploads.submit(upload)
    node.uploads.wait()
    assert node.after_its_loss() == {"last": "l"}


def test_a_damaged_copy_is_replaced_on_the_node_and_forgotten_in_the_bucket(node):
    for step in (1, 2):
        node.write("last", f"step {step}")
        node.upload(step, "last")
    (node.disk / "last").write_text("step ?")
    node.uploads.download(node.uploads.newest(math.inf))
    assert node.contents() == {"last": "step 2"}
    max(node.bucket.rglob("last")).write_text("step ?")
    with pytest.raises(Torn, match="checksum"):
        node.after_its_loss()
    assert node.after_its_loss() == {"last": "step 1"}


def test_a_checkpoint_in_parts_is_whole_once_every_node_has_uploaded_the_same_attempt(node):
    node.write("first", "0")
    node.write("second", "1")
    node.upload(4, "first", nodes=2, attempt="2")
    node.upload(4, "second", node=1, nodes=2, attempt="1")
    assert not node.uploads.newest(math.inf)
    node.upload(4, "second", node=1, nodes=2, attempt="2")
    assert node.after_its_loss() == {"first": "0", "second": "1"}


def test_an_upload_that_fails_shows_and_is_tried_again(node, monkeypatch):
    monkeypatch.setattr(module, "_RETRY_SECONDS", 0)
    problems, health = [], node.uploads.health
    health.on_change = lambda: (problems.append(health.problem), node.bucket.is_file() and node.bucket.unlink())
    node.bucket.touch()
    node.write("last", "l")
    node.upload(4, "last")
    assert (problems[0].startswith("Can't write to file://"), problems[-1]) == (True, "")
    assert node.after_its_loss() == {"last": "l"}


@pytest.mark.parametrize(("gibibytes", "mebibytes"), [(0, 8), (78, 8), (79, 16), (1000, 104)])
def test_parts_are_small_but_never_more_than_s3_allows(gibibytes, mebibytes):
    assert part_size(gibibytes << 30) == mebibytes << 20
    assert (gibibytes << 10) / mebibytes <= 10_000


def test_of_the_working_directory_only_what_the_job_has_written_or_downloaded_is_uploaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    started_at = Path("train.py").stat().st_ctime_ns + 1
    while time.time_ns() < started_at + 20_000_000:  # a file's clock is coarse
        pass
    for name in (".env", "final.pt", "best.ckpt"):
        Path(name).touch()
    os.utime("best.ckpt", (1, 1))
    assert set(files_to_upload({str(tmp_path): 0}, started_at).values()) == {"final.pt", "best.ckpt"}
