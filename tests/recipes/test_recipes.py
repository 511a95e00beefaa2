"""Each recipe, as its manifest has it, through a shrink, a growth and the loss of a node."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
import yaml

from tests.e2e.cluster import disruptive
from tests.e2e.probe_job import ONE_TO_A_NODE
from tests.support.api import ROOT, Job
from tests.support.frameworks.same_run import run_stock

STEPS = 240


def submit(cluster, recipe, folder):
    """Folders of this machine stand in for the volume claim, and for an image with the frameworks."""
    objects = yaml.safe_load_all(cluster.api.kubectl("kustomize", ROOT / "examples" / recipe).stdout)
    code, body = sorted(objects, key=lambda item: item["kind"])
    pod = body["spec"]["template"]["spec"]
    pod["affinity"] = ONE_TO_A_NODE
    pod["volumes"][1] = {"name": "checkpoints", "hostPath": {"path": str(folder)}}
    pod["volumes"].append({"name": "frameworks", "hostPath": {"path": os.environ["FRAMEWORKS"]}})
    pod["containers"][0]["volumeMounts"].append({"name": "frameworks", "mountPath": "/frameworks", "readOnly": True})
    pod["containers"][0]["env"] = [{"name": "PYTHONPATH", "value": "/frameworks"}]
    cluster.api.kubectl("create", "-n", cluster.namespace, "-f", "-", stdin=json.dumps(code))
    return Job(cluster.api, cluster.namespace, body)


def leave_a_partial_checkpoint(recipe, folder):
    """With the highest number, as a lost node would. Lightning's one file is replaced atomically."""
    if name := {"huggingface": f"checkpoint-{STEPS - 1}", "fsdp": f"step-{STEPS - 1:09}"}.get(recipe):
        (folder / recipe / name).mkdir()
        (folder / recipe / name / "model.safetensors").write_text("cut short")


@disruptive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("recipe", ["huggingface", "lightning", "fsdp"])
def test_it_ends_at_the_right_step_with_the_weights_of_an_undisturbed_run(cluster, recipe, tmp_path):
    folder, log = Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"])), tmp_path / "log"
    job = submit(cluster, recipe, folder)
    follow = ["kubectl", "elasticjob", "logs", recipe, "-n", job.namespace, "--follow", "--rank=0"]
    following = subprocess.Popen(follow, stdout=cluster.undo.enter_context(log.open("w")))
    cluster.undo.callback(following.kill)

    def steps():
        """Each with the size of its round, which a framework's script is not shown."""
        _, *parts = re.split(r"elasticjob: Round \d+ \(\w+\): node \d+ of (\d+)", log.read_text())
        rounds = zip(parts[::2], parts[1::2], strict=True)
        return [(int(step), int(size)) for size, text in rounds for step in re.findall(r"^step (\d+)", text, re.M)]

    def until_some_steps_on(nodes):
        def done():
            assert not job.status.get("failures"), job.status["lastFailure"]["message"]
            return [ranks for _, ranks in steps()[-25:]] == [nodes] * 25

        job.until(done, f"steps on {nodes} nodes", 240)

    until_some_steps_on(3)
    for nodes in (2, 3):
        job.edit(replicas=nodes)
        until_some_steps_on(nodes)
    numbers = [step for step, _ in steps()]
    assert numbers == list(range(1, len(numbers) + 1)), "a planned change repeats no step"

    with cluster.cut(next(worker["nodeName"] for worker in job.status["workers"] if worker.get("rank") == 2)):
        leave_a_partial_checkpoint(recipe, folder)
        until_some_steps_on(2)
        job.until_condition("Succeeded", timeout=240)
    assert following.wait(60) == 0
    assert (steps()[-1], job.status["failures"], job.status["evictions"]) == ((STEPS, 2), 0, 1)

    run_stock(
        tmp_path, [ROOT / "examples" / recipe / "train.py", tmp_path], nodes=3, PYTHONPATH=os.environ["FRAMEWORKS"]
    )
    result, expected = torch.load(folder / recipe / "final.pt"), torch.load(tmp_path / "final.pt")
    assert result["step"] == STEPS
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)
