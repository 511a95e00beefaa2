"""What a script turns out to be decides the job's mode, and finding that out is no failure."""

import pytest

from tests.support.managed_scene import ManagedScene

ERROR = "Traceback (most recent call last):\nTypeError: no such thing"


def exits(scene, cause, traceback="Traceback\nelasticjob.UnsupportedScript: The cause. The way out."):
    scene.report(scene.members[0], "failed", 1, traceback, cause)
    return scene.wait(8)


def same_run(**spec):
    return exits(ManagedScene(**spec).train(0, 1), "framework_found")


@pytest.mark.parametrize(
    ("policy", "mode"), [(None, "Auto"), ("Auto", "Auto"), ("InPlace", "SameRun"), ("Restart", "")]
)
def test_the_first_order_has_the_policys_mode(policy, mode):
    order = ManagedScene(resizePolicy=policy).train(0, 1).order
    assert (order.mode, order.full_nodes) == (mode, 3 if mode else 0)


def test_a_framework_that_is_found_below_the_full_size_costs_one_start_and_no_failure():
    scene = same_run()
    assert (scene.order.mode, scene.verdicts[0], scene.status.nodes) == ("SameRun", "FrameworkFound", 2)
    assert (scene.status.failures, scene.status.condition("Resizable").status) == (0, "True")


def test_a_framework_that_is_found_at_the_full_size_needs_no_new_round():
    scene = ManagedScene().train(0, 1, 2)
    scene.update(1, same_run=True)
    assert (scene.wait(5).status.resize_mode, scene.status.round) == ("SameRun", 1)


def test_a_script_that_is_not_exact_is_held_with_its_cause_and_waits_for_its_full_size():
    scene = exits(same_run(), "unsupported")
    assert scene.message("Resizable") == "The cause. The way out. The job trains only on its full size of 3 nodes."
    assert (scene.status.failures, scene.status.nodes, scene.status.last_failure) == (0, 0, None)
    scene.join(2)
    assert (scene.wait(5).order.mode, scene.status.nodes) == ("Held", 3)


def test_in_place_fails_where_auto_holds():
    scene = exits(ManagedScene(resizePolicy="InPlace").train(0, 1), "unsupported")
    assert (scene.status.state, scene.status.condition("Failed").reason) == ("Failed", "UnsupportedScript")


def test_ranks_whose_states_differ_hold_a_frameworks_job_and_fail_the_librarys():
    assert exits(same_run(), "state_differs").status.resize_mode == "Held"
    assert exits(ManagedScene().train(0, 1), "state_differs").status.condition("Failed").reason == "StateDiffers"


def test_loading_again_as_rank_0_is_no_failure():
    scene = exits(same_run(), "rank_zero_moved")
    assert (scene.verdicts[1], scene.status.failures, scene.order.mode) == ("RankZeroMoved", 0, "SameRun")


def test_a_checkpoint_that_is_refused_again_holds_no_job():
    scene, error = same_run(), "Traceback (most recent call last):\nelasticjob.CannotResume: lr is 0.2"
    exits(exits(scene, "cannot_resume", error), "cannot_resume", error)
    assert (scene.status.failures, scene.status.resize_mode, scene.status.faulty_nodes) == (2, "SameRun", [])


def test_an_exception_that_comes_again_at_once_gets_a_start_in_the_stock_loop():
    scene = exits(same_run(), "own", ERROR)
    assert (scene.status.failures, scene.status.resize_mode) == (1, "SameRun")
    assert (exits(scene, "own", ERROR).status.failures, scene.status.resize_mode) == (1, "Held")
    assert "TypeError: no such thing" in scene.message("Resizable")


def test_a_job_fails_only_once_the_stock_loop_has_failed_too():
    scene = exits(same_run(maxNodes=2, failurePolicy={"backoffLimit": 0}), "own", ERROR)
    assert (scene.status.state, scene.order.mode) == ("Running", "Held")
    assert exits(scene, "own", ERROR).status.condition("Failed").reason == "BackoffLimitExceeded"


def test_an_exception_now_and_then_holds_nothing():
    scene = same_run()
    for _ in range(2):
        exits(scene.wait(20).take_steps(2, in_place=True), "own", ERROR)
    assert (scene.status.failures, scene.status.resize_mode) == (2, "SameRun")
