"""What `logs` says of a log that the kubelet has rotated. A script stands in for kubectl."""

import json
import os
from datetime import UTC, datetime

import pytest

from elasticjob.api.status import Worker, WorkerState
from elasticjob.client import logs
from elasticjob.client.kubectl import Kubectl
from tests.support.scene import make_job

KUBECTL = """#!/bin/sh
cd "${0%/*}"
case "$*" in
  "get pod "*) cat pod ;;
  get*) cat job ;;
  *--limit-bytes=64*) head -c 64 log ;;
  *--tail=1*) tail -n 1 log ;;
  *) cat log ;;
esac
"""
WHOLE = "2030-01-01T00:00:01.123456789Z first\n2030-01-01T00:09:00.000000000Z last\n"
ROTATED = "2030-01-01T00:00:20.123456789Z later\n2030-01-01T00:09:00.000000000Z last\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns the texts of the lines, and the warnings, of a pod that started at midnight."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def read(log, tail=-1, follow=False, state=WorkerState.JOINED, **spec):
        job, warnings = make_job(**spec), []
        job.status.workers = [Worker(name="worker-0", state=state)]
        job.status.completion_time = datetime.now(UTC) if follow else None
        trainer = {"name": "trainer", "state": {"running": {"startedAt": "2030-01-01T00:00:00Z"}}}
        pod = {"status": {"containerStatuses": [{"name": "sidecar", "state": {"waiting": {}}}, trainer]}}
        files = {"kubectl": KUBECTL, "job": json.dumps(job.to_json()), "pod": json.dumps(pod), "log": log}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        (tmp_path / "kubectl").chmod(0o755)
        items = (logs.follow if follow else logs.read)(Kubectl({}, warnings.append), "job", None, tail)
        return [item.text for item in items if isinstance(item, logs.LogLine)], warnings

    return read


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize(
    ("log", "lines", "what"),
    [("", [], "no line of its log"), (ROTATED, ["later", "last"], "its log only from 2030-01-01 00:00:20 UTC on")],
    ids=["nothing is left", "the end is left"],
)
def test_a_rotated_log_gives_what_is_left_and_a_note(read, log, lines, what, follow):
    found, (note,) = read(log, follow=follow)
    assert found == lines
    assert note.startswith(f"worker-0: the kubelet has {what}.")
    assert "the log was rotated" in note


def test_a_log_that_is_whole_has_no_note(read):
    assert read(WHOLE) == (["first", "last"], [])
    assert read(WHOLE, tail=1) == (["last"], [])
    assert read("", state=WorkerState.STARTING) == ([], [])
    assert read(ROTATED, launcher="Torchrun") == (["later", "last"], [])  # it is silent while it imports torch
