"""A run of the benchmarks fails on what has become worse, and on nothing else."""

import math

import pytest

from benchmarks.figures import Figure, failures, name_of

CASES = {
    "better": (Figure(1, 0.25), {"a": 2}, []),
    "worse by just the margin": (Figure(2.5, 0.25), {"a": 2}, []),
    "worse by more": (Figure(2.51, 0.25), {"a": 2}, ["a is 2.51, more than 25% above the accepted 2."]),
    "the same with a wider margin": (Figure(2.51, 0.5), {"a": 2}, []),
    "not a number": (Figure(math.nan, 0.25), {"a": 2}, ["a is nan, more than 25% above the accepted 2."]),
    "never accepted, beside one that did not run": (Figure(100, 0.25), {"b": 2}, []),
    "a count of zero": (Figure(0, None), {}, []),
    "any other count": (Figure(1, None), {}, ["a is 1, and must be 0."]),
    "a count that somebody has accepted": (Figure(1, None), {"a": 1}, ["a is 1, and must be 0."]),
}


@pytest.mark.parametrize(("figure", "accepted", "expected"), CASES.values(), ids=CASES)
def test_only_a_worse_ratio_or_a_count_fails(figure, accepted, expected):
    assert failures({"a": figure}, accepted) == expected


def test_a_name_does_not_depend_on_case_or_punctuation():
    assert name_of("frameworks-steady", "Held, against stock", 100) == "frameworks-steady/held-against-stock/100"
