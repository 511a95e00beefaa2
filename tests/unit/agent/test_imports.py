"""A second fork server is started only for a script that imports more than the first has."""

import sys

import numpy
import pytest

from elasticjob.agent.in_worker import imports


@pytest.mark.parametrize(
    ("is_added", "is_worth_it"),
    [
        (lambda name: False, False),
        (lambda name: name == "numpy.linalg", False),
        (lambda name: name.startswith("numpy."), True),
        (lambda name: name.partition(".")[0] == "iniconfig", True),
    ],
    ids=["nothing", "one more module", "many more modules", "a small package"],
)
def test_the_imports_are_listed_only_if_they_are_worth_it(is_added, is_worth_it):
    found = imports.of_this_process({}, {name for name in sys.modules if not is_added(name)})
    assert (numpy.__name__ in found.modules) == is_worth_it
