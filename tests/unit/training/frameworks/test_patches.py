import threading
from types import SimpleNamespace

import pytest

from elasticjob.training.errors import Interrupted, UnsupportedScript
from elasticjob.training.frameworks.patches import Calls, replaced, require
from elasticjob.training.groups import threads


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


def test_what_an_abandoned_thread_has_replaced_is_put_back_at_once_and_not_again_when_it_wakes():
    target, is_stuck, wake, stuck = SimpleNamespace(name="own"), threading.Event(), threading.Event(), []

    def get_stuck():
        stuck.append(threading.current_thread())
        with replaced(target, name="outer"), replaced(target, name="inner"):
            is_stuck.set()
            wake.wait()

    with pytest.raises(Interrupted):
        threads.call(get_stuck, abort=wake.set, is_stuck=lambda *_: is_stuck.is_set())
    assert target.name == "own"
    with replaced(target, name="the next round's"):
        wake.set()
        stuck[0].join()
        assert target.name == "the next round's"
