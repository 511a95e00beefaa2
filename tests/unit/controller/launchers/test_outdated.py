"""A job whose agents speak another protocol is never harmed, and says what to do."""

from elasticjob.protocol.records import PROTOCOL
from tests.support.managed_scene import ManagedScene


def upgraded(library=True, **spec):
    scene = ManagedScene(library, **{"minNodes": 1} | spec).train(0, 1, 2).take_steps(2, in_place=library)
    scene.agent_image = "agent:2"
    for worker in scene.agents:
        scene.update(worker, protocol=1)
    return scene.wait()


def test_it_trains_on_whatever_size_is_asked_for_and_succeeds():
    scene = upgraded(maxNodes=4, replicas=3)
    assert scene.condition("AgentOutdated") == ("True", "OtherProtocol")
    assert "Suspend it and resume it" in scene.message("AgentOutdated")
    for edit in ({"replicas": 4}, {"replicas": 1}, {"allowed_nodes": [1, 2]}):
        scene.edit(**edit)
        assert (scene.wait(60).verdicts, scene.workers) == ([None], [0, 1, 2])
    for worker in scene.members:
        scene.report(worker, "succeeded")
    assert scene.wait(15).status.state == "Succeeded"


def test_after_a_loss_it_goes_on_with_its_survivors_and_gets_no_new_pod():
    scene = upgraded()
    scene.vanish(0)
    assert (scene.wait(30).workers, scene.status.nodes, scene.counters) == ([1, 2], 2, (0, 0))
    assert not scene.lost_its_state


def test_a_suspension_gives_it_the_operators_agent():
    scene = upgraded()
    scene.edit(suspend=True)
    assert (scene.wait().status.agent_image, scene.condition("AgentOutdated")) == (None, None)
    scene.vanish(0, 1, 2)
    scene.wait(15).edit(suspend=False)
    assert (scene.train(3, 4, 5).status.nodes, scene.status.agent_image) == (3, "agent:2")


def test_pods_that_have_not_trained_yet_are_replaced_and_never_begin_a_round():
    scene = ManagedScene(protocol=1).wait(1)
    scene.agent_image = "agent:2"
    scene.join(0, 1, 2)
    assert (scene.wait(2).workers, scene.status.round, scene.status.agent_image) == ([3, 4, 5], 0, "agent:2")
    scene.vanish(0, 1, 2)
    scene.protocol = PROTOCOL
    assert (scene.train(3, 4, 5).status.nodes, scene.condition("AgentOutdated")) == (3, None)


def test_an_operator_whose_own_image_has_another_agent_does_not_replace_pods_for_ever():
    scene = ManagedScene(protocol=1).train(0, 1, 2)
    assert (scene.workers, scene.status.round, scene.condition("AgentOutdated")[0]) == ([0, 1, 2], 0, "True")
    assert "agent.image" in scene.message("AgentOutdated")


def test_a_member_that_was_silent_for_a_moment_is_let_in_again():
    scene = upgraded(minNodes=3, heartbeatTimeoutSeconds=30)
    scene.silent.add(0)
    assert scene.wait(4).status.workers[0].set_aside
    scene.silent.clear()
    assert (sorted(scene.wait(5).members), scene.status.nodes) == ([0, 1, 2], 3)


def test_below_its_minimum_a_script_that_restarts_gets_new_pods_with_the_operators_agent():
    scene = upgraded(library=False, minNodes=3)
    scene.vanish(0)
    assert (scene.wait(15).workers, scene.status.agent_image) == ([3, 4, 5], "agent:2")


def test_below_its_minimum_a_job_keeps_its_holders_until_they_have_saved():
    scene = upgraded(minNodes=3)
    scene.vanish(0)
    assert scene.wait(60).workers == [1, 2]
    assert "Lower minNodes" in scene.message("AgentOutdated")
    scene.update(1, saved_step=7)
    assert (scene.wait().workers, scene.status.agent_image) == ([3, 4, 5], "agent:2")
