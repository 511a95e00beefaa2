import pytest

from elasticjob.training.groups import messages
from tests.support.ranks import on_ranks


def gather(group, values):
    return messages.gather(values[group.rank])


@pytest.mark.parametrize("values", [[None, {"a": 1}, "#9"], ["x" * 254, "é" * 1000, ["x"] * 60]], ids=["short", "long"])
def test_every_rank_gets_every_value_whatever_its_length(values):
    assert on_ranks(3, gather, values) == [values] * 3


def test_a_value_that_is_too_long_is_refused_before_any_rank_waits_for_it():
    with pytest.raises(ValueError, match="may have 65536"):
        messages.gather("x" * 65536)
