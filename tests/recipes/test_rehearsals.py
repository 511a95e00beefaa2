"""Rehearsals of sound and of faulty scripts, each of which must get its verdict for the right reason."""

import os

import pytest

from tests.integration.rehearsal.command import SCRIPT, rehearse, verdicts
from tests.support.api import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("habits", "faults", "notes"),
    [
        ("sound", [], ["RepeatedSteps"]),
        ("dropout", [], ["RepeatedSteps", "WeightsAgree"]),
        ("unseeded", [], ["RepeatedSteps", "Determinism"]),
        ("unseeded no-resume", ["WeightsRestored"], []),
        ("no-resume", ["WeightsRestored"], []),
        ("no-scheduler", ["LearningRate"], ["RepeatedSteps"]),
        ("own-batch", ["GlobalBatch"], ["RepeatedSteps"]),
        ("summed-loss", ["WeightsAgree"], ["RepeatedSteps"]),
        ("crash-later", ["Run"], []),
    ],
)
def test_a_script_that_is_restarted(habits, faults, notes):
    code, result = rehearse(SCRIPT, "--", "{dir}", *habits.split())
    assert (code, [*verdicts(result, "Unsafe")], [*verdicts(result, None)]) == (len(faults), faults, notes), result


@pytest.mark.parametrize(
    "words",
    [
        ["--nodes=2", EXAMPLES / "ddp/train.py", "--", "--checkpoint={dir}/saved.pt"],
        ["--resize-policy=InPlace", EXAMPLES / "lightning/train.py", "--", "{dir}"],
        [ROOT / "tests/support/sharded/script.py", "--", "{dir}", "--pause=0", "--interval=3600"],
    ],
    ids=["one size", "lightning", "sharded"],
)
def test_other_sound_scripts_are_safe_with_the_same_weights(words):
    code, result = rehearse(*words, PYTHONPATH=os.environ["FRAMEWORKS"])
    assert (code, "WeightsAgree" in verdicts(result, "Safe")) == (0, True), result


def test_a_checkpoint_outside_the_fresh_folder_is_no_fault_of_the_script(tmp_path):
    code, result = rehearse("--nodes=1:2", SCRIPT, "--", tmp_path, "sound")
    assert (code, verdicts(result, "Unknown")) == (
        2,
        {"Run": "The second run went on from the first one's checkpoint."},
    )
