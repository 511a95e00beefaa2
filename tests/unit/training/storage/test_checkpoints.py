"""Folders that can't be used, and ranks that all want the same step saved."""

import errno
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import elasticjob
from elasticjob.training.storage import backends, folder


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("gs://bucket/run", "no driver for the checkpoint_dir gs://bucket/run: .*gcsfs"),
        ("s4://me:secret@bucket", "no driver for the checkpoint_dir s4://bucket: Protocol not known"),
        (Path("s3://bucket/run"), "Give a URL as a string"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_never_becomes_a_folder(url, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=complaint):
        elasticjob.State(checkpoint_dir=url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("in_background", [True, False])
def test_a_write_that_fails_is_explained_in_words_and_leaves_nothing_until_one_succeeds(tmp_path, in_background):
    state = elasticjob.State(checkpoint_dir=tmp_path, weight=torch.ones(1 << 20))
    saver, limits = state._checkpoints, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # as a full disk, it fails the write midway
    try:
        if in_background:
            saver.save_in_background(state._replica)
            saver.wait()
        else:
            with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
                saver.save(state._replica)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (saver.health.problem, saver.health.saved_step) == (f"Can't write to {tmp_path}: File too large.", None)
    assert list(tmp_path.iterdir()) == []
    saver.save(state._replica)
    assert (saver.health.problem, saver.health.saved_step) == ("", 0)


@pytest.mark.parametrize("first_writer", ["is slow", "is dead"])
def test_four_ranks_write_one_copy(tmp_path, monkeypatch, first_writer):
    flush, written = backends._flush, []

    def slow_flush(path):
        if path.suffix == ".partial" and ".local." not in path.name:
            written.append(path)
            threading.Event().wait(3 * folder._WRITER_TIMEOUT)  # the disk's own slowness
        flush(path)

    monkeypatch.setattr(folder, "_WRITER_TIMEOUT", 0.4)
    monkeypatch.setattr(backends, "_flush", slow_flush)
    if first_writer == "is dead":
        (tmp_path / "step-000000000.claim").touch()
    states = [elasticjob.State(checkpoint_dir=tmp_path, best=1) for _ in range(4)]
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda state: state._checkpoints.save(state._replica), states))
    assert len(written) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"step-000000000.pt", "step-000000000.local.record"}


def test_a_checkpoint_that_arrives_while_another_rank_prunes_is_kept(tmp_path):
    class Raced(backends.Mounted):
        def listing(self):
            found = super().listing()
            (tmp_path / folder.file_name(5, "pt")).touch()
            return found

    shared = folder.Folder(Raced(tmp_path), "job")
    shared.prune(saved=5, keep=1)
    assert shared.backend.exists(folder.file_name(5, "pt"))
