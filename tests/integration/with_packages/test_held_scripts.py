"""Whatever a held script does about a restart by itself, it ends with the weights of its undisturbed stock run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.api import ROOT

# By script, how many steps it begins twice, or its error. One that can't resume exactly goes back to where it began.
BOTH = {"inside_autocast": 5, "on_an_unknown_release": 5, "skips_a_line": 2, "notes_the_time_in_a_loop": 2}
BOTH |= {"draws_another_rate_in_each_start": 7, "has_its_rate_edited": "lr is 0.1, but was 0.05"}
BOTH |= {"has_its_batch_size_edited": "the batch size is 4, but was 2"}
BOTH |= {"has_a_groups_rate_edited": "lr of parameter group 2 is 0.02, but was 0.01", "has_something_else_edited": 4}
BOTH |= {"has_its_schedule_edited": "the scheduler's step_size is 2, but was 1"}
CASES = {
    "transformers": BOTH
    | {"skips_a_turn": 2, "skips_an_unnamed_turn": 0, "skips_a_turn_of_map": 2, "repeats_both": 2}
    | {"keeps_the_best_of_each_fold": 14, "resumes_in_another_line": 0, "goes_on_from_an_earlier_job": 3}
    | {"skips_a_call_in_one_line": 2, "counts_only_the_turns_left": 0}
    | {"resumes_another_trials_checkpoint": 5, "collects_its_losses": 2, "lets_trainer_find_a_batch_size": 2}
    | {"draws_in_the_call": 5, "has_its_clipping_edited": "max_grad_norm is 1.0, but was 0.5"}
    | {"finds_a_batch_size": 2, "is_edited_in_a_loop": "dropout in is_edited_in_a_loop has changed"}
    | {"loads_the_weights_itself": "the script has already loaded its weights"},
    "lightning": BOTH
    | {"repeats_both": 4, "resumes_in_another_line": 2, "loads_its_best": 6, "tries_to_resume": 2}
    | {"seeds_once": 2, "saves_its_config": 2, "loads_its_own_rate": 2}
    | {"has_its_clipping_edited": "gradient_clip_val is 1.0, but was 0.5"}
    | {"has_its_rate_edited_after_a_search": "lr is 0.1, but was 0.05"}
    | {"has_its_batch_sampler_edited": "the batch size is 4, but was 2"}
    | {"loads_its_own_state_and_is_edited": "lr is 0.1, but was 0.05"},
}


@pytest.mark.parametrize("framework", CASES)
def test_it_resumes_where_that_is_exact_and_else_goes_back(tmp_path, framework):
    paths = f"{ROOT / 'operator'}:{os.environ['FRAMEWORKS']}"
    variables = {"PYTHONPATH": paths, "ELASTICJOB_RUN_ID": "run", "GROUP_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("held_scripts.py"), tmp_path, framework, *CASES[framework]]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr[-5000:]

    def compare(script):
        held, stock = (tmp_path / script / name for name in ("held", "stock"))
        if (held / "error").exists():
            return re.split(r", and |: |\. ", (held / "error").read_text())[1]
        ours, theirs = (torch.load(folder / "weights.pt")["0.weight"] for folder in (held, stock))
        steps = [(folder / "events").read_text().split().count("step") for folder in (held, stock)]
        return steps[0] - steps[1] if torch.equal(ours, theirs) else "other weights"

    assert {script: compare(script) for script in CASES[framework]} == CASES[framework]
