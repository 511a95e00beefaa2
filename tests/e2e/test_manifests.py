"""What users write: the unusual works, and the wrong is named."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from elasticjob.controller.kube.client import path
from tests.e2e.cluster import WORKER_NODES, both_launchers
from tests.support import resizable
from tests.support.api import manifest

ALONE = {"minNodes": 1, "maxNodes": 1, "pod": {"affinity": {}}}
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}
SUM = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([1])
dist.all_reduce(total)
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
print(f"uid {os.getuid()} sum {total.item()}")
dist.destroy_process_group()
"""


def quota(cluster, namespace, hard):
    cluster.api.send("POST", path("resourcequotas", namespace), {"metadata": {"name": "quota"}, "spec": {"hard": hard}})


def test_each_broken_job_says_why_and_the_good_one_beside_them_succeeds(cluster):
    full, strict = cluster.new_namespace(), cluster.new_namespace(RESTRICTED)
    quota(cluster, full, {"pods": "1"})
    from_secret = {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "absent-env", "key": "token"}}}
    secret_volume = {"affinity": {}, "volumes": [{"name": "shared", "secret": {"secretName": "absent-volume"}}]}
    without_torch = {"command": ["python", "-S", "-c", "import torch"]}
    broken = [
        (cluster.run("image", container={"image": "localhost/absent:1"}, **ALONE), "localhost/absent:1"),
        (cluster.run("env", container={"env": [from_secret]}, **ALONE), 'secret "absent-env" not found'),
        (cluster.run("volume", minNodes=1, maxNodes=1, pod=secret_volume), 'secret "absent-volume" not found'),
        (cluster.run("quota", namespace=full, **ALONE), "exceeded quota"),
        (cluster.run("security", namespace=strict, **ALONE), "violates PodSecurity"),
        (cluster.run("invalid", container={"ports": [{"containerPort": 0}]}, **ALONE), "containerPort"),
        (cluster.run("no-torch", container=without_torch, launcher="Torchrun", **ALONE), "No module named 'torch'"),
    ]
    good = cluster.run("1.a-name-with-dots-that-starts-with-a-digit-and-is-63-char.long", **ALONE)
    for job, cause in broken:
        job.until(lambda job=job, cause=cause: cause in job.condition("Degraded").get("message", ""), cause)
        assert job.condition("Running")["status"] == "False"

    def versions():
        return [cluster.api.get(job.path)["metadata"]["resourceVersion"] for job, _ in broken[1:6]]

    bare = cluster.run("bare", container={"image": cluster.operator_image()}, **ALONE)
    assert "needs PyTorch" in bare.until_condition("Failed", reason="TorchMissing")["message"]

    good.until_training(1)
    before = versions()
    good.finish()
    assert versions() == before, "a stuck job is not written to"
    assert all(job.condition("Stalled")["status"] == "True" for job, _ in broken[:6])
    assert all(job.status["podsNamed"] == 1 for job, _ in broken[:6])


@pytest.mark.parametrize(
    ("cluster", "command"),
    [
        ("Torchrun", ["/usr/local/bin/torchrun", "{script}"]),
        ("Torchrun", ["bash", "-c", "cd /shared && python -m torch.distributed.run {script}; exit $?"]),
        ("Managed", ["python", "{script}"]),
        ("Managed", ["bash", "-c", "torchrun --standalone --nnodes=1 --rdzv-backend=c10d {script}; exit $?"]),
    ],
    ids=["absolute", "module in bash", "plain python", "its own flags"],
    indirect=["cluster"],
)
def test_every_spelling_of_the_launcher_makes_one_job(cluster, command):
    job = cluster.run(minNodes=2, maxNodes=2, command=command, gloo=True)
    job.order("finish")
    job.until_condition("Succeeded")
    steps = [step for pod in job.members() for step in job.steps(pod)]
    assert [(step.rank, step.world) for step in steps] == [(0, 2), (1, 2)]


@both_launchers
def test_pods_that_never_join_fail_the_job_even_if_they_exit_0(cluster):
    quick = cluster.run("quick", command=["true"], **ALONE)
    slow = cluster.run("slow", command=["sleep", "600"], failurePolicy={"joinTimeoutSeconds": 3}, **ALONE)
    assert "code 0 without joining" in quick.until_condition("Failed", reason="NeverJoined")["message"]
    assert "joinTimeoutSeconds" in slow.until_condition("Failed", reason="NeverJoined")["message"]


@both_launchers
def test_it_runs_under_restricted_pod_security_and_a_quota_with_no_dns(cluster):
    namespace = cluster.new_namespace(RESTRICTED)
    quota(
        cluster, namespace, {"requests.cpu": "2", "requests.memory": "4Gi", "limits.cpu": "8", "limits.memory": "8Gi"}
    )
    trainer = {
        "image": cluster.trainer_image,
        "command": ["torchrun", "--no-python", "python", "-c", SUM],
        "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"cpu": 1, "memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    pod = {
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1234567, "seccompProfile": {"type": "RuntimeDefault"}},
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
    }
    body = manifest("job", trainer, pod, minNodes=1, maxNodes=1, procsPerNode=2, launcher=cluster.launcher)
    cluster.api.kubectl("apply", "-n", namespace, "-f", "-", stdin=json.dumps(body))
    cluster.api.kubectl("wait", "-n", namespace, "ej/job", "--for=condition=Succeeded", "--timeout=120s")

    assert cluster.api.get(path("elasticjobs", namespace, "job"))["status"]["failures"] == 0
    log = cluster.api.kubectl("logs", "-n", namespace, "-l", "elasticjob.dev/role=worker").stdout
    assert log.count("1234567") == 2
    assert "sum 2" in log


def test_two_workers_on_one_machines_network_resize_as_any_user_behind_nvidias_entry_point(cluster):
    """Each has a limit of one CPU, so `auto` gives it one process."""
    (opt := Path(tempfile.mkdtemp(dir=os.environ["SHARED_DIR"]))).chmod(0o755)
    (opt / "nvidia").mkdir()
    (opt / "nvidia/nvidia_entrypoint.sh").write_text('#!/bin/sh\nexport ENTERED="$ENTERED+"; exec "$@"\n')
    (opt / "nvidia/nvidia_entrypoint.sh").chmod(0o755)
    cluster.lend(*WORKER_NODES[1:], room=False)
    job = cluster.run(
        command=["sh", "-c", 'echo "$(id -u) entered $ENTERED."; torchrun --nproc-per-node=auto {script} --pause=0.1'],
        script=resizable.__file__,
        container={"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": 1}}},
        pod={"hostNetwork": True, "affinity": {}, "securityContext": {"runAsUser": 1000720000, "runAsGroup": 0}},
        mounts={"opt": str(opt)},
        minNodes=1,
        maxNodes=2,
    )
    first, second = job.until_training(2)
    pods = job.children("pods", "worker")
    assert len({pod["status"]["podIP"] for pod in pods.values()} | {pods[first]["status"]["hostIP"]}) == 1
    assert pods[first]["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
    assert ("1000720000 entered +." in job.log(first), job.steps(first)[-1].world) == (True, 2)

    cluster.lend(WORKER_NODES[0], room=False)
    cluster.delete_pod(job, second, grace=1)
    job.until_training(1)
    job.finish()
    assert job.counters() == {"failures": 0, "evictions": 0}
    resizable.assert_undisturbed(job.folder / "result-0.pt")
