from types import SimpleNamespace

import pytest

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import require


class Loop:
    @property
    def done(self):
        raise AssertionError("as Lightning's does before a training that has only max_steps")


def test_a_name_is_looked_for_without_being_evaluated_and_one_that_is_missing_is_named():
    with pytest.raises(UnsupportedScript, match=r"lightning 9 has no loop\.gone"):
        require(SimpleNamespace(loop=Loop()), ["loop.done", "loop.gone"], "lightning 9")
