"""Runs the tutorial's commands as they stand, on the local cluster."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.e2e.cluster import HUB
from tests.support import servers
from tests.support.api import ROOT
from tests.support.processes import send_signal, with_arguments
from tests.support.sharded.s3 import BUCKET

# The first installs the command and the frameworks, which the tests' own environment has.
_, *BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


@pytest.mark.timeout(1200)
def test_a_plain_trainer_script_goes_from_a_rehearsal_to_the_saved_model(cluster, tmp_path):
    s3, _ = cluster.bucket()
    # The cluster reaches no package index, so a folder that is served on its network stands in for one.
    wheels, inside = tmp_path / "wheels", f"{ROOT}/hack/cluster exec {sys.executable}"
    pins = ROOT / "requirements/recipes.txt"
    download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--dest", wheels, "-r", pins]
    subprocess.run(download, env=os.environ | {"RES_OPTIONS": ""}, check=True)
    serve = [*inside.split(), "-m", "http.server", f"--bind={HUB}", f"--directory={wheels}", "18080"]
    cluster.undo.enter_context(servers.running(serve, tmp_path / "index.log"))
    cluster.undo.callback(lambda: send_signal(with_arguments("http.server", f"--directory={wheels}"), signal.SIGKILL))
    (python := tmp_path / "bin/python3").parent.mkdir()  # only that network reaches the bucket
    python.write_text(f'#!/bin/sh\nexec {inside} "$@"\n')
    python.chmod(0o755)
    project = shutil.copytree(ROOT / "examples/huggingface", tmp_path / "examples/huggingface")
    with (project / "requirements.txt").open("a") as requirements:
        requirements.write(f"--no-index\n--trusted-host {HUB}\n--find-links http://{HUB}:18080\n")
    kubeconfig = shutil.copy(cluster.api.kubeconfig, tmp_path / "kubeconfig")
    env = os.environ | {
        "PATH": f"{python.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.environ["FRAMEWORKS"],
        "KUBECONFIG": str(kubeconfig),
        "IMAGE": cluster.trainer_image,
        "COLUMNS": "200",
        "BUCKET": BUCKET,
        **s3.variables,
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
