import random

import pytest

from elasticjob.agent.diagnosis.paces import RecentSteps
from elasticjob.agent.in_worker.reports import StepTimes
from elasticjob.controller.progress.slow_ranks import is_slow
from elasticjob.controller.settings import Timeouts
from elasticjob.protocol.records import Pace
from tests.support.managed_scene import ManagedScene

REPLACE = {"slowNodes": "Replace"}


def pace(rank, busy_ms, loading_ms=0, samples=400):
    return Pace(rank, 1000 * busy_ms, 1000 * loading_ms, 0, 100, samples)


def run(scene, seconds, *busy_ms):
    for rank, worker in enumerate(scene.members):
        scene.tell(worker, paces=(pace(rank, busy_ms[rank]),))
    return scene.take_steps(seconds)


@pytest.mark.parametrize(
    ("paces", "expected"),
    [
        ([pace(0, 50), pace(1, 250), pace(2, 52)], "Rank 1 is 4.8 times as slow as the others, in computing: 250 ms"),
        ([pace(0, 75, 26), pace(1, 50, 1)], "Rank 0 is 1.5 times as slow as the others, in loading data: 75 ms"),
        ([pace(0, 100, samples=800), pace(1, 50), pace(2, 50)], None),
        ([pace(0, 200, samples=800), pace(1, 50), pace(2, 50)], "Rank 0 is 2.0 times as slow"),
        ([pace(0, 50), pace(1, 50), pace(2, 45, samples=100)], None),
        ([pace(0, 4), pace(1, 1)], None),
        ([pace(0, 900)], None),
    ],
)
def test_a_slow_rank_is_named_with_how_much_and_in_what(paces, expected):
    scene = ManagedScene().train(0, 1, 2)
    for row in paces:
        scene.tell(row.rank, paces=(row,))
    messages = [suspect.message[: len(expected or "")] for suspect in scene.take_steps(5).status.suspects or ()]
    assert messages == ([expected] if expected else [])


@pytest.mark.parametrize("seed", range(20))
def test_uneven_steps_and_rank_0s_logging_pass_and_half_as_much_again_does_not(seed):
    chance = random.Random(seed)

    def measure(factor, logs_every=10**6):
        recent, now = RecentSteps(0), 0
        for number in range(1, 600):
            seconds = 0.05 * factor * chance.uniform(0.6, 1.4) + (number % logs_every == 0)
            recent.add([StepTimes(now := now + seconds, seconds, 0, 0, 4)])
        return recent.pace()

    assert not is_slow(measure(1, logs_every=10), measure(1))
    assert is_slow(measure(1.5), measure(1))


def test_by_default_it_is_only_reported_once_and_goes_when_it_is_no_longer_true():
    scene = run(ManagedScene().train(0, 1, 2), 300, 50, 100, 50)
    assert ([suspect.reason for suspect in scene.status.suspects], scene.verdicts) == (["Slow"], [None])
    assert [event.reason for event in scene.events if event.warning] == ["Slow"]
    assert [rank.computing_seconds for rank in scene.status.progress.ranks] == [0.05, 0.1, 0.05]
    assert run(scene, 1, 50, 60, 50).status.suspects
    assert run(scene, 1, 50, 55, 50).status.suspects is None


def test_replace_moves_a_node_that_stays_slow_and_gives_up_if_the_rank_is_the_cause():
    scene = run(ManagedScene(failurePolicy=REPLACE).train(0, 1, 2), 50, 50, 100, 50)
    assert scene.workers == [0, 1, 2]
    scene.take_steps(15)
    assert (scene.workers, scene.verdicts[0], scene.orders[1].stop) == ([0, 2, 3], "NodeSlow", "drain")
    assert (scene.status.avoided_nodes, scene.counters) == (["node1"], (0, 0))
    scene.vanish(1)
    scene.timeouts = Timeouts(slow_node=10)
    (suspect,) = run(scene.train(3), 50, 50, 100, 50).status.suspects
    assert (scene.members, suspect.pod_name) == ([0, 2, 3], scene.name(2))
    assert "the cause is in the script or the data" in suspect.message


def test_replace_never_takes_the_job_below_its_minimum():
    scene = ManagedScene(minNodes=3, failurePolicy=REPLACE).train(0, 1, 2)
    scene.timeouts = Timeouts(slow_node=5)
    run(scene, 25, 50, 100, 50)
    assert (scene.verdicts, len(scene.status.suspects)) == ([None], 1)
