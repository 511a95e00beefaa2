"""`elasticjob.Client` against a real API server."""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import elasticjob
from elasticjob.controller.kube.client import path
from tests.support.api import manifest

RUN = elasticjob.Run(image="trainer", nodes=(1, 3), args=["train.py"])


@pytest.fixture
def client(api, namespace):
    return elasticjob.Client(namespace, kubeconfig=api.kubeconfig)


def test_a_jobs_whole_life(api, namespace, client):
    spec = elasticjob.Spec.model_validate(manifest()["spec"])
    assert client.create("a", spec, labels={"sweep": "1"}).spec == spec
    assert client.create("b", RUN).spec.trainer["command"] == ["torchrun", "train.py"]
    assert [job.metadata.name for job in client.list()] == ["a", "b"]
    assert client.list(labels={"sweep": "1"}, all_namespaces=True) == [client.get("a")]
    assert client.scale("a", 2).spec.replicas == 2
    assert (client.suspend("a").spec.suspend, client.resume("a").spec.suspend) == (True, False)

    def report(**status):
        api.patch(f"{path('elasticjobs', namespace, 'a')}/status", {"status": status})

    report(state="Running", observedGeneration=1)
    with pytest.raises(TimeoutError, match="a is still Running"):
        client.wait("a", "Running", timeout=0)  # that status answers an older spec
    report(observedGeneration=client.get("a").metadata.generation)
    assert client.wait("a", "Running").status.state == "Running"
    now = "2020-01-01T00:00:00Z"
    failed = {"type": "Failed", "status": "True", "reason": "Why", "message": "It broke.", "lastTransitionTime": now}
    report(state="Failed", completionTime=now, conditions=[failed])
    with pytest.raises(elasticjob.JobFailedError, match="a has failed: It broke") as raised:
        client.wait("a")
    assert raised.value.job == client.wait("a", "Failed")

    client.delete("a")
    for name in ("a", "--all"):
        with pytest.raises(elasticjob.NotFoundError):
            client.delete(name)
    assert len(client.list()) == 1


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("status absent", lambda client: client.get("absent")),
        ("logs job", lambda client: client.logs("job")),
        ("run job --image=trainer --nodes=1:3 -- train.py", lambda client: client.create("job", RUN)),
        ("run Job --image=trainer --nodes=1:3 -- train.py", lambda client: client.create("Job", RUN)),
        ("run b --image=i --nodes=3:1", lambda client: client.create("b", elasticjob.Run(image="i", nodes=(3, 1)))),
        (
            "run b --image=i --nodes=1 --dir=absent",
            lambda client: client.create("b", elasticjob.Run(image="i", nodes=1, dir="absent")),
        ),
    ],
)
def test_its_errors_are_the_commands(api, namespace, client, words, call):
    client.create("job", RUN)
    command = [Path(sys.executable).with_name("elasticjob"), "--kubeconfig", api.kubeconfig, "-n", namespace]
    printed = subprocess.run([*command, *words.split()], capture_output=True, text=True)
    with pytest.raises(elasticjob.ClientError) as raised:
        call(client)
    assert (printed.returncode, printed.stderr) == (1, f"error: {raised.value}\n")


def test_a_folders_parts_belong_to_the_job_and_a_refused_part_takes_the_job_back(api, namespace, client, tmp_path):
    (tmp_path / "train.py").write_bytes(random.Random(0).randbytes(2_000_000))
    run = elasticjob.Run(image="trainer", nodes=1, dir=tmp_path, script=tmp_path / "train.py")
    job, parts = client.create("job", run), api.get(path("secrets", namespace))["items"]
    assert not api.get(path("configmaps", namespace))["items"]
    owners = [(part["immutable"], part["metadata"]["ownerReferences"][0]["uid"]) for part in parts]
    assert owners == [(True, job.metadata.uid)] * 3

    quota = {"metadata": {"name": "few"}, "spec": {"hard": {"secrets": "1"}}}
    api.send("POST", f"/api/v1/namespaces/{namespace}/resourcequotas", quota)
    usage = {"status": {"hard": {"secrets": "1"}, "used": {"secrets": "0"}}}
    api.patch(f"/api/v1/namespaces/{namespace}/resourcequotas/few/status", usage)
    with pytest.raises(elasticjob.ClientError, match="quota"):
        client.create("other", run)
    assert client.list() == [job]


def test_a_misspelt_field_of_the_template_is_named(client):
    spec = elasticjob.Spec.model_validate(manifest(container={"workDir": "/app"})["spec"])
    with pytest.raises(elasticjob.ClientError, match=r"unknown field .*containers\[0].workDir"):
        client.create("job", spec)


def test_a_wait_times_out_though_its_request_is_never_answered(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = {
            "clusters": [{"name": "silent", "cluster": {"server": f"http://127.0.0.1:{silent.getsockname()[1]}"}}],
            "contexts": [{"name": "silent", "context": {"cluster": "silent"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        client = elasticjob.Client(context="silent", kubeconfig=tmp_path / "kubeconfig")
        with pytest.raises(TimeoutError, match="has not answered"):
            client.wait("job", timeout=0)


def test_it_imports_neither_torch_nor_what_the_operator_needs():
    program = "import elasticjob, sys; elasticjob.Client(); print({'torch', 'kopf', 'kubernetes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
