"""What the rules make of an etcd in trouble."""

import pytest

from elasticjob.api import validation
from elasticjob.api.terms import Reason
from elasticjob.controller.membership.eviction import expired
from elasticjob.controller.planning.snapshot import Phase, Problem
from elasticjob.controller.planning.view import Outage
from tests.support.scene import TorchrunScene, make_job, make_state


@pytest.fixture
def scene():
    return TorchrunScene().train(0, 1, 2)


@pytest.mark.parametrize(
    ("silences", "evicted"),
    [
        ({"a": 9.9, "b": 0}, []),
        ({"a": 10, "b": 0}, ["a"]),
        ({"a": 10, "b": 11, "c": 1}, ["a", "b"]),
        ({"a": 10, "b": 9, "c": 9.5}, []),
        ({"a": 19}, []),
        ({"a": 20, "b": 20}, ["a", "b"]),
        ({}, []),
    ],
)
def test_a_member_is_blamed_only_if_another_was_heard_since_or_after_a_grace(silences, evicted):
    assert expired(silences, timeout=10) == evicted


def test_nobody_is_evicted_until_etcd_has_been_back_for_a_whole_timeout(scene):
    scene.outage = Outage(Reason.UNREACHABLE, "no answer")
    scene.silent.add(0)
    assert scene.wait(15).condition("RendezvousReady") == ("False", Reason.UNREACHABLE)
    assert scene.condition("Running") == ("True", "Training")
    scene.outage = None
    assert scene.wait(10).counters == (0, 0)
    assert scene.wait().counters == (0, 1)


@pytest.mark.parametrize("reason", [Reason.UNREACHABLE, Reason.STATE_UNREADABLE])
def test_an_etcd_that_stays_unusable_is_replaced_and_its_victims_are_not_charged(scene, reason):
    scene.outage = Outage(reason, "trouble")
    scene.exit(0, 1, "anything")
    scene.wait(21)
    assert scene.train(3, 4, 5).counters == (0, 0)
    assert scene.verdicts == ["RendezvousLost", None]


def test_an_etcd_that_lost_its_state_is_replaced(scene):
    scene.train(0, 1, 2)
    scene.state = make_state()
    assert scene.wait().workers == []


def test_a_new_group_waits_for_the_old_one_unless_its_node_is_gone(scene):
    scene.vanish(scene.etcd)
    assert scene.wait(20).workers == []
    scene.vanish(0, 1)
    assert scene.wait().workers == []
    scene.change(2, grace_left=-5)
    assert scene.wait().workers == [3, 4, 5]


def test_an_etcd_that_was_never_reached_is_reported_and_not_replaced():
    scene = TorchrunScene().wait()
    scene.outage = Outage(Reason.UNREACHABLE, "no answer")
    scene.wait(300)
    assert (scene.status.rendezvous_count, scene.condition("RendezvousReady")) == (1, ("False", Reason.UNREACHABLE))


def test_an_etcd_that_cannot_start_says_why_and_is_retried_slowly():
    scene = TorchrunScene().wait()
    scene.change(scene.etcd, phase=Phase.CREATING, problem=Problem("ImagePullFailed", "no such image"))
    assert scene.wait().condition("Stalled") == ("True", "ImagePullFailed")
    scene.change(scene.etcd, problem=None)
    scene.exit(scene.etcd, 2, "flag provided but not defined: -enable-v2")
    assert "enable-v2" in scene.wait(29).message("RendezvousReady")
    assert scene.wait(1).status.rendezvous_count == 2


@pytest.mark.parametrize(("launcher", "expected"), [("Managed", "a4f82d9005"), ("Torchrun", "ba947876bf")])
def test_a_specs_revision_never_changes_because_an_upgrade_would_then_restart_its_workers(launcher, expected):
    assert validation.revision(make_job(launcher=launcher).spec) == expected
