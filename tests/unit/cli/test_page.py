"""What `report` and `stacks` make of a job."""

import re
from html import unescape

from elasticjob.cli import page, stacks
from elasticjob.protocol.records import Pace, Place
from elasticjob.protocol.stacks import Frame, Stack
from tests.support.managed_scene import ManagedScene
from tests.support.scene import TorchrunScene

HOSTILE = '<script>alert("x")</script>'


def text_of(scene):
    html = page.of_job(scene.job, scene.now)
    assert not re.search(r"<script|src=|href=|url\(", html)
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", html, flags=re.DOTALL)).split())


def test_the_page_has_each_fault_with_its_cost_and_text_from_the_job_stays_text():
    scene = ManagedScene().train(0, 1, 2).take_steps(100, resumed_from=0)
    scene.tell(1, places=(Place(1, "stuck", where=HOSTILE),))
    scene.wait(59.5).take_steps(20).report(2, "failed", 1, f"ValueError: {HOSTILE}")
    scene.wait(10).tell(0, paces=(Pace(0, 80_000, 20_000, 5000, 0, 0),))
    text = text_of(scene.take_steps(30, resumed_from=200))
    assert f"1m50s Hung Rank 1 is at {HOSTILE}. 1m00s" in text
    assert f"on node2: exit code 1: ValueError: {HOSTILE} 30s, with 40 repeated steps" in text
    assert "Training: 2m09s Changes and failures: 10s Hangs: 1m00s Repeated steps: 20s" in text
    assert "Rank 0 80 ms busy" in text


def test_the_loss_is_drawn_by_step_with_each_change_marked():
    scene = ManagedScene().train(0, 1, 2).take_steps(30, resumed_from=0, loss=2.0)
    assert "Loss 2 " in text_of(scene)
    scene.report(2, "failed", 1)
    text = text_of(scene.wait(10).take_steps(30, resumed_from=50, loss=1.0))
    assert re.search(r"Loss by step 2 1\.5 1 Step 50: WorkerFailed Step 1 Step \d+ ", text)


def test_a_job_that_has_not_started_or_shows_no_steps_has_a_page_too():
    for scene in (ManagedScene(), TorchrunScene().train(0, 1, 2)):
        assert "No step has been seen." in text_of(scene)


def test_equal_stacks_are_printed_once_and_the_odd_one_first():
    loop, waiting = Frame("/app/train.py", 30, "train"), Frame("/usr/lib/python3/torch/distributed/c.py", 2, "barrier")
    found = [(f"pod-{rank // 2}", Stack(rank, 1, (waiting, loop))) for rank in (0, 1, 2, 4)]
    found.append(("pod-1", Stack(3, 1, (Frame("/app/train.py", 17, "read"), loop))))
    assert "\n".join(stacks.lines(found)).splitlines() == [
        "Rank 3 (pod-1):",
        "  > /app/train.py:30 in train",
        "  > /app/train.py:17 in read",
        "",
        "Ranks 0-2, 4 (pod-0, pod-1, pod-2), waiting in a collective:",
        "  > /app/train.py:30 in train",
        "    /usr/lib/python3/torch/distributed/c.py:2 in barrier",
    ]
