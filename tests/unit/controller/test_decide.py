"""The trace by which a decision can be followed in the debug log."""

from dataclasses import replace

from elasticjob.controller.decide import decide
from tests.support.managed_scene import ManagedScene


def test_the_trace_names_only_the_rules_that_acted_with_what_each_did_and_changes_nothing():
    scene = ManagedScene().train(0, 1, 2)
    assert decide(scene.snapshot(), scene.now, traced=True).trace == ()
    scene.delete(1, grace=1)
    snapshot = scene.snapshot()
    traced = decide(snapshot, scene.now, traced=True)
    did = dict(line.split(": ", 1) for line in traced.trace)
    assert list(did) == ["eviction.drop_lost", "sizing.grow", "orders.give", "comparison.compare", "conditions.report"]
    assert "status.history.1.verdict: PodLost" in did["eviction.drop_lost"]
    assert f"status.workers.{scene.name(1)}: removed" in did["eviction.drop_lost"]
    assert did["orders.give"] == "action.Round(1, drain): added"
    assert replace(traced, trace=()) == decide(snapshot, scene.now)


def test_a_line_of_the_trace_stays_short_in_a_large_job():
    scene = ManagedScene(maxNodes=1000)
    (line,) = (line for line in decide(scene.snapshot(), scene.now, traced=True).trace if "sizing.grow" in line)
    assert line.endswith("and 981 more")
