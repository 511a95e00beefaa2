"""`kubectl elasticjob`, through kubectl, against a real API server."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from elasticjob.controller.kube.client import path
from tests.support.api import ROOT, Job, manifest
from tests.support.old_jobs import CASES

BIN = Path(sys.executable).parent


@pytest.fixture
def kubectl(api, tmp_path):
    """With no default kubeconfig: the flag has to get through."""
    env = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "KUBECONFIG": str(tmp_path / "absent"),
        "HOME": str(tmp_path),
    }

    def kubectl(*words, stdin=None, check=True):
        result = subprocess.run(["kubectl", *map(str, words)], input=stdin, env=env, capture_output=True, text=True)
        assert bool(result.returncode) != check, result.stderr
        return result

    return kubectl


@pytest.fixture
def plugin(api, namespace, kubectl):
    flags = ["--kubeconfig", api.kubeconfig, "-n", namespace]
    return lambda *words, **options: kubectl("elasticjob", *flags, *words, **options)


def test_run_ships_a_script_that_the_job_owns_and_a_dry_run_only_prints(api, namespace, plugin, tmp_path):
    (script := tmp_path / "my train.py").write_text("print('é')\n")
    words = [
        "run",
        "job",
        "--image=trainer",
        "--nodes=2:8",
        "--gpus=4",
        "--spares=1",
        "--queue=research",
        "--resize-policy=InPlace",
        "--resume-arg=--resume",
        f"--script={script}",
        "--claim=saved:/saved",
    ]
    arguments = ["--env=A=b=c", "--", "--lr", "1e-3", "-n", "y"]
    printed = plugin(words[0], "--dry-run", *words[1:], *arguments).stdout
    api.kubectl("apply", "--dry-run=server", "-f", "-", stdin=printed)
    assert "No ElasticJobs" in plugin("status").stderr

    assert plugin(*words, *arguments).stdout == "elasticjob.elasticjob.dev/job created\n"
    labels = api.get(path("elasticjobs", namespace, "job"))["metadata"]["labels"]
    assert labels == {"kueue.x-k8s.io/queue-name": "research"}
    job = json.loads(plugin("status", "job", "-o", "json").stdout)
    pod, (code,) = job["spec"]["template"]["spec"], api.get(path("secrets", namespace))["items"]
    assert pod["containers"] == next(yaml.safe_load_all(printed))["spec"]["template"]["spec"]["containers"]
    assert pod["containers"][0]["command"] == ["torchrun", "/elasticjob-script/my_train.py", "--lr", "1e-3", "-n", "y"]
    assert (job["spec"]["minNodes"], job["spec"]["maxNodes"], job["spec"]["resizePolicy"]) == (2, 8, "InPlace")
    assert (job["spec"]["spares"], job["spec"]["resumeArgs"]) == (1, ["--resume"])
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 4}}
    assert (code["data"], code["metadata"]["name"]) == (
        {"my_train.py": base64.b64encode(script.read_bytes()).decode()},
        pod["volumes"][1]["secret"]["secretName"],
    )
    assert code["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert "already exists" in plugin(*words, check=False).stderr


def test_runs_pod_is_restricted_only_where_the_namespace_enforces_that(api, namespace, plugin, tmp_path):
    (requirements := tmp_path / "requirements.txt").write_text("tqdm\n")

    def template_of(name):
        plugin("run", name, "--image=trainer", "--nodes=2", f"--requirements={requirements}", "train.py")
        return api.get(path("elasticjobs", namespace, name))["spec"]["template"]

    assert "securityContext" not in str(template_of("free"))
    api.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    assert api.send("POST", path("pods", namespace), template_of("bound") | {"metadata": {"name": "copy"}})["spec"]


def test_runs_flags_give_a_pod_that_the_api_server_accepts(api, namespace, plugin, tmp_path):
    (requirements := tmp_path / "requirements.txt").write_text("tqdm\n")
    flags = """--cpu=500m --memory=2Gi --gpus=2 --gpu-resource=gpu.intel.com/xe --secret=token --service-account=default
        --node-selector=pool=spot --toleration=spot=true:NoSchedule --toleration=example.com/gpu"""
    plugin("run", "job", "--image=trainer", "--nodes=2", *flags.split(), f"--requirements={requirements}", "train.py")
    template = api.get(path("elasticjobs", namespace, "job"))["spec"]["template"]
    pod = api.send("POST", path("pods", namespace), template | {"metadata": {"name": "copy"}})["spec"]
    (trainer,), (unpacker,) = pod["containers"], pod["initContainers"]
    assert unpacker["resources"]["requests"] == {"cpu": "500m", "memory": "2Gi"}
    assert trainer["resources"]["requests"] == unpacker["resources"]["requests"] | {"gpu.intel.com/xe": "2"}
    assert trainer["env"] == [{"name": "PET_NPROC_PER_NODE", "value": "2"}]
    assert trainer["envFrom"] == unpacker["envFrom"] == [{"secretRef": {"name": "token"}}]
    assert (template["spec"]["serviceAccountName"], pod["nodeSelector"]) == ("default", {"pool": "spot"})
    assert pod["tolerations"][:2] == [
        {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
        {"key": "example.com/gpu", "operator": "Exists"},
    ]


def test_suspend_resume_listing_and_completion(api, namespace, plugin, kubectl):
    job = Job(api, namespace, manifest("unusual"))
    for verb, done, suspended in (
        ("suspend", "suspended", True),
        ("suspend", "unchanged", True),
        ("resume", "resumed", False),
    ):
        assert plugin(verb, "unusual").stdout.split()[1] == done
        assert api.get(job.path)["spec"]["suspend"] is suspended
    listing = kubectl("elasticjob", "status", "-A", "--kubeconfig", api.kubeconfig, "--context=test").stdout
    assert [namespace, "unusual", "Pending", "0/3", "-", "-"] in [line.split() for line in listing.splitlines()]
    assert kubectl("__complete", "elasticjob", "su").stdout.startswith("suspend\t")
    words = ["elasticjob", "logs", "--kubeconfig", api.kubeconfig, "-n", namespace, "un"]
    assert kubectl("__complete", *words).stdout.split() == ["unusual", ":4"]

    api.patch(f"{job.path}/status", {"status": {"state": "Failed", "completionTime": "2020-01-01T00:00:00Z"}})
    assert "a finished job stays finished" in plugin("resume", "unusual", check=False).stderr
    assert "Failed" in plugin("status", "unusual", "--watch").stdout


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("status absent", '"absent" not found'),
        ("status a --context=absent", "absent"),
        ("status a -A", "across all namespaces"),
        ("status -o xml", "'xml' is not one of"),
        ("run a --image=i --nodes=8:2 -- t.py", "MIN <= MAX"),
        ("run a --image=i --nodes=many -- t.py", "'many' is not MIN:MAX"),
        ("run A --image=i --nodes=1 -- t.py", "lower-case"),
        ("run a --image=i --nodes=1", "give --script FILE, or a command"),
        ("run a --image=i --nodes=1 --memory=4GB -- t.py", "--memory takes an amount with its unit"),
        ("run a --image=i --nodes=1 --memory=32 -- t.py", "--memory takes an amount with its unit"),
        ("run a --image=i --nodes=1 --cpu=32Gi -- t.py", "--cpu takes a number of cores"),
        ("run a --image=i --nodes=1 --secret=HF_TOKEN=abc -- t.py", "--secret takes the name of a Secret"),
        ("run a --image=i --nodes=1 --node-selector=pool=a,b -- t.py", "takes one LABEL=VALUE"),
        ("run a --image=i --nodes=1 --toleration=spot:Never -- t.py", "takes one KEY[=VALUE][:EFFECT]"),
        ("run a --image=i --nodes=1 --gpu-resource=amd.com/gpu -- t.py", "needs --gpus"),
        ("run a --image=i --nodes=1 --script=absent.py", "No such file"),
        ("run a --image=i --nodes=1 --script=/dev/zero", "only 1 MB"),
    ],
)
def test_an_error_goes_to_stderr_and_names_the_cause(plugin, words, complaint):
    result = plugin(*words.split(), check=False)
    assert (result.stdout, result.stderr[:7]) == ("", "error: ")
    assert complaint in result.stderr


def test_the_api_server_accepts_whatever_convert_prints(api, namespace, kubectl):
    shapes = [old | {"metadata": old["metadata"] | {"name": f"job{n}"}} for n, (old, _, _) in enumerate(CASES.values())]
    samples = [file.read_text() for file in ROOT.glob("examples/migration/*.yaml")]
    converted = kubectl("elasticjob", "convert", "-f", "-", stdin="\n---\n".join([*map(json.dumps, shapes), *samples]))
    accepted = api.kubectl("apply", "-n", namespace, "--dry-run=server", "-f", "-", stdin=converted.stdout).stdout
    assert accepted.count("elasticjob.elasticjob.dev/") == len(shapes) + len(samples)
    assert "horizontalpodautoscaler" in accepted
