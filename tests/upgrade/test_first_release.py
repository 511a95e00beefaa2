"""What the first release stored still opens under this tree."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import operators, servers
from tests.support.api import ROOT, Job, manifest

JOBS = Path(__file__).with_name("scripts") / "first_release_jobs.py"
LASTING = ("round", "failures", "evictions", "lastFailure", "progress", "startTime", "completionTime")


def store(api, body):
    """Creates a job with its status, and checks that this tree's CRD keeps all of that."""
    job = Job(api, api.create_namespace(), manifest() | {"spec": body["spec"]})
    api.send("PUT", f"{job.path}/status?fieldValidation=Strict", api.get(job.path) | {"status": body["status"]})
    assert job.status == body["status"]
    return job


def test_its_jobs_keep_their_past_and_those_that_have_not_ended_get_pods(first_release, tmp_path):
    env = os.environ | {"PYTHONPATH": f"{first_release}/operator:{first_release}"}
    bodies = json.loads(subprocess.check_output([sys.executable, JOBS], env=env))
    assert [body["status"]["state"] for body in bodies.values()] == ["Running", "Suspended", "Succeeded", "Suspended"]
    with servers.control_plane(tmp_path) as api:
        jobs = [(name, store(api, body), body["status"]) for name, body in bodies.items()]
        with operators.running(api.kubeconfig, tmp_path):
            for kind, job, stored in jobs:
                job.edit(suspend=False, replicas=3)
                job.until(lambda job=job: job.status.get("observedGeneration") == 2, "the operator")
                if kind == "succeeded":
                    assert job.status["state"] == "Succeeded"
                elif kind == "torchrun":  # its workers wait for etcd's address, and there is no node to give one
                    job.until(lambda job=job: job.children("pods"), "its etcd")
                else:
                    job.until_it_has_pods(3)
                status, ended = job.status, [entry for entry in stored["history"] if "verdict" in entry]
                assert [status.get(name) for name in LASTING] == [stored.get(name) for name in LASTING]
                assert status["history"][: len(ended)] == ended


def test_the_checkpoint_that_the_unit_tests_open_is_its_own(first_release):
    theirs = first_release / "tests/unit/checkpoint-v1.pt"
    assert (ROOT / "tests/unit/training/checkpoint-v1.pt").read_bytes() == theirs.read_bytes()
