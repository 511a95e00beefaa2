"""The operator as a package: built, installed elsewhere, and run against a real API server."""

import os
import shutil
import subprocess
import sys

import pytest

from elasticjob.controller.kube.client import path
from tests.support import servers
from tests.support.api import ROOT, Job, manifest

PIP = [sys.executable, "-m", "pip", "-qq"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(requirement, folder):
    """Returns how to run the installed command. Its dependencies come from the tests' own environment."""
    subprocess.run([*PIP, "install", *OFFLINE, "--target", folder / "site", requirement], check=True)
    return [str(folder / "site/bin/elasticjob-operator")], {"cwd": folder, "env": os.environ | {"PYTHONPATH": "site"}}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT], check=True)
    return install(*folder.glob("*.whl"), folder)


@pytest.fixture(scope="module")
def operator(api, installed):
    command, options = installed
    with servers.running([*command, "--kubeconfig", api.kubeconfig], options["cwd"] / "log", **options) as process:
        yield process


def test_it_installs_from_a_git_url(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "operator", repository / "operator")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    command, options = install(f"git+file://{repository}", tmp_path)
    assert "--kubeconfig" in subprocess.check_output([*command, "--help"], text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "not in a pod; pass --kubeconfig"),
        (["--kubeconfig", "absent"], "cannot use the kubeconfig absent"),
        (["--settings", '{"etcd": {"imag": "x"}}'], "etcd.imag"),
        (["--lease", "elasticjob"], "is not NAMESPACE/NAME"),
    ],
)
def test_a_bad_start_names_the_cause(installed, arguments, complaint):
    command, options = installed
    env = {name: value for name, value in options["env"].items() if not name.startswith("KUBERNETES_")}
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, **options | {"env": env})
    assert result.returncode
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr


def test_a_job_gets_its_etcd_and_no_finalizer_and_is_then_left_alone(api, namespace, operator):
    job = Job(api, namespace, manifest(launcher="Torchrun"))
    job.until(lambda: job.status.get("rendezvous", {}).get("created"), "etcd's pod")
    assert [len(job.children(plural, "rendezvous")) for plural in ("pods", "services", "secrets")] == [1, 1, 1]
    metadata = api.get(job.path)["metadata"]
    assert not {"finalizers", "annotations"} & metadata.keys()
    assert job.status["observedGeneration"] == 1
    job.holds(lambda: api.get(job.path)["metadata"] == metadata, "no writes", 2)


def test_a_deleted_service_or_etcd_pod_is_replaced(api, namespace, operator):
    job = Job(api, namespace, manifest(launcher="Torchrun"))
    job.until(lambda: job.status.get("rendezvous", {}).get("created"), "etcd's pod")
    for plural in ("services", "pods"):
        ((name, old),) = job.children(plural).items()
        api.send("DELETE", path(plural, namespace, name))
        job.until(lambda p=plural, old=old: list(job.children(p).values()) not in ([], [old]), f"new {plural}")
    assert job.until(lambda: job.events("RendezvousReplaced"), "an event")


@pytest.mark.parametrize(
    ("plural", "suffix", "fields"),
    [
        ("secrets", "etcd", {}),
        ("services", "etcd", {"spec": {"ports": [{"port": 1}]}}),
        ("pods", "worker-0", {"spec": {"containers": [{"name": "theirs", "image": "theirs"}]}}),
    ],
)
def test_an_object_that_is_not_the_jobs_is_neither_adopted_nor_deleted(
    api, namespace, operator, plural, suffix, fields
):
    job = Job(api, namespace, manifest(suspend=True))
    name = f"job-{job.uid[:6]}-{suffix}"
    labels = {"elasticjob.dev/job-name": "job", "elasticjob.dev/role": "worker"}
    theirs = api.send("POST", path(plural, namespace), {"metadata": {"name": name, "labels": labels}} | fields)
    job.edit(suspend=False)
    job.until(lambda: "is not this job's" in str(job.status), "the refusal")
    job.edit(suspend=True)
    job.until_condition("Suspended")
    job.holds(lambda: api.get(path(plural, namespace, name)) == theirs, "it to be left alone", 0.5)


def test_conflicting_flags_are_named_in_the_status(api, namespace, operator):
    command = ["bash", "-c", "torchrun --nnodes=1 --rdzv_backend c10d train.py"]
    job = Job(api, namespace, manifest(launcher="Torchrun", container={"command": command}))
    assert "--nnodes, --rdzv-backend" in job.until_condition("Failed", reason="ConflictingFlags")["message"]
    assert not job.children("pods")


def test_a_job_resumes_with_the_same_service_and_secret_because_kubelets_cache_by_name(api, namespace, operator):
    job = Job(api, namespace, manifest())
    job.until_it_has_pods(3)
    before = job.children("secrets"), job.children("services")
    job.edit(suspend=True)
    job.until(lambda: not job.children("pods"), "its pods to go")
    job.edit(suspend=False)
    job.until_it_has_pods(3)
    assert (job.children("secrets"), job.children("services")) == before


def test_a_secret_that_was_deleted_unread_is_replaced_with_every_pod_that_had_it(api, namespace, operator):
    job = Job(api, namespace, manifest())
    old = job.until_it_has_pods(3) | set(job.children("pods", "rendezvous"))
    api.send("DELETE", path("secrets", namespace, *job.children("secrets")))
    api.send("DELETE", path("pods", namespace, max(old)))
    job.until(lambda: len(pods := set(job.children("pods"))) == 4 and not pods & old, "four new pods")
    (secret,) = job.children("secrets").values()
    assert (secret.get("immutable"), job.status["failures"]) == (None, 0)


def test_the_service_follows_etcd_and_its_route_is_restored_without_any_controller_of_kubernetes(
    api, namespace, operator
):
    job = Job(api, namespace, manifest())

    def routes():
        return [found["endpoints"][0]["addresses"] for found in job.children("endpointslices").values()]

    for address in ("192.0.2.7", "192.0.2.8"):  # the pod stays Pending, so it is never dialled
        (name,) = job.until(lambda: job.children("pods", "rendezvous"), "etcd's pod")
        api.patch(
            f"{path('pods', namespace, name)}/status", {"status": {"podIP": address, "podIPs": [{"ip": address}]}}
        )
        job.until(lambda address=address: routes() == [[address]] and job.status["rendezvous"]["created"], "the route")
        api.send("DELETE", path("endpointslices", namespace, *job.children("endpointslices")))
        job.until(lambda address=address: routes() == [[address]], "the deleted route to be restored")
        api.send("DELETE", path("pods", namespace, name))
