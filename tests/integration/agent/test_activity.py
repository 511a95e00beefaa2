"""What real agents see of an unchanged script: its pace, its stacks, and how far it went back."""

import json
import os
import signal
import subprocess

from elasticjob.protocol import records, stacks
from elasticjob.protocol.records import Activity, Progress
from tests.support.api import ROOT

SCRIPT = ROOT / "tests/e2e/scripts/troubled.py"


def start(stage, *words):
    (stage.folder / "steps").mkdir()
    for pod in "ab":
        stage.launch(pod, "torchrun", SCRIPT, stage.folder, *words, warm=True)
    return stage.begin("a", "b")


def cause(stage, **trouble):
    stage.write("next", json.dumps(trouble)).rename(stage.folder / "trouble")


def reported(stage, field):
    found = [stage.read(Activity, records.ACTIVITY + pod) for pod in "ab"]
    rows = [row for activity in found if activity for row in getattr(activity, field)]
    return len(rows) == 2 and rows


def ask(stage, pod):
    (stack,) = stacks.from_json(subprocess.check_output(["sh", stage.folder / f"{pod}.home/run/stacks"], env={}))
    return stack


def test_the_slow_rank_is_busy_while_the_other_waits_and_every_kind_of_hang_has_its_line(stage):
    cause(stage, rank=1, factor=4, within="loading")
    start(stage, "loaders", "library")
    quick, slow = stage.until(lambda: reported(stage, "paces"), "the paces")
    assert slow.loading > quick.loading + 100_000
    assert quick.waiting > slow.waiting + 100_000

    cause(stage, rank=1, hang="sleep", within="loading")
    victim, culprit = stage.until(lambda: reported(stage, "places"), "the places")
    assert (victim.doing, culprit.doing, stacks.odd_ones([victim, culprit])) == ("waiting", "stuck", [culprit])
    assert culprit.where.startswith(f"{SCRIPT}:")
    assert culprit.where.endswith(" in suffer, in a DataLoader's process")
    assert victim.collectives > culprit.collectives > 0

    os.kill(pid := ask(stage, "b").pid, signal.SIGSTOP)
    stage.until(lambda: ask(stage, "b").is_frozen, "it to be seen frozen")
    os.kill(pid, signal.SIGCONT)
    (stage.folder / "trouble").unlink()
    stage.until(lambda: not reported(stage, "places"), "the hang to end")

    cause(stage, rank=0, hang="interpreter")
    stage.until(lambda: not (stack := ask(stage, "a")).collectives and stack.frames, "a stack by the signal")
    assert ask(stage, "a").frames[0].function == "suffer"
    (stage.folder / "trouble").unlink()
    steps = stage.read(Progress, records.PROGRESS).steps
    stage.until(lambda: stage.read(Progress, records.PROGRESS).steps > steps + 5, "training to go on")


def test_a_restarted_script_says_how_far_it_went_back(stage):
    def progress(number, beyond=0):
        found = stage.read(Progress, records.PROGRESS)
        return found and found.round == number and found.steps > beyond and found

    start(stage, "resumes")
    for number, reached, resumed_from in ((1, 5, 0), (2, 105, 100)):
        stage.until(lambda number=number, reached=reached: progress(number, reached), "some steps")
        stage.stop("abort")
        assert {stage.outcome(pod).result for pod in "ab"} == {"stopped"}
        steps = progress(number).steps
        stage.begin("a", "b", steps=steps)
        after = stage.until(lambda number=number: progress(number + 1), "the next round")
        assert (after.resumed_from, after.lost) == (resumed_from, steps - resumed_from)
        assert after.stall_ms > 0
