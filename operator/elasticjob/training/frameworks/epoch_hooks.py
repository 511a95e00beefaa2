"""Runs the hooks for an epoch's start once for each virtual rank, if they seed or draw random numbers."""

from collections.abc import Callable
from typing import Any, NoReturn

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.checks import world
from elasticjob.training.frameworks.checks.probe import quietly
from elasticjob.training.frameworks.virtual import rng, seeds
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.model_state.replica import Replica


def run_as_every_rank(hook: Callable[[], Any], ranks: VirtualRanks, replica: Replica) -> None:
    """Calls the hook, right after a commit. The other ranks keep only their RNG states from their calls."""
    first, *others = ranks.local
    ranks.check_hook_draws()
    before = first.states
    with seeds.calls() as seeded:  # a seed may leave this rank's state as it was, and not another's
        hook()
    if not ((ranks.accept_draws() or seeded) and others):
        return
    first.entry.update(before)
    rng.write(before)
    for rank in (*others, first):
        replica.roll_back()
        if replica.dirty:
            _refuse()
        with world.without_collectives(_refuse), ranks.drawing(rank, False), ranks.shown(rank), quietly():
            hook()


def _refuse() -> NoReturn:
    raise UnsupportedScript(
        "As an epoch begins, a hook draws random numbers, and also changes weights or runs a collective",
        "Draw them inside torch.random.fork_rng()",
    )
