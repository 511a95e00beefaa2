import pytest

from elasticjob.agent.diagnosis.pauses import Observation, Pauses
from elasticjob.protocol.stacks import Frame, Stack


def seen(*functions, batches=0, written=0, file="/app/train.py"):
    return Observation(Stack(0, 1, tuple(Frame(file, 1, name) for name in functions)), batches, written)


def verdicts(pauses, observe, until):
    """What it makes of a pause after each ten seconds, and when that changes."""
    changes = {}
    for seconds in range(10, until, 10):
        place = pauses.observe(observe(seconds), seconds)
        changes.setdefault(place.where if place.doing == "working" else place.doing, seconds)
    return changes


@pytest.mark.parametrize(
    ("observe", "expected"),
    [
        (lambda _: seen("read"), {"stuck": 10}),
        (lambda t: seen("read", written=1000 * t), {"stuck": 10}),
        (lambda t: seen("read", batches=t), {"stuck": 10, "reading batches": 20}),
        (lambda t: seen("write", written=t << 20), {"stuck": 10, "writing files": 20}),
        (lambda t: seen(f"layer{t}"), {"stuck": 10, "computing": 20}),
        (lambda _: seen("sleep", "run_evaluation"), {"evaluating": 10, "stuck": 600}),
        (lambda _: seen("fsync", "_save_checkpoint"), {"saving": 10, "stuck": 600}),
        (lambda _: seen("checkpoint", file="/torch/utils/checkpoint.py"), {"stuck": 10}),
        (lambda _: seen("retrieval"), {"stuck": 10}),
    ],
)
def test_work_between_steps_is_told_from_a_hang(observe, expected):
    assert verdicts(Pauses(), observe, 700) == expected


def test_a_place_that_has_ended_by_itself_gets_half_as_long_again_and_no_other_does():
    pauses = Pauses()
    verdicts(pauses, lambda _: seen("upload"), 60)
    pauses.end()
    assert verdicts(pauses, lambda _: seen("upload"), 200) == {
        "where it has paused for as long before": 10,
        "stuck": 80,
    }
    pauses.end()
    assert verdicts(pauses, lambda _: seen("read"), 60) == {"stuck": 10}
