"""Whole rehearsals. `make recipes` has those of more scripts."""

import json
import signal
import subprocess

import pytest

from tests.integration.rehearsal.command import SCRIPT, rehearse, started, verdicts
from tests.support.api import ROOT
from tests.support.waiting import until

EXAMPLE = ROOT / "examples/in-place/train.py"


def listening_addresses(pids):
    lines = subprocess.check_output(["ss", "--listening", "--tcp", "--udp", "--numeric", "--processes"], text=True)
    own = (line for line in lines.splitlines() if any(f"pid={pid}," in line for pid in pids))
    return {line.split()[4].rpartition(":")[0] for line in own}


def test_the_example_is_safe_and_listens_only_on_loopback(tmp_path):
    addresses, page = set(), tmp_path / "run.html"
    with started("-o", "json", "--report", page, EXAMPLE, "--", "--checkpoint-dir={dir}") as (process, processes):
        for _ in process.stderr:
            addresses |= listening_addresses(processes())
        result = json.loads(process.stdout.read())
        assert (process.wait(), result["verdict"], processes()) == (0, "Safe", []), result
    assert addresses == {"127.0.0.1"}
    changes = [(c["cause"], c["nodesBefore"], c["nodes"], c["repeatedSteps"]) for c in result["changes"]]
    assert changes[:3] == [("shrink", 3, 1, 0), ("growth", 1, 3, 0), ("killed node", 3, 2, 0)]
    assert [change[:3] for change in changes[3:]] == [("loss of all nodes", 2, 1)]
    checks = {"OptimizerRestored", "GlobalBatch", "Samples", "WeightsAgree", "CheckpointsAgree"}
    assert verdicts(result, "Safe").keys() >= checks
    assert all(text in page.read_text() for text in ("Safe to run elastically", "It stayed at 240", "ScaledDown"))


def test_a_script_that_forgets_its_optimizer_and_its_place_in_the_data_is_not_safe():
    code, result = rehearse("--nodes=1:2", SCRIPT, "--", "{dir}", "no-optimizer", "no-skip")
    faults = verdicts(result, "Unsafe")
    assert (code, faults.keys()) == (1, {"OptimizerRestored", "LearningRate", "Samples"})
    assert "momentum_buffer" in faults["OptimizerRestored"]
    assert all(finding["advice"] for finding in result["findings"] if finding["check"] in faults)


def test_it_cannot_tell_if_the_script_crashes_undisturbed(tmp_path):
    code, result = rehearse("--nodes=1", "--logs", tmp_path, SCRIPT, "--", "{dir}", "crash")
    assert code == 2
    assert verdicts(result, "Unknown")["Run"].endswith("ValueError: the vocabulary is missing")
    assert "the vocabulary is missing" in next(tmp_path.glob("undisturbed-*.log")).read_text()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_process_outlives_it(tmp_path, number, code):
    (script := tmp_path / "train.py").write_text(
        "import pathlib, subprocess, sys, time\n"
        "subprocess.run('setsid sleep 600 &', shell=True)\n"
        "pathlib.Path(sys.argv[1]).touch()\n"
        "time.sleep(600)\n"
    )
    with started("--nodes=1", script, "--", tmp_path / "running") as (process, processes):
        until((tmp_path / "running").exists, "the script to run")
        assert len(processes()) > 4
        process.send_signal(number)
        assert process.wait() == code
        until(lambda: not processes(), "its processes to end")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["absent.py"], "'absent.py' does not exist"),
        (["--nodes=3:1", SCRIPT], "MIN <= MAX"),
        (["--nodes=1:500", SCRIPT], "MAX <= 16"),
        (["--python=/bin/true", SCRIPT], "not a Python with torch"),
        (["--report=/absent/run.html", SCRIPT], "/absent/run.html"),
        ([SCRIPT, "--epochs=3"], "No such option"),
    ],
)
def test_bad_input_is_no_verdict(words, complaint):
    with started(*words) as (process, _):
        output, errors = process.communicate()
    assert (process.returncode, output) == (2, "")
    assert complaint in errors
