"""Under the real rules, a framework's job finds its own last sound checkpoint, and ends as stock torchrun does."""

import functools
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.frameworks.same_run import SCRIPTS, observed, run_stock
from tests.support.jobs.local import local_job
from tests.support.sharded.s3 import S3, SECRET

SCRIPT, PATIENCE = str(SCRIPTS / "saving.py"), 300
OF_THE_RUN = ("lightning", "held", "best", "small", "tied", "never_saves")  # the features that change its result
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def stocks_model(features, nodes):
        run_stock(folder := tmp_path_factory.mktemp("stock"), [SCRIPT, *features], nodes)
        return torch.load(folder / "disk/out/final.pt")

    @contextmanager
    def run(features, nodes=1, has_volume=True, orders=(), pace=0.4, fails=False, **spec):
        """Yields the job. Afterwards it must succeed with stock torchrun's model, unless it `fails`."""
        variables = observed(folder := tmp_path_factory.mktemp("job"))
        (folder / "disk").mkdir()
        for name, text in {"pace": str(pace), **dict.fromkeys(orders, "")}.items():
            (folder / name).write_text(text)
        words = [sys.executable, "-m", "torch.distributed.run", SCRIPT, *features.split()]
        if not has_volume:
            words = ["unshare", "--mount", "sh", "-c", f"mount -t tmpfs own {folder}/disk && exec {' '.join(words)}"]
            spec["checkpointUrl"] = f"file://{folder}/bucket"
        with local_job(folder, variables, words, minNodes=1, maxNodes=nodes, heartbeatTimeoutSeconds=60, **spec) as job:
            yield job
            job.order("pace", "0")
            job.until(lambda: job.status.get("completionTime"), "the job's end", PATIENCE)
            if fails:
                return
            assert (job.status["state"], job.status["failures"]) == ("Succeeded", 0), job.explain()
        (final,) = folder.glob("disk/*/final.pt" if has_volume else "bucket/final.pt")
        expected = stocks_model(tuple(word for word in OF_THE_RUN if word in features), nodes)
        torch.testing.assert_close(torch.load(final), expected, rtol=0, atol=1e-5)

    return run


def until(job, condition, what):
    def is_so():
        assert not job.status.get("completionTime"), job.explain()
        return condition()

    return job.until(is_so, what, PATIENCE)


def until_saved(job, step):
    return until(job, lambda: (found := job.status.get("checkpoint", {})).get("step", 0) >= step and found, "a save")


def suspend(job):
    job.edit(suspend=True)
    until(job, lambda: not job.running_pods and "rendezvous" not in job.status, "the suspension")
    return job.status["checkpoint"]


def first_steps(job):
    """The step that each process began with, in the order of their starts."""
    steps = sorted(step for file in job.folder.glob("steps/*") for step in job.steps(file.name))
    return list({step.pid: step.number for step in reversed(steps)}.values())[::-1]


@pytest.mark.parametrize("features", ["stamped", "stamped lightning one_name", "stamped held", "stamped held at_once"])
def test_a_job_resumes_although_each_start_names_another_folder(run, features):
    with run(features, nodes=1 + ("held" in features)) as job:
        saved, first = until_saved(job, 8), job.members(job.status)[0]
        # A loss while the script's callback adds to a checkpoint would rightly have that one called damaged.
        until(job, lambda: job.steps(first)[-1].number % 4 in (1, 2), "a step between two saves")
        job.lose_all_nodes()
    assert first_steps(job)[-1] > saved["step"]
    assert not job.events("CheckpointDamaged") + job.events("StartedOver")
    assert len({path.parents[3] for path in job.folder.glob("disk/*/.elasticjob/*/*.held.d/rank-*.pt")}) <= 1


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(("features", "damage"), [("", flip_a_bit), ("lightning", cut_off), ("held", flip_a_bit)])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_an_event(run, features, damage):
    with run(features, nodes=1 + ("held" in features)) as job:
        until_saved(job, 4)
        saved = suspend(job)
        path = Path(saved["path"])
        damage(path / "model.safetensors" if path.is_dir() else path)
        job.edit(suspend=False)
    (event,) = job.events("CheckpointDamaged")
    assert saved["path"] in event
    assert first_steps(job)[-1] > 1 or saved["step"] == 4


def test_after_a_user_has_deleted_checkpoints_and_another_job_has_added_one_it_goes_on_from_its_own(run):
    with run("") as job:
        until_saved(job, 12)
        out = Path(suspend(job)["path"]).parent
        shutil.copytree(out / "checkpoint-8", out / "checkpoint-60")
        for path in out.glob("checkpoint-*"):
            if path.name not in ("checkpoint-4", "checkpoint-60"):
                shutil.rmtree(path)
        job.edit(suspend=False)
        until(job, lambda: len(first_steps(job)) == 2, "a step")
        assert Path(suspend(job)["path"]).exists()
        job.edit(suspend=False)
    first, second, third = first_steps(job)
    assert (first, second, third > second) == (1, 5, True)
    assert not job.events("CheckpointDamaged")


@pytest.mark.parametrize("features", ["never_saves wants_it_empty", "best", "lightning"])
def test_a_loss_during_the_export_repeats_no_step(run, features):
    with run(features, orders=["wait-to-export"], pace=0) as job:
        until(job, (job.folder / "is-exporting").exists, "the export")
        job.lose_all_nodes()
        (job.folder / "wait-to-export").unlink()
    assert job.total_steps() == 24


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_what_release_0_1_has_stored_at_a_suspension_opens_whole(run, framework):
    with run(f"{framework} small", pace=0, suspend=True) as job:
        out = shutil.copytree(Path(__file__).with_name("stored") / framework, job.folder / "disk/out")
        pointer = torch.load(out / "pointer.pt")
        (hidden := out / ".elasticjob" / job.run_id).mkdir(parents=True)
        torch.save(pointer | {"path": str(out / Path(pointer["path"]).name)}, hidden / "step-000000006.pt")
        job.edit(suspend=False)
    assert first_steps(job) == [7]


@pytest.mark.parametrize("features", ["never_saves", "never_saves tied", "lightning gathers_to_save"])
def test_rank_0_saving_the_last_step_or_failing_to_does_not_disturb_the_job(run, features):
    with run(features, nodes=2, pace=0) as job:
        pass
    assert (job.total_steps(), job.status["resizeMode"]) == (48, "SameRun")


def test_a_checkpoint_whose_optimizer_a_callback_has_deleted_is_not_resumed_from(run):
    with run("strips") as job:
        until(job, lambda: job.total_steps() > 9, "steps")
        job.lose_all_nodes()
    assert first_steps(job) == [1, 5]


def test_what_a_subclass_writes_beside_a_checkpoint_stays(run):
    with run("exports_beside", pace=0) as job:
        pass
    assert len(list(job.folder.glob("disk/out/export-*/model.safetensors"))) == 6


def test_trainer_trains_on_with_a_full_disk_and_saves_again_once_there_is_room(run):
    with run("", nodes=2, orders=["disk-is-full"]) as job:
        assert "too large" in job.until_condition("CheckpointsFailing", timeout=PATIENCE)["message"]
        assert not list(job.folder.glob("disk/out/checkpoint-4/*.safetensors"))
        (job.folder / "disk-is-full").unlink()
        until(job, lambda: not job.condition("CheckpointsFailing"), "the next save")
    assert first_steps(job) == [1, 1]


def test_an_edited_rate_is_named_and_the_job_goes_on_once_that_is_taken_back(run):
    with run("", failurePolicy={"backoffLimit": 0}) as job:
        until_saved(job, 4)
        suspend(job)
        job.order("rate", "0.5")
        job.edit(suspend=False)
        assert "lr is 0.5, but was 0.05" in job.until_condition("SettingsChanged", timeout=PATIENCE)["message"]
        suspend(job)
        (job.folder / "rate").unlink()
        job.edit(suspend=False)
    assert not job.condition("SettingsChanged")


def test_a_job_whose_pods_all_go_unannounced_leaves_a_checkpoint_that_the_user_can_see(run):
    with run("never_saves") as job:
        until(job, lambda: job.total_steps() > 2, "steps")
        with job.without_the_operator():
            (pod,) = job.running_pods
            job.delete_pod(pod)
            until(job, lambda: not job.running_pods, "the pod's end")
        assert [path.parent.name for path in job.folder.glob("disk/out/*/optimizer.pt")] == [
            f"checkpoint-{job.total_steps()}"
        ]


@pytest.mark.parametrize("features", ["best", "lightning one_name", "held best", "held lightning"])
def test_without_a_volume_a_job_loses_all_nodes_and_then_rank_0_and_leaves_its_model_at_the_url(run, features):
    with run(features, nodes=2, has_volume=False) as job:
        saved = until_saved(job, 4)
        assert saved["path"].startswith(f"file://{job.folder}/bucket/")
        job.lose_all_nodes()
        until(job, lambda: first_steps(job)[-1] > saved["step"] and job.status["nodes"] == 2, "a step")
        job.kill_pod(job.members()[0])
    assert not any(map(job.events, ("CheckpointDamaged", "StartedOver", "CheckpointFolderUnusable")))
    assert not list((job.folder / "disk").iterdir())


def lose_rank_0_before_its_last_uploads(job):
    until_saved(job, 4)
    aside = (bucket := job.folder / "bucket").rename(job.folder / "aside")
    bucket.symlink_to("nowhere")
    until(job, lambda: job.total_steps() == 48 and job.condition("CheckpointsFailing"), "the last step")
    job.kill_pod(job.members()[0])
    bucket.unlink()
    bucket.symlink_to(aside)


def test_a_checkpoint_of_the_last_step_that_is_lost_before_its_upload_is_written_again(run):
    with run("lightning one_name", nodes=2, has_volume=False) as job:
        lose_rank_0_before_its_last_uploads(job)
    assert torch.load(job.folder / "bucket/only.ckpt", weights_only=False)["global_step"] == 24


def test_an_older_file_of_the_same_name_does_not_pass_for_a_lost_best_checkpoint(run):
    with run(
        "lightning one_name ends_unsaved", nodes=2, has_volume=False, fails=True, failurePolicy={"backoffLimit": 1}
    ) as job:
        lose_rank_0_before_its_last_uploads(job)
    assert "only.ckpt of step 20, was lost" in job.condition("Failed").get("message", ""), job.explain()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


def with_url(folder, url, variables):
    words, spec = [sys.executable, "-m", "torch.distributed.run", SCRIPT], {"minNodes": 1, "maxNodes": 1}
    spec |= {"checkpointUrl": url, "heartbeatTimeoutSeconds": 60, "failurePolicy": {"backoffLimit": 0}}
    return local_job(folder, observed(folder, **variables), words, resizePolicy="InPlace", **spec)


@pytest.mark.parametrize(
    ("url", "secret", "cause"),
    [("gs://runs/a", SECRET, "no driver for the checkpointUrl gs://runs/a"), ("s3://runs/a", "wrong", "signature")],
)
def test_a_url_that_cannot_be_used_fails_before_the_first_step(tmp_path, s3, url, secret, cause):
    with with_url(tmp_path, url, s3.variables | {"AWS_SECRET_ACCESS_KEY": secret}) as job:
        assert cause in job.until_condition("Failed", timeout=PATIENCE)["message"]
        assert job.total_steps() == 0


def test_an_outage_shows_and_does_not_stop_training_but_the_job_succeeds_only_after_it(tmp_path, s3):
    (tmp_path / "pace").write_text("0.5")
    with with_url(tmp_path, "s3://runs/outage", s3.variables) as job:
        until_saved(job, 4)
        with s3.frozen():
            until(job, lambda: job.condition("CheckpointsFailing") and job.total_steps() == 24, "the last step")
        job.until_condition("Succeeded", timeout=PATIENCE)
        assert (job.status["checkpoint"]["step"], job.condition("CheckpointsFailing")) == (24, {})
    assert s3.fetch("outage/final.pt") == (tmp_path / "disk/out/final.pt").read_bytes()
