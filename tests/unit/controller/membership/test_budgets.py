"""Which PodDisruptionBudgets select a job's pods."""

import pytest

from elasticjob.controller.membership.budgets import selects


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator} | ({"values": values} if values else {})]}


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ({}, True),
        ({"matchLabels": {"team": "a"}}, True),
        ({"matchLabels": {"team": "a", "app": "b"}}, False),
        (expression("team", "In", "a", "b"), True),
        (expression("team", "NotIn", "a"), False),
        (expression("app", "NotIn", "a"), True),
        (expression("app", "Exists"), False),
        (expression("app", "DoesNotExist"), True),
    ],
)
def test_a_selector(selector, matches):
    assert selects(selector, {"team": "a"}) == matches
