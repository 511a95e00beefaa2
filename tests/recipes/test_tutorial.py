"""Runs the tutorial's commands as they stand, on the local cluster."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.api import ROOT

# The first installs the command and the frameworks, which the tests' own environment has.
_, *BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


@pytest.mark.timeout(1200)
def test_a_plain_trainer_script_goes_from_a_rehearsal_to_the_saved_model(cluster, tmp_path):
    volume = Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"]))
    cluster.claim("checkpoints", volume)
    # The cluster reaches no package index, so the volume stands in for one.
    pins = ROOT / "requirements/recipes.txt"
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--dest", volume / "wheels", "-r", pins]
    subprocess.run(download, env=os.environ | {"RES_OPTIONS": ""}, check=True)
    project = shutil.copytree(ROOT / "examples/huggingface", tmp_path / "examples/huggingface")
    with (project / "requirements.txt").open("a") as requirements:
        requirements.write("--no-index\n--find-links /checkpoints/wheels\n")
    kubeconfig = shutil.copy(cluster.api.kubeconfig, tmp_path / "kubeconfig")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.environ["FRAMEWORKS"],
        "KUBECONFIG": str(kubeconfig),
        "IMAGE": cluster.trainer_image,
        "COLUMNS": "200",
    }
    subprocess.run(
        ["kubectl", "config", "set-context", "--current", "--namespace", cluster.namespace], env=env, check=True
    )

    outputs = []
    for block in BLOCKS:
        done = subprocess.run(["bash", "-ec", block], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == ("exits with 1" in block), f"{block}\n{done.stdout}\n{done.stderr}"
        outputs.append(done.stdout)

    by_default, restarted, *on_the_cluster = outputs
    assert re.findall(r"^FAIL +(\w+)", restarted, re.MULTILINE) == ["Resuming", "Global"]
    assert "--resize-policy Auto" in restarted
    assert "the undisturbed run's, but for rounding" in by_default
    assert re.search(r"ScaledDown +\S+ +0\b", "".join(on_the_cluster)), "no step is lost"
    assert torch.load(tmp_path / "final.pt")["step"] == 300
