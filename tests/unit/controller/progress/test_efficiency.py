"""How well a job has used its nodes, and which sizes pay."""

import pytest

from elasticjob.api import efficiency, goodput
from elasticjob.cli import report
from tests.support.managed_scene import ManagedScene


def train(scene, seconds, each, accumulation):
    return scene.take_steps(seconds, each, in_place=True, total=10_000, accumulation=accumulation)


def same_run(nodes):
    scene = ManagedScene(resizePolicy="InPlace", minNodes=1, maxNodes=4, replicas=nodes)
    return scene.train(*range(nodes))


@pytest.mark.parametrize(
    ("full", "accumulation", "sizes"), [(8, 1, [1, 2, 3, 4, 8]), (8, 4, [1, 2, 3, 4, 5, 6, 7, 8]), (4, 2, [1, 2, 3, 4])]
)
def test_these_sizes_pay(full, accumulation, sizes):
    assert efficiency.sizes_that_pay(full, accumulation) == sizes


def test_a_node_that_adds_nothing_lowers_the_efficiency_and_not_the_goodput():
    scene = train(same_run(4), 100, each=0.5, accumulation=1)
    used = scene.status.efficiency
    assert (used.share_of_node_time, used.share_of_full_pace) == pytest.approx((1, 1), abs=0.02)
    assert scene.message("Resizable") == "At any size, this is the run of 4 nodes."

    scene.vanish(3)
    used = train(scene, 102, each=1, accumulation=1).status.efficiency
    assert goodput.time_spent(scene.job, scene.now).goodput > 0.97
    assert (used.share_of_node_time, used.share_of_full_pace) == pytest.approx((6 / 7, 3 / 4), abs=0.03)
    assert scene.message("Resizable").endswith("3 nodes are no faster than 2. The nearest sizes that pay are 1, 2, 4.")
    line = dict(report.summary(scene.job, scene.now, ascii_only=True))["Efficiency"]
    assert line.startswith(f"{used.share_of_node_time:.1%} of its node time")


def test_a_job_that_has_never_had_its_full_size_is_measured_by_its_passes():
    used = train(same_run(3), 100, each=1, accumulation=2).status.efficiency
    assert (used.share_of_node_time, used.share_of_full_pace) == pytest.approx((8 / 9, 2 / 3), abs=0.02)


def test_a_script_whose_step_may_change_with_the_size_has_no_efficiency():
    assert ManagedScene().train(0, 1, 2).take_steps(30).status.efficiency is None
