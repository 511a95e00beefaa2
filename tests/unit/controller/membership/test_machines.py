"""Machines that are about to be removed, and faulty ones under an autoscaler."""

from dataclasses import replace
from datetime import timedelta

import pytest

from elasticjob.api.job import MARKER
from elasticjob.api.status import NodeFault
from elasticjob.controller.membership.machines import Machines
from elasticjob.controller.planning.snapshot import Phase, Problem
from tests.support.managed_scene import ManagedScene
from tests.support.scene import START, TorchrunScene

TAINTED = {"reason_to_leave": "it is tainted with ToBeDeletedByClusterAutoscaler"}
DISRUPTED = {"reason_to_leave": "it is tainted with karpenter.sh/disrupted"}


def training():
    return ManagedScene(library=True).train(0, 1, 2).take_steps(2, in_place=True)


def test_a_member_on_a_tainted_machine_trains_on_until_it_is_swapped():
    scene = training()
    scene.change(1, **TAINTED)
    assert (scene.wait(5).members, scene.workers) == ([0, 1, 2], [0, 1, 2, 3])
    scene.join(3)
    assert (scene.wait(3).members, scene.order.preparation, scene.counters) == ([0, 2, 3], 1, (0, 0))


def test_a_job_at_its_minimum_trains_on_while_karpenter_launches_a_machine():
    scene = ManagedScene(library=True, minNodes=3).train(0, 1, 2).take_steps(2, in_place=True)
    scene.change(1, **DISRUPTED)
    scene.wait(2).change(3, problem=Problem("Unschedulable", "no room", False))
    for _ in range(60):
        scene.take_steps(1, in_place=True).wait(10)
    assert (scene.members, scene.workers, scene.status.round) == ([0, 1, 2], [0, 1, 2, 3], 1)
    scene.change(3, problem=None)
    scene.join(3)
    assert (scene.wait(5).members, scene.workers, scene.order.preparation) == ([0, 2, 3], [0, 2, 3], 1)


def test_each_replacement_frees_one_member_and_the_others_go_if_karpenter_lifts_its_taint():
    scene = training()
    for pod in (1, 2):
        scene.change(pod, **DISRUPTED)
    scene.wait(2).join(3)
    assert (scene.wait(5).members, scene.workers) == ([0, 2, 3], [0, 2, 3, 4])
    scene.change(2, reason_to_leave=None)
    assert (scene.wait(5).members, scene.workers, scene.status.round) == ([0, 2, 3], [0, 2, 3], 2)


def test_etcd_moves_first_and_the_last_holder_only_once_another_has_the_state():
    scene = training()
    for pod in (0, 1, 2, first := scene.etcd):
        scene.change(pod, **TAINTED)
    assert [name for name, pod in scene.wait().pods.items() if pod.deleting] == [first]
    assert [scene.wait(5).pods[scene.name(worker)].deleting for worker in range(3)] == [True, True, False]
    scene.join(3, 4)
    scene.wait(3).take_steps(2, in_place=True).wait(2).join(5)
    assert (scene.wait(3).members, scene.lost_its_state) == ([3, 4, 5], False)


def test_torchrun_loses_the_worker_and_keeps_its_etcd():
    scene = TorchrunScene().train(0, 1, 2)
    for pod in (2, etcd := scene.etcd):
        scene.change(pod, **TAINTED)
    assert (scene.wait(2).workers, scene.etcd, scene.counters) == ([0, 1, 3], etcd, (0, 0))


def with_a_faulty_machine(scene):
    for _ in range(2):
        scene.report(1, "failed", 1, "RuntimeError: uncorrectable ECC error")
        scene.wait(7)
    (marker,) = (pod for pod in scene.pods.values() if pod.role == MARKER)
    assert marker.node == "node1"
    return marker.name


def test_a_marker_that_is_evicted_is_not_put_back():
    scene = training()
    scene.delete(marker := with_a_faulty_machine(scene))
    scene.wait().vanish(marker)
    assert (marker in scene.wait(5).pods, scene.status.faulty_nodes) == (False, [])
    assert scene.status.avoided_nodes == ["node1"]


def test_a_job_waits_for_the_autoscaler_before_it_goes_back_to_a_faulty_machine():
    class Autoscaled(ManagedScene):
        def snapshot(self):
            return replace(super().snapshot(), machine_start_seconds=120)

    scene = Autoscaled(minNodes=3).train(0, 1, 2)
    marker = with_a_faulty_machine(scene)
    scene.change(3, problem=Problem("Unschedulable", "no room", False))
    assert scene.wait(100).status.faulty_nodes == ["node1"]
    assert (scene.wait(30).status.faulty_nodes, scene.pods[marker].deleting) == ([], True)


def test_an_etcd_that_may_not_run_as_root_is_replaced_without_a_warning():
    scene = ManagedScene().wait(1)
    scene.change(first := scene.etcd, phase=Phase.CREATING, problem=Problem("RunsAsRoot", "it would", False))
    assert scene.train(0, 1, 2).etcd != first
    assert [event for event in scene.events if event.warning] == []


def test_torchrun_warns_once_of_a_command_that_skips_nvidias_entry_point():
    for container, warnings in (({}, 1), ({"command": None, "args": ["torchrun", "train.py"]}, 0)):
        scene = TorchrunScene(container={"image": "nvcr.io/nvidia/pytorch:25.10-py3"} | container).train(0, 1, 2)
        assert [event.reason for event in scene.events].count("EntryPointSkipped") == warnings


CORDONED, FAULT = {"unschedulable": True}, [{"type": "GpuMemWatch", "status": "True"}]


@pytest.mark.parametrize(
    ("spec", "conditions", "tolerated", "reason"),
    [
        (CORDONED, FAULT, [], "bad is cordoned with the condition GpuMemWatch"),
        ({"taints": [{"key": "going", "effect": "NoSchedule"}]}, [], [], "bad is tainted with going"),
        ({"taints": [{"key": "going", "effect": "PreferNoSchedule"}]}, [], [], None),
        ({}, FAULT, [], None),
        (CORDONED, [{"type": "GpuMemWatch", "status": "False"}, {"type": "Ready", "status": "True"}], [], None),
        (CORDONED, FAULT, ["node.kubernetes.io/unschedulable"], None),
        (CORDONED, FAULT, [""], None),
    ],
)
def test_a_machine_is_left_only_if_the_replacement_cannot_land_there(spec, conditions, tolerated, reason):
    machines = Machines(None, ["going"], ["GpuMemWatch"])
    node = {"metadata": {"name": "bad"}, "spec": spec, "status": {"conditions": conditions}}
    machines.listed([machines.trim(node)], 1)
    assert machines.reason_to_leave("bad", tolerated) == reason


def test_ranks_follow_the_topology_from_rank_0_on():
    scene = ManagedScene(library=True, maxNodes=5, replicas=4).wait(3)
    for pod, place in enumerate(["b1", "a1", "b2", "b1"]):
        scene.change(pod, topology=tuple(place))
    assert scene.train(0, 1, 2, 3).take_steps(2, in_place=True).members == [0, 3, 2, 1]
    scene.edit(replicas=5)
    scene.wait(2).change(4, topology=("b", "2"))
    scene.join(4)
    assert (scene.wait(3).members, scene.order.preparation) == ([0, 3, 2, 4, 1], 1)


def test_a_machines_topology_is_that_of_the_listed_labels():
    machines, labels = Machines(None, [], [], ["zone", "block", "rack"]), {"rack": "7", "zone": "a", "other": "b"}
    machines.listed([machines.trim({"metadata": {"name": "one", "labels": labels}, "spec": {}})], 1)
    assert (machines.topology_of("one"), machines.topology_of("another")) == (("a", "", "7"), ())


def test_a_machine_that_any_job_has_proved_faulty_is_avoided_for_a_day():
    machines = Machines(None, [], [])
    machines.note_faults([NodeFault(node_name="bad", time=START, message="")])
    assert [machines.to_avoid(START + timedelta(hours=hours)) for hours in (23, 25)] == [["bad"], []]
