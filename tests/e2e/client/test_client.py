"""From a folder or a program to a finished job, with the client."""

import random
import re
import subprocess
import sys
import zipfile

import elasticjob
from elasticjob.controller.kube.client import path
from tests.support.api import ROOT

TRAIN = """
import json, os, subprocess, time
import torch, torch.distributed as dist
import elasticjob, wheeled
from réseau.model import build

settings = json.load(open("conf/mes réglages.json"))
facts = subprocess.check_output("./tools/greet.sh", text=True).strip(), wheeled.ANSWER, sorted(os.listdir())
model = build(settings["width"])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
state = elasticjob.State(model=model, optimizer=optimizer)

@elasticjob.run
def train(state):
    ddp, first = torch.nn.parallel.DistributedDataParallel(model), state.step
    while dist.get_world_size() == 1 or state.step < first + 5:
        optimizer.zero_grad()
        ddp(torch.ones(1, 3)).square().sum().backward()
        optimizer.step()
        state.commit()
        time.sleep(0.05)
    print("found", settings, *facts, os.path.getsize("table.bin"), first > 0)

train(state)
"""


def make_project(folder):
    files = {
        "mon script.py": TRAIN,
        "réseau/__init__.py": "",
        "réseau/model.py": "import torch\nbuild = lambda width: torch.nn.Linear(3, width)",
        "conf/mes réglages.json": '{"width": 2}',
        "tools/greet.sh": "#!/bin/sh\necho hello",
        "requirements.txt": "--no-index\n./tools/wheeled-1-py3-none-any.whl\n",
        ".gitignore": "*.log",
        "old.log": "",
        ".env": "TOKEN=1",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "tools/greet.sh").chmod(0o755)
    (folder / "table.bin").write_bytes(random.Random(0).randbytes(2_500_000))  # for three Secrets
    with zipfile.ZipFile(folder / "tools/wheeled-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("wheeled.py", "ANSWER = 42")
        about = "Metadata-Version: 2.1\nName: wheeled\nVersion: 1\nRequires-Dist: torch\n"
        wheel.writestr("wheeled-1.dist-info/METADATA", about)
        wheel.writestr("wheeled-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("wheeled-1.dist-info/RECORD", "")
    return folder


def test_a_folder_trains_through_a_resize_and_a_later_pod_gets_the_same_snapshot(cluster, tmp_path):
    folder, client = (
        make_project(tmp_path / "mon été"),
        elasticjob.Client(cluster.namespace, kubeconfig=cluster.api.kubeconfig),
    )
    run = elasticjob.Run(
        image=cluster.trainer_image,
        nodes=1,
        dir=folder,
        requirements=folder / "requirements.txt",
        args=["mon script.py"],
    )
    client.create("job", run)
    client.wait("job", lambda job: job.status.progress and job.status.progress.step, timeout=180)
    (folder / "conf/mes réglages.json").write_text('{"width": 9}')
    cluster.api.patch(path("elasticjobs", cluster.namespace, "job"), {"spec": {"maxNodes": 2}})

    job = client.wait("job", timeout=180)
    listing = ["conf", "mon script.py", "requirements.txt", "réseau", "table.bin", "tools"]
    found = [line.text for line in client.logs("job") if line.text.startswith("found")]
    assert found == [f"found {{'width': 2}} hello 42 {listing} 2500000 True"] * 2
    assert [entry.nodes for entry in job.status.history] == [1, 2]


def test_a_requirement_that_cannot_be_installed_is_named_in_the_status(cluster, tmp_path):
    (requirements := tmp_path / "requirements.txt").write_text("--no-index\nabsent-package\n")
    client = elasticjob.Client(cluster.namespace, kubeconfig=cluster.api.kubeconfig)
    client.create("job", elasticjob.Run(image=cluster.trainer_image, nodes=1, requirements=requirements, args=["t.py"]))
    job = client.wait("job", lambda job: job.status.last_failure, timeout=120)
    assert "No matching distribution found for absent-package" in job.status.last_failure.message


def test_the_sweep_reports_each_job(cluster):
    words = [cluster.trainer_image, "-n", cluster.namespace, "--rates", "0.02"]
    output = subprocess.check_output([sys.executable, ROOT / "examples/sweep/sweep.py", *words], text=True)
    assert float(re.fullmatch(r"rate 0.02: loss (\S+)\n", output)[1]) < 0.5
    assert elasticjob.Client(cluster.namespace).list() == []
