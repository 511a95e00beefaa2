"""More kinds of data with which a held job is killed and resumed, against the stock framework's undisturbed run."""

import pytest

from tests.integration.with_packages.test_held_resumption import assert_exact, batches_of

RELOADING = ["persistent evaluating reloaded", "reloaded resampled", "shared reloaded workers"]
BOTH = ["sharded", "persistent evaluating buffered"]
CASES = {
    "transformers": [*BOTH, "buffered", "shuffling", "persistent masking shuffling", "drawing"],
    "lightning": [*BOTH, "plain", "stream", "cycled", "persistent limited shuffling", *RELOADING],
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


def test_a_script_may_restore_its_split_by_itself(tmp_path):
    assert_exact(tmp_path, "lightning", ["resplit saving restoring"])


def test_a_job_goes_back_to_before_work_that_it_can_not_repeat(tmp_path):
    held, stock, _ = batches_of(tmp_path, "lightning", ["reloaded mined", "tuned"])
    mined, tuned = stock.values()
    assert held["reloaded mined"] == mined[:8] + mined[6:14] + mined[12:]
    assert held["tuned"] == [step for last in (3, 6, 8, 14, 16) for step in tuned[: 2 + last]]  # after two trial steps
