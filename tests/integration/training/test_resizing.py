"""The in-script library under real agents. `make compat` runs these on other releases of torch, and with
TEST_DEVICE=cuda they use a GPU and NCCL.
"""

import os
import re
import signal
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from tests.integration.training.job import Job
from tests.support import resizable
from tests.support.agents import BIN
from tests.support.api import ROOT
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("pods", "procs", "options"),
    [("abc", 1, ["--loaders=1"]), ("ab", 2, ["--micro=2", "--scaler"])],
    ids=["3x1", "2x2"],
)
def test_a_fault_at_any_point_of_a_step_costs_no_step_and_no_survivors_process(stage, pods, procs, options):
    job = Job(stage, pods, "--interval=0.1", *options, procs=procs)
    job.train(pods)
    points = ["forward", "backward", "stepped", "handover", "checkpoint"]
    faults = [(point, place) for point in points for place in (-1, 0)]
    for number, (point, place) in enumerate(faults):
        victim, fault = pods[place], "SIGSTOP" if number % 4 in (0, 3) else "SIGKILL"
        survivors = pods.replace(victim, "")
        if point == "handover":
            # The last node falls behind. Then it, or the node that brings it up to date, is lost midway.
            job.drain()
            job.train(pods[:-1])
            job.drain()
            job.arm(victim, point, fault)
            job.begin(pods)
        else:
            job.arm(victim, point, fault)
        before = [job.pid(pod) for pod in survivors]
        job.lose(victim)
        if point != "handover" or victim != pods[:-1]:  # else the only whole copy is in the victim's other process
            # Of the steps that any survivor has committed. The victim may have been one ahead.
            assert job.train(survivors, steps=0).lost == 0, (point, victim)
            job.drain()
        assert job.train(pods).lost == 0, (point, victim)
        assert [job.pid(pod) for pod in survivors] == before, (point, victim)
    job.finish(len(pods) * procs)
    assert sorted(path.suffix for path in stage.folder.glob("saved/*")) == [".pt", ".pt", ".record", ".record"]


def test_dirty_ranks_never_donate_and_the_last_holders_save_before_they_leave(stage):
    job = Job(stage, "ab", "--interval=3600", "--log-before-commit")
    job.train("ab", commits=5)
    job.drain()  # at a commit, although most of a step's waiting is between the optimizer and that
    assert job.train("ba").lost == 0

    # The survivor has stepped, and is waiting for the other to log. Only a checkpoint is whole.
    job.arm("a", "stepped", "SIGSTOP")
    stage.until(lambda: not (stage.folder / "fault-a").exists(), "a to freeze")
    stage.until(lambda: len({(stage.folder / f"stepped-{pod}").read_text() for pod in "ab"}) == 1, "b to step")
    job.lose("a")
    assert stage.registration("b").state_step is None
    reached, saved = job.progress.steps, max(int(path.stem[5:]) for path in stage.folder.glob("saved/*.pt"))
    assert job.train("b").lost == reached - saved > 0

    # It is told to leave while its folder can't be used. It says so, and saves when it can.
    saved = (stage.folder / "saved").rename(stage.folder / "away")
    blocker = stage.write("saved", "")
    stage.agents["b"].terminate()
    assert "File exists" in stage.until(lambda: stage.registration("b").storage_problem, "the problem")
    assert stage.registration("b").state_step == job.progress.steps
    blocker.unlink()
    saved.rename(blocker)
    assert (stage.outcome("b").result, stage.agents["b"].wait(60)) == ("left", 143)
    assert (stage.folder / f"saved/step-{job.progress.steps:09d}.pt").exists()
    stage.stop("abort")
    assert job.train("a").lost == 0
    job.finish(1)


def test_newcomers_load_ahead_errors_are_reported_and_a_lost_state_is_named(stage):
    job = Job(stage, "a")
    assert job.train("a").total == 4 * 10**6
    job.launch("b")
    stage.until(lambda: stage.registration("b"), "b to register")
    assert "starts ahead of its round" in stage.log("b")
    job.drain()
    job.train("ab")
    assert stage.until(lambda: job.progress.stall_ms, "the stall")

    first = job.pid("a")
    job.arm("b", "backward", "raise")
    cause, peer = stage.outcome("b"), stage.outcome("a")
    assert (cause.result, cause.rank, cause.exit_code, cause.cause) == ("failed", 1, 1, "own")
    assert cause.traceback.endswith("ValueError: bad batch in b\n")
    assert (peer.result, peer.cause) == ("failed", "peer")

    # A worker that does not come out of its step is restarted, and rejoins.
    job.train("ab")
    job.arm("b", "forward", "SIGSTOP")
    stage.until(lambda: not (stage.folder / "fault-b").exists(), "b to freeze")
    stage.stop("abort", grace=0)
    assert job.train("ab").lost == 0
    assert "will be restarted" in stage.log("b")
    assert job.pid("a") == first

    job.arm("b", "forward", "SIGKILL")
    job.lose("b")
    job.begin("b")
    assert re.search(
        r"elasticjob.StateLost: The job had reached step \d+.*checkpoint_dir", stage.outcome("b").traceback
    )


def test_a_peer_that_freezes_while_the_group_forms_holds_nobody_up(stage):
    job = Job(stage, "abc")
    job.train("abc")
    pids = [job.pid(pod) for pod in "abc"]
    for frozen in (0, 2):
        job.drain()
        os.kill(pids[frozen], signal.SIGSTOP)
        job.begin("abc")
        survivors = "abc".replace("abc"[frozen], "")
        stage.until(lambda: all(stage.registration(pod).running for pod in "abc"), "the round to begin")
        stage.stop("abort")
        assert job.train(survivors).lost == 0
        os.kill(pids[frozen], signal.SIGCONT)
        job.drain()
        job.train("abc")
    assert [job.pid(pod) for pod in "abc"] == pids
    job.finish(3)


@pytest.mark.skipif(os.environ.get("TEST_DEVICE") == "cuda", reason="for jobs that train over gloo")
def test_a_transfer_that_gloo_never_gives_up_is_left_behind(stage):
    job = Job(stage, "ab")
    job.train("ab")
    survivor = job.pid("a")
    job.arm("b", "bulk", "SIGSTOP")
    stage.write("bulk", "")
    job.lose("b")
    assert job.train("ab").lost == 0
    assert job.pid("a") == survivor
    job.finish(2)


@pytest.mark.parametrize("stops", [("abort", "abort", "drain", "drain"), ("switch",)], ids=["stopped", "prepared"])
def test_a_hundred_resizes_leak_nothing(stage, stops):
    job = Job(stage, "ab", "--timeout=15")  # now and then gloo holds a thread for this long
    job.train("ab")
    agent = Path("/proc", (stage.folder / "a.home/run/agent.pid").read_text().strip())

    def resize(times, stops=stops):
        for number in range(times):
            pods, stop = "ab" if number % 2 else "a", stops[number % len(stops)]
            if stop == "switch":
                job.change(pods, commits=1)
            else:
                stage.stop(stop)
                job.train(pods, commits=1)

    def census():
        stage.write("census", "")
        resize(2, stops=["drain"])
        (stage.folder / "census").unlink()
        worker = map(int, re.findall(r"^census (.*)", stage.log("a"), re.MULTILINE)[-1].split())
        counts = dict(zip(("threads", "descriptors", "objects", "bytes"), worker, strict=True))
        counts["b's threads"] = int(re.findall(r"^census (\d+)", stage.log("b"), re.MULTILINE)[-1])
        return counts | {f"agent's {kind}": len(list((agent / kind).iterdir())) for kind in ("task", "fd")}

    # The first failed collective, like the first resize, fills some caches.
    job.arm("b", "forward", "SIGKILL")
    stage.outcome("a")
    resize(4, stops=["drain"])
    counts = [census()]
    for _ in range(5):
        resize(20)
        counts.append(census())
    # A table that grows now and then shows in one or two of the five spans. A leak shows in all.
    for name, allowed in {"objects": 10, "bytes": 80_000}.items():
        assert sorted(later[name] - earlier[name] for earlier, later in pairwise(counts))[1] < allowed, counts

    def is_back_to_normal():
        """Anything that leaked once in each resize would show as 100. A thread may be just ending."""
        counts.append(census())
        return all(counts[-1][name] - counts[0][name] <= 2 for name in counts[0].keys() - {"objects", "bytes"})

    until(is_back_to_normal, "no growth", timeout=60, explain=lambda: counts)
    job.finish(2)


def test_the_same_script_runs_under_stock_torchrun_and_resumes_under_plain_python(tmp_path):
    (tmp_path / "steps").mkdir()
    script = [resizable.__file__, tmp_path, "--interval=3600"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "operator"), "GLOO_SOCKET_IFNAME": "lo", "ELASTICJOB_POD_NAME": "a"}
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    log = tmp_path / "steps/a"
    with subprocess.Popen([BIN / "torchrun", *flags, *script], env=env) as torchrun:
        try:
            until(lambda: log.exists() and log.read_text().count("\n") > 5, "some steps")
        finally:
            torchrun.terminate()
    assert max(int(path.stem[5:]) for path in tmp_path.glob("saved/*.pt")) >= log.read_text().count("\n")

    (tmp_path / "finish").touch()
    resumed = subprocess.run([BIN / "python", *script], env=env, check=True, capture_output=True, text=True)
    assert "Resuming from" in resumed.stderr
    resizable.assert_undisturbed(tmp_path / "result-0.pt")
