from types import SimpleNamespace

import pytest

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import Calls, replaced, require


class Loop:
    @property
    def done(self):
        raise AssertionError("as Lightning's does before a training that has only max_steps")


def test_a_name_is_looked_for_without_being_evaluated_and_one_that_is_missing_is_named():
    with pytest.raises(UnsupportedScript, match=r"lightning 9 has no loop\.gone"):
        require(SimpleNamespace(loop=Loop()), ["loop.done", "loop.gone"], "lightning 9")


def test_a_name_that_nothing_would_read_is_not_replaced():
    with pytest.raises(UnsupportedScript, match="Loop has no renamed"), replaced(Loop(), renamed=print):
        pass


def test_a_replacement_that_the_framework_has_never_called_is_named():
    calls = Calls()
    methods = calls.expect(step=abs, skip=abs)
    assert methods["step"](-1) == 1
    with pytest.raises(UnsupportedScript, match="has not called skip"):
        calls.check()
    methods["skip"](0)
    calls.check()
