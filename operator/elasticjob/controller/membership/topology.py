"""Orders a round's members by their machines' places in the network, so that a ring crosses each switch only twice."""

from collections.abc import Sequence
from itertools import zip_longest

from elasticjob.controller.planning.plan import Plan


def in_order(plan: Plan, members: Sequence[str]) -> list[str]:
    """Returns the pods in the order of their ranks. The first stays rank 0, and pods in one place keep their order.

    A round without a newcomer keeps its order, because other rules may have chosen that.
    """
    if {worker.name for worker in plan.status.ranked_workers}.issuperset(members):
        return list(members)
    places = {name: pod.topology if (pod := plan.snapshot.pods.get(name)) else () for name in members}

    def distance_from_the_first(name: str) -> list[tuple[bool, str]]:
        return [(own != first, own) for own, first in zip_longest(places[name], places[members[0]], fillvalue="")]

    return sorted(members, key=distance_from_the_first)
