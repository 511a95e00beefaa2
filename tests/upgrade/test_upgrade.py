"""What was written for the last release, and what it stored, keeps working under this tree."""

import os
import runpy
import shutil
import subprocess
import sys

import pytest

from tests.support.api import ROOT

SIZE = {"minNodes": 1, "maxNodes": 3, "heartbeatTimeoutSeconds": 10}
LIBRARY = ["torchrun", "{script}", "--interval=3600", "--pause=0.2"]


def deploy(cluster, source):
    before = cluster.operator_pods()
    with_dns = {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}  # it may have to download
    subprocess.run([ROOT / "hack/deploy", source], check=True, env=with_dns)
    cluster.until_operator_replaces(before)
    return cluster.operator_image()


def processes(job):
    """Each worker that has ever stepped, with its process id and its group."""
    pods = (file.name for file in (job.folder / "steps").iterdir())
    return {(pod, step.pid, step.group) for pod in pods for step in job.steps(pod)}


def lasting_part(status):
    """All but what changes while a job simply trains, or is edited."""
    return {
        name: value for name, value in status.items() if name not in ("progress", "conditions", "observedGeneration")
    }


def agent_images(job):
    return {pod["spec"]["initContainers"][-1]["image"] for pod in job.children("pods", "worker").values()}


def saved_step(job):
    return max(int(path.stem.removeprefix("step-")) for path in job.folder.glob("saved/*.pt"))


@pytest.mark.timeout(900)
def test_running_and_suspended_jobs_go_on_under_the_new_operator(cluster, release):
    script = release / "tests/support/resizable.py"
    assert_undisturbed = runpy.run_path(str(script))["assert_undisturbed"]

    def start(name, replicas, **spec):
        job = cluster.run(name, namespace=cluster.new_namespace(), replicas=replicas, **SIZE, **spec)
        job.until_training(replicas)
        return job

    def finish_from_checkpoint(job, step):
        """Each commit logs a line, so the lines that are added must be the steps that are."""
        job.edit(suspend=False)
        (pod,) = job.until_training(1)
        job.finish()
        assert job.status["progress"]["step"] == step + len(job.steps(pod))
        assert_undisturbed(job.folder / "result-0.pt")

    old_image = deploy(cluster, release)
    suspended = start("suspended", 1, command=LIBRARY, script=script)
    suspended.edit(suspend=True)
    suspended.until(lambda: not suspended.children("pods"), "its pods to go")
    torchrun, managed = start("torchrun", 2, launcher="Torchrun"), start("managed", 2, warm=True)
    library = start("library", 2, command=LIBRARY, script=script, warm=True)
    library.until(lambda: "stepsLost" in library.status["history"][-1], "its round's figures")
    running = [torchrun, managed, library]
    before = [(processes(job), lasting_part(job.status)) for job in (*running, suspended)]

    new_image = deploy(cluster, ROOT)
    assert new_image != old_image
    for job in (*running, suspended):  # so that the new operator has to write each status
        job.edit(ttlSecondsAfterFinished=3600)
        generation = cluster.api.get(job.path)["metadata"]["generation"]
        job.until(lambda job=job, wanted=generation: job.status["observedGeneration"] == wanted, "the new operator")
    for job in running:
        job.until_training(2)
    for job, (workers, status) in zip((*running, suspended), before, strict=True):
        assert processes(job) == workers, "no worker restarts"
        upgraded = job.status
        for worker in upgraded["workers"]:
            worker.pop("hasTrained", None)  # which the release did not record
        if job is suspended:
            del status["agentImage"]  # so that it gets this tree's
        assert {name: upgraded[name] for name in status} == status

    # Old agents are not given new pods, and go on with their survivors.
    for job in running:
        job.edit(replicas=3)
    torchrun.until_training(3)
    for job in (managed, library):
        assert "Suspend it" in job.until_condition("AgentOutdated")["message"]
        assert (len(job.status["workers"]), agent_images(job)) == (2, {old_image})
    with cluster.cut(library.status["workers"][0]["nodeName"]):
        library.until_training(1)
        library.finish()
    assert library.counters()["failures"] == 0

    managed.edit(suspend=True)
    managed.until(lambda: not managed.children("pods"), "its pods to go")
    managed.edit(suspend=False)
    managed.until_training(3)
    assert (managed.condition("AgentOutdated"), agent_images(managed)) == ({}, {new_image})
    for job in (torchrun, managed):
        job.edit(replicas=1)
        job.until_training(1)
        job.finish()
        assert job.counters()["failures"] == 0
    assert not any(entry.get("stepsLost") for entry in library.status["history"])
    assert_undisturbed(library.folder / "result-0.pt")

    # The suspended job resumes with this tree's agent, and so does a new job on a copy of its checkpoint.
    step = saved_step(suspended)
    assert step >= suspended.total_steps() > 0
    successor = cluster.run("successor", LIBRARY, script=script, suspend=True, replicas=1, **SIZE)
    shutil.copytree(suspended.folder / "saved", successor.folder / "saved")
    for job in (suspended, successor):
        finish_from_checkpoint(job, step)
        assert agent_images(job) == {new_image}
    assert "resizeMode" not in suspended.status

    old_plugin = [sys.executable, "-c", "from elasticjob.cli.main import main; main()", "status", "--all-namespaces"]
    listing = subprocess.check_output(old_plugin, env=os.environ | {"PYTHONPATH": str(release / "operator")}, text=True)
    assert listing.count("Succeeded") == 5


def test_the_releases_examples_and_chart_values_are_still_accepted(cluster, release):
    manifests = sorted(release.glob("examples/*/job.yaml"))
    assert manifests
    for manifest in manifests:
        assert cluster.api.kubectl("apply", "-n", cluster.namespace, "--dry-run=server", "-f", manifest).stdout
    values = release / "charts/elasticjob/values.yaml"
    assert cluster.api.helm("template", ROOT / "charts/elasticjob", "--values", values).stdout
