"""More kinds of data with which a held job is killed and resumed, against the stock framework's undisturbed run."""

import pytest

from tests.integration.with_packages.test_held_resumption import assert_exact, batches_of

RELOADING = ["persistent evaluating reloaded", "reloaded resampled", "reloaded mined saving", "reloaded counted"]
BOTH = ["sharded", "persistent evaluating buffered"]
CASES = {
    "transformers": [*BOTH, "buffered", "shuffling", "persistent masking shuffling", "drawing"],
    "lightning": [*BOTH, "plain", "stream", "cycled", "persistent limited shuffling"],
}
RESPLIT = {
    "transformers": ["resplit shared", "resplit stream"],
    "lightning": ["resplit shared", "resplit saving", "resplit reloaded", "resplit reloaded mined"],
}


@pytest.mark.parametrize("framework", CASES)
def test_each_step_is_taken_once_as_in_the_undisturbed_run(tmp_path, framework):
    assert_exact(tmp_path, framework, CASES[framework])


@pytest.mark.parametrize("framework", RESPLIT)
def test_no_step_is_taken_with_another_split(tmp_path, framework):
    held, stock, errors = batches_of(tmp_path, framework, RESPLIT[framework])
    assert held == {case: steps[:3] for case, steps in stock.items()}
    assert errors.count("training data has other samples") == 4 * len(held)


def test_a_script_may_restore_its_split_or_its_own_numbers(tmp_path):
    assert_exact(tmp_path, "lightning", ["resplit saving restoring", "levelled"])


def test_a_job_goes_back_to_before_its_last_reload(tmp_path):
    held, stock, _ = batches_of(tmp_path, "lightning", RELOADING)
    assert held == {case: steps[:8] + steps[6:14] + steps[12:] for case, steps in stock.items()}
    assert {len(steps) for steps in stock.values()} == {16}


def test_a_job_that_a_callback_tunes_starts_over(tmp_path):
    held, stock, _ = batches_of(tmp_path, "lightning", ["tuned"])
    assert held["tuned"] == [step for last in (3, 6, 8, 14, 16) for step in stock["tuned"][: 2 + last]]  # two trials
