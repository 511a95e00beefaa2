"""Rehearsals of sound and of faulty scripts, each of which must get its verdict for the right reason."""

import os

import pytest

from tests.integration.rehearsal.command import SCRIPT, rehearse, verdicts
from tests.support.api import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("habits", "faults", "doubts", "notes"),
    [
        ("sound", [], [], []),
        ("dropout", [], [], ["Dropout"]),
        ("bfloat16", [], [], []),
        ("unseeded", [], ["Determinism"], []),
        ("unseeded no-resume", ["WeightsRestored"], [], []),
        ("no-resume", ["WeightsRestored"], [], []),
        ("no-scheduler", ["LearningRate"], [], []),
        ("no-plateau", ["LearningRate"], [], []),
        ("no-average", ["CheckpointsAgree"], [], []),
        ("own-batch", ["GlobalBatch"], [], []),
        ("summed-loss dropout", ["WeightsAgree"], [], ["Dropout"]),
        ("slightly-off", ["WeightsAgree"], [], []),
        ("crash-later", ["Run"], [], []),
    ],
)
def test_a_script_that_is_restarted(habits, faults, doubts, notes):
    code, result = rehearse(SCRIPT, "--", "{dir}", *habits.split())
    found = [[*verdicts(result, verdict).keys() - {"RepeatedSteps"}] for verdict in ("Unsafe", "Unknown", None)]
    assert (code, found) == (len(faults) + 2 * len(doubts), [faults, doubts, notes]), result


def test_a_script_that_resumes_only_with_a_flag_is_told_to_give_it_and_is_then_safe():
    script = [SCRIPT, "--", "{dir}", "resumes-by-flag"]
    code, result = rehearse("--nodes=1:2", *script)
    assert (code, "DidNotResume" in verdicts(result, "Unsafe")["WeightsRestored"]) == (1, True), result
    assert "--resume-arg" in result["findings"][0]["advice"]
    code, result = rehearse("--nodes=1:2", "--resume-arg=--resume", *script)
    assert code == 0, result


def test_a_hang_is_shown_with_its_stacks():
    code, result = rehearse("--nodes=1:2", "--timeout=45", SCRIPT, "--", "{dir}", "hang-later")
    line = SCRIPT.read_text().splitlines().index("    threading.Event().wait()") + 1
    assert (code, "stopped stepping after the shrink" in verdicts(result, "Unsafe")["Run"]) == (1, True), result
    assert f"> {SCRIPT}:{line} in <module>" in result["stacks"]


def test_a_script_that_cannot_be_resized_is_rehearsed_as_held(tmp_path):
    text = (EXAMPLES / "lightning/train.py").read_text().replace("num_nodes=3,", "")
    mixing = "(points,) = batch\n        points = points + self.all_gather(points).mean((0, 1))"
    (script := tmp_path / "train.py").write_text(text.replace("(points,) = batch", mixing))
    code, result = rehearse("--nodes=1:2", script, "--", "{dir}", PYTHONPATH=os.environ["FRAMEWORKS"])
    assert (code, result["resizeMode"]) == (0, "Held"), result
    assert "full size of 2 nodes" in verdicts(result, None)["Resizable"]
    changes = [(change["cause"], change["nodes"]) for change in result["changes"]]
    assert changes[-3:] == [("replacement", 2), ("killed node", 2), ("loss of all nodes", 2)]


@pytest.mark.parametrize(
    "words",
    [
        ["--nodes=2", EXAMPLES / "ddp/train.py", "--", "--checkpoint={dir}/saved.pt"],
        ["--nodes=1:2", EXAMPLES / "lightning/train.py", "--", "{dir}"],
        [ROOT / "tests/support/sharded/script.py", "--", "{dir}", "--pause=0", "--interval=3600"],
    ],
    ids=["one size", "lightning", "sharded"],
)
def test_other_sound_scripts_are_safe_with_the_same_weights(words):
    code, result = rehearse(*words, PYTHONPATH=os.environ["FRAMEWORKS"])
    assert (code, verdicts(result, "Safe").keys() >= {"WeightsAgree", "CheckpointsAgree"}) == (0, True), result


def test_a_checkpoint_outside_the_fresh_folder_is_no_fault_of_the_script(tmp_path):
    code, result = rehearse("--nodes=1:2", SCRIPT, "--", tmp_path, "sound")
    assert (code, verdicts(result, "Unknown")) == (
        2,
        {"Run": "The second run went on from the first one's checkpoint."},
    )
