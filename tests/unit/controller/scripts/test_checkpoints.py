"""What the status says of a job's checkpoints, and what the job does when it can't resume from them."""

import pytest

from elasticjob.protocol import causes, records
from tests.support.managed_scene import ManagedScene

FULL = "Can't write to /saved: No space left on device"


@pytest.fixture
def scene():
    return ManagedScene(library=True).train(0, 1, 2)


def test_a_folder_that_cannot_be_used_gets_a_condition_and_one_event_until_it_is_mended(scene):
    scene.update(0, storage_problem=FULL)
    assert scene.wait(30).condition("CheckpointsFailing") == ("True", "CheckpointFolderUnusable")
    assert (FULL in scene.message("CheckpointsFailing"), scene.warnings()) == (True, ["CheckpointFolderUnusable"])
    scene.update(0, storage_problem="")
    assert scene.wait().condition("CheckpointsFailing") is None


@pytest.mark.parametrize(
    ("saved_step", "lost"), [(7, None), (2, "its newest checkpoint is of step 2"), (None, "no checkpoint is known")]
)
def test_a_suspension_says_what_it_has_lost(scene, saved_step, lost):
    scene.edit(suspend=True)
    scene.wait(1).update(0, saved_step=saved_step, storage_problem=FULL if lost else "")
    scene.wait(1).vanish(0, 1, 2)
    assert scene.wait(11).status.rendezvous is None
    if lost:
        assert scene.message("CheckpointsFailing") == f"The job was suspended at step 7, and {lost}. {FULL}"
    assert scene.warnings() == (["CheckpointFolderUnusable", "StepsNotSaved"] if lost else [])


def test_the_newest_checkpoint_outlasts_etcd_and_its_folder_goes_out_with_the_next_order(scene):
    scene.write(records.CHECKPOINT, records.Checkpoint(1, 4, "/out/checkpoint-4", 60, "/out"))
    scene.write(records.CHECKPOINT, records.Checkpoint(0, 2, "/out/from-a-late-leaver", 0))
    saved = scene.wait(1).status.checkpoint
    assert (saved.step, saved.path, saved.time.timestamp()) == (4, "/out/checkpoint-4", 60)
    scene.edit(suspend=True)
    assert scene.wait(1).order.checkpoint_folder == "/out"
    scene.vanish(0, 1, 2)
    assert (scene.wait(11).status.rendezvous, scene.status.checkpoint) == (None, saved)


@pytest.mark.parametrize(("kind", "reason"), [("damaged", "CheckpointDamaged"), ("foreign", "ResumedFromOtherJob")])
def test_a_notice_gives_one_event(scene, kind, reason):
    scene.write(records.NOTICE, records.Notice(1, kind, "As the\nworker says."))
    assert (scene.wait(1).wait(1).warnings(), scene.status.history[-1].notice) == ([reason], "As the worker says.")


def test_a_job_in_place_that_goes_back_to_step_0_says_so(scene):
    scene.write(records.PROGRESS, records.Progress(1, 1, in_place=True, lost=7, resumed_from=0))
    assert scene.wait(1).wait(1).warnings() == ["StartedOver"]


@pytest.mark.parametrize("has_trained", [True, False])
def test_changed_settings_make_a_job_that_has_trained_wait_and_fail_a_new_one(has_trained):
    scene = ManagedScene(failurePolicy={"backoffLimit": 0}).train(0, 1, 2)
    if has_trained:
        scene.take_steps(2)
    scene.report(0, "failed", 1, "elasticjob.SettingsChanged: lr is 2, but was 1", causes.SETTINGS_CHANGED)
    scene.wait(1)
    if has_trained:
        assert (scene.message("SettingsChanged"), scene.status.failures) == ("lr is 2, but was 1", 0)
        assert (scene.wait(30).status.round, scene.wait(31).status.round) == (1, 2)
        assert scene.take_steps(2).condition("SettingsChanged") is None
    assert scene.condition("Failed") == (None if has_trained else ("True", "SettingsChanged"))
