"""More kinds of data with which a held job is killed and resumed, against the stock framework's undisturbed run."""

import pytest

from tests.integration.with_packages.test_held_resumption import assert_exact

BOTH = ["sharded", "persistent evaluating buffered"]
CASES = {
    "transformers": [*BOTH, "buffered", "shuffling", "persistent masking shuffling", "drawing"],
    "lightning": [*BOTH, "plain", "stream", "cycled", "persistent limited shuffling", "persistent evaluating reloaded"],
}


@pytest.mark.parametrize("framework", CASES)
def test_each_step_is_taken_once_as_in_the_undisturbed_run(tmp_path, framework):
    assert_exact(tmp_path, framework, CASES[framework])
