"""What the operator keeps of a script's saves, and what it makes of the members' batches."""

import pytest

from elasticjob.protocol import records
from elasticjob.protocol.records import Round, Saved
from tests.support.managed_scene import ManagedScene

ARGUMENTS = ["--resume", "pa$$word", "$(HOME)", "", "a b"] * 12
SAVED = Saved(1, ("/shared/last.pt",), ("0a 1b 2c",))


def what_it_says_of_saves(order):
    return list(order.resume_args), order.saved_paths, order.first_weights


def replace_every_node(scene):
    old = [int(worker.name.rpartition("-")[2]) for worker in scene.status.workers]
    scene.silent.update(old)
    scene.vanish(*old)
    scene.wait(30)


def start_again(scene):
    scene.wait(1)
    number = scene.status.round
    scene.train(*(int(worker.name.rpartition("-")[2]) for worker in scene.status.workers))
    assert (scene.order.number > number, scene.order.stop) == (True, None)
    return scene.order


@pytest.mark.parametrize("policy", [None, "Restart"])
def test_resume_args_come_only_after_a_save_and_outlast_every_node_and_etcd(policy):
    scene = ManagedScene(resumeArgs=ARGUMENTS, **({"resizePolicy": policy} if policy else {})).train(0, 1, 2)
    replace_every_node(scene)
    assert what_it_says_of_saves(start_again(scene)) == ([], (), ())

    scene.write(records.SAVED, SAVED)
    scene.wait(1).empty_etcd()
    replace_every_node(scene)
    assert what_it_says_of_saves(start_again(scene)) == (ARGUMENTS, SAVED.paths, SAVED.first_weights)


def test_a_first_save_that_is_made_as_the_job_is_suspended_is_kept():
    scene = ManagedScene(resumeArgs=["--resume"]).train(0, 1, 2)
    scene.busy.add(0)
    scene.edit(suspend=True)
    scene.wait(1).write(records.SAVED, SAVED)
    scene.silent.update((0, 1, 2))
    scene.vanish(0, 1, 2)
    assert scene.wait(30).status.rendezvous is None
    scene.empty_etcd()
    scene.edit(suspend=False)
    assert start_again(scene).resume_args == ("--resume",)


def test_an_evicted_nodes_older_report_does_not_replace_a_later_one():
    scene = ManagedScene().train(0, 1, 2)
    for report in (Saved(2, first_weights=("later",)), SAVED):
        scene.write(records.SAVED, report)
        assert scene.wait(1).status.saved.first_weights == ["later"]


def test_an_order_holds_as_many_arguments_as_the_spec_allows():
    order = Round(1, resume_args=("x" * records.MAX_TEXT,) * records.MAX_ARGUMENTS)
    assert records.decode(Round, records.encode(order)) == order
    ManagedScene(resumeArgs=list(order.resume_args))
    for too_much in (["x"] * (records.MAX_ARGUMENTS + 1), ["x" * (records.MAX_TEXT + 1)], ["a\0b"]):
        with pytest.raises(ValueError, match="resumeArgs"):
            ManagedScene(resumeArgs=too_much)


def batches_after_a_shrink(*shares):
    scene = ManagedScene(minNodes=1).train(0, 1, 2)
    scene.tell(0, batch=32)
    scene.tell(1, batch=32)
    assert scene.wait(1).status.history[-1].global_batch is None
    scene.tell(2, batch=32)
    for nodes, share in zip((2, 1), shares, strict=False):
        scene.wait(1).edit(replicas=nodes)
        for worker in scene.wait(5).members:
            scene.tell(worker, batch=share)
    warnings = [event.message for event in scene.wait(20).events if event.reason == "GlobalBatchChanged"]
    return [entry.global_batch for entry in scene.status.history], warnings


def test_a_global_batch_that_is_kept_is_shown_without_a_warning():
    assert batches_after_a_shrink(48) == ([96, 96], [])


def test_a_global_batch_that_changes_is_warned_of_once_even_after_a_round_that_showed_none():
    batches, (warning,) = batches_after_a_shrink(0, 32)
    assert batches == [96, None, 32]
    assert warning.startswith("The global batch is 32 on 1 node in round 3, after 96 on 3 in round 1.")
