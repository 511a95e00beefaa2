"""What was written for the last release, and what it stored, keeps working under this tree."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.api import ROOT
from tests.support.frameworks import on_cluster
from tests.support.frameworks.same_run import assert_same_run, run_stock

SIZE = {"minNodes": 1, "maxNodes": 3, "heartbeatTimeoutSeconds": 10}
LIBRARY = ["torchrun", "{script}", "--interval=3600", "--pause=0.2"]
PATIENT = SIZE | {"heartbeatTimeoutSeconds": 30}  # for jobs that lose no node, and run beside many imports
TRAINER, TRAINER_STEPS = ["num_train_epochs=2", "eval_steps=20", "save_steps=20"], 168
SAMPLES = {"SAMPLES": "1006"}
UNSHARDED = Path(__file__).with_name("scripts") / "unsharded.py"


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


def saved_step(job, suffix="pt"):
    return max(int(path.stem.removeprefix("step-")) for path in job.folder.glob(f"saved/*.{suffix}"))


def suspend(job):
    job.edit(suspend=True)
    job.until(lambda: not job.children("pods"), "its pods to go")


def until_round_is_recorded(job):
    job.until(lambda: {"stepsLost", "firstStepTime"} <= job.status["history"][-1].keys(), "its round's figures")


def assert_nothing_lost(job):
    assert job.counters() == {"failures": 0, "evictions": 0}
    assert not any(entry.get("stepsLost") for entry in job.status["history"])


def start_trainer(cluster, script):
    """Starts a run of three nodes, and shrinks it to two. Its pace makes it outlast the upgrade."""
    spec = PATIENT | {"name": "trainer", "namespace": cluster.new_namespace(), "resizePolicy": "InPlace"}
    job = on_cluster.run(cluster, script, *TRAINER, pace=3, variables=SAMPLES, **spec)
    job.until_training(3, timeout=300)
    job.edit(replicas=2)
    job.until_training(2)
    return job


def finish_trainer(job, script, folder):
    """Resumes it on one node from the old agent's checkpoint, and compares the whole run with stock torchrun's."""
    job.order("pace", "0")
    job.edit(suspend=False, replicas=1)
    run_stock(folder, [script, *TRAINER], nodes=3, **SAMPLES)
    job.until_condition("Succeeded", timeout=300)
    status = job.status
    assert (status["resizeMode"], status["fullNodes"], status["progress"]["step"]) == ("SameRun", 3, TRAINER_STEPS)
    assert not job.events("ResizedByRestart") + job.events("CheckpointFolderUnusable")
    assert_same_run(job.folder, folder)


def finish_sharded(job, script, release, folder):
    """Resumes it on one node from the old agent's shards, and compares it with a model that was never sharded.

    The order of a Stream may differ between releases, so that model changes its library at the same step.
    """
    saved = saved_step(job, "sharded")
    assert saved >= max(step.number for file in (job.folder / "steps").iterdir() for step in job.steps(file.name))
    job.edit(suspend=False, replicas=1)
    (pod,) = job.until_training(1)
    job.finish()
    result = torch.load(job.folder / "result-0.pt")
    assert [step.number for step in job.steps(pod)] == list(range(saved + 1, result["step"] + 1))
    assert result["begun"] == result["step"]
    for tree, step in ((release, saved), (ROOT, result["step"])):
        env = os.environ | {"PYTHONPATH": str(tree / "operator")}
        subprocess.run([sys.executable, UNSHARDED, script, folder, str(step)], env=env, check=True)
    torch.testing.assert_close(result["state"], torch.load(folder / "result.pt"), rtol=0, atol=1e-9)


def begin_growth(cluster, job):
    """Grows a job onto its spare, and returns that pod. It is frozen first, so that the change stays open."""
    job.until(lambda: [worker["state"] for worker in job.status["workers"]] == ["Joined"] * 3, "its spare")
    (spare,) = {worker["name"] for worker in job.status["workers"]} - set(job.members())
    cluster.signal(spare, signal.SIGSTOP)
    job.edit(replicas=3, spares=0)
    job.until(lambda: spare in job.status.get("nextRound", {}).get("members", []), "the next round to be prepared")
    return spare


@pytest.mark.timeout(1200)
def test_the_releases_jobs_go_on_under_the_new_operator(cluster, release, tmp_path_factory):
    script, sharded_script, trainer_script = (
        release / "tests/support" / name
        for name in ("resizable.py", "sharded/script.py", "frameworks/scripts/with_trainer.py")
    )
    assert_undisturbed = runpy.run_path(str(script))["assert_undisturbed"]

    def start(name, replicas, **spec):
        job = cluster.run(name, namespace=cluster.new_namespace(), replicas=replicas, gloo=True, **SIZE | spec)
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
    suspend(suspended)
    finished = start("finished", 1, command=LIBRARY, script=script)
    finished.finish()
    torchrun, managed = start("torchrun", 2, launcher="Torchrun"), start("managed", 2, warm=True)
    library = start("library", 2, command=LIBRARY, script=script, warm=True)
    sharded = start("sharded", 2, command=LIBRARY, script=sharded_script, **PATIENT)
    growing = start("growing", 2, command=LIBRARY, script=script, spares=1, heartbeatTimeoutSeconds=600)
    trainer = start_trainer(cluster, trainer_script)
    for job in (library, sharded, growing, trainer):
        until_round_is_recorded(job)
    newcomer = begin_growth(cluster, growing)  # last, because the operator gives a change only five minutes
    running = [torchrun, managed, library, sharded, growing, trainer]
    before = [(processes(job), lasting_part(job.status)) for job in (*running, suspended)]
    final_status = finished.status

    new_image = deploy(cluster, ROOT)
    assert new_image != old_image
    for job in (*running, suspended, finished):  # so that the new operator has to write each status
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
        if job is growing:
            del status["nextRound"]
            assert "nextRound" not in upgraded, "its change is called off"
        assert {name: upgraded[name] for name in status} == status
    assert finished.status == final_status | {"observedGeneration": 2}

    # These three are out of the way before a machine is cut off.
    for job in (growing, sharded, trainer):
        job.until_condition("AgentOutdated")
    cluster.signal(newcomer, signal.SIGCONT)
    growing.finish()
    assert (growing.status["round"], growing.steps(newcomer)) == (1, [])
    assert_nothing_lost(growing)
    assert_undisturbed(growing.folder / "result-0.pt")
    for job in (sharded, trainer):
        suspend(job)

    # Old agents are not given new pods, and go on with their survivors.
    for job in (torchrun, managed, library):
        job.edit(replicas=3)
    torchrun.until_training(3)
    for job in (managed, library):
        assert "Suspend it" in job.until_condition("AgentOutdated")["message"]
        assert (len(job.status["workers"]), agent_images(job)) == (2, {old_image})
    with cluster.cut(library.status["workers"][0]["nodeName"]):
        library.until_training(1)
        library.finish()
    assert library.counters()["failures"] == 0

    suspend(managed)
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

    finish_sharded(sharded, sharded_script, release, tmp_path_factory.mktemp("unsharded"))
    finish_trainer(trainer, trainer_script, tmp_path_factory.mktemp("stock"))
    for job in (sharded, trainer):
        assert agent_images(job) == {new_image}
        assert_nothing_lost(job)
    assert finished.status == final_status | {"observedGeneration": 2}

    old_plugin = [sys.executable, "-c", "from elasticjob.cli.main import main; main()", "status", "--all-namespaces"]
    listing = subprocess.check_output(old_plugin, env=os.environ | {"PYTHONPATH": str(release / "operator")}, text=True)
    assert listing.count("Succeeded") == 9


def test_the_releases_examples_and_chart_values_are_still_accepted(cluster, release):
    manifests = sorted(release.glob("examples/*/job.yaml"))
    assert manifests
    for manifest in manifests:
        assert cluster.api.kubectl("apply", "-n", cluster.namespace, "--dry-run=server", "-f", manifest).stdout
    values = release / "charts/elasticjob/values.yaml"
    assert cluster.api.helm("template", ROOT / "charts/elasticjob", "--values", values).stdout
