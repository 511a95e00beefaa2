"""Compares what the script has set up on each rank.

A process works for other ranks with its own datasets, collator, model and settings. That is exact only where they are
the same on all ranks.
"""

import os
import pickle
from typing import Any, NamedTuple

import torch.distributed as dist

from elasticjob.protocol.environment import RUN_VARIABLE
from elasticjob.training.errors import RankZeroMoved, UnsupportedScript
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.checkpoints import FrameworkCheckpoints
from elasticjob.training.frameworks.checks import constants
from elasticjob.training.frameworks.checks.constants import Constants
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.script_state.values import Name
from elasticjob.training.frameworks.virtual import last_node, same_data, seeds
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader
from elasticjob.training.frameworks.virtual.ranks import VirtualRanks
from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests
from elasticjob.training.model_state.replica import Replica

# In each entry: the job that has compared its ranks, the constants that differed, and whether it has had two nodes.
_COMPARED = "compared"
_PARTS = ("optimizer", "optimizers", "scheduler", "schedulers", "rates")  # of the state, which must begin alike


class _Beginning(NamedTuple):
    """What one process has, just before it trains."""

    data: list[Any]
    fingerprints: dict[str, Any]
    seeds: dict[str, str]
    constants: Constants
    collators: Constants
    state: dict[str, str]


class Beginnings:
    """One process's part in the comparisons. Create it once the framework has set the training up."""

    def __init__(
        self,
        loader: FullSizeLoader,
        script: ScriptState,
        ranks: VirtualRanks,
        replica: Replica,
        checkpoints: FrameworkCheckpoints,
        is_sharded: bool,
    ) -> None:
        self._loader, self._ranks, self._replica, self._checkpoints = loader, ranks, replica, checkpoints
        self._own = _Beginning(
            [loader.settings, loader.checksums],
            {"the sampler's seed": loader.fingerprint()} | ({} if is_sharded else script.tensors.fingerprints()),
            seeds.noted(),
            constants.of_the_script(script),
            constants.of_collators([getattr(loader, "collate_fn", None), *loader.other_collators]),
            {f"the {name}": digests.of(part, False) for name, part in replica.parts.items() if name in _PARTS},
        )
        if last_node.is_this_one():
            loading.end()
            last_node.answer(self._own)

    def require_alike_fingerprints(self) -> None:
        """Compares the sampler's seed and the modules outside the state. It is a collective, for before a hand-over."""
        _require_alike(messages.gather(self._own.fingerprints), "Seed them alike")

    def begin_round(self) -> set[Name]:
        """Compares the data, and returns the constants that differ by rank. It is a collective, for after a hand-over.

        The job's first round compares all that the ranks begin with. The entries keep the result for later processes.
        """
        job, names, has_met = self._ranks.local[0].entry.get(_COMPARED, ("", [], True))
        try:
            same_data.require_alike(messages.gather(self._own.data))
        except UnsupportedScript:
            if not has_met:  # so one node has read all ranks' samples from its own disk
                self._checkpoints.forget_after(0)
                self._replica.begin_change()
            raise
        same_data.require_as_before(self._loader, self._ranks, has_trained=self._replica.step > 0)
        if job != os.environ[RUN_VARIABLE]:  # the state may come from another job's checkpoint
            names, has_met = self._compare_all() if self._ranks.full_size > 1 else [], False
        for rank in self._ranks.local:
            rank.entry[_COMPARED] = [os.environ[RUN_VARIABLE], names, has_met or not self._is_alone]
        return {(key, name) for key, name in names}

    @property
    def _is_alone(self) -> bool:
        """Whether the round has a single node, and the full size has more."""
        return dist.get_world_size() == int(os.environ["LOCAL_WORLD_SIZE"]) < self._ranks.full_size

    def _compare_all(self) -> list[list[str]]:
        rows = list(map(pickle.loads, messages.gather_bytes(pickle.dumps(self._own))))
        if self._is_alone:
            if not loading.loaded_as_first_node:  # it may have loaded as the last
                raise RankZeroMoved("Rank 0 has moved before the first step. The script starts again there.")
            rows += last_node.ask(loading.start, self._ranks.full_size)
            same_data.require_alike([row.data for row in rows])
            _require_alike([row.fingerprints for row in rows], "Seed them alike")
            seeds.require_alike([row.seeds for row in rows])
        _require_alike([row.state for row in rows], "Keep the optimizer and its schedule the same on every rank")
        for _, label in sorted(constants.differing([row.collators for row in rows])):
            raise UnsupportedScript(f"A collator uses {label}, which differs between the ranks", constants.WAY_OUT)
        return sorted(map(list, constants.differing([row.constants for row in rows])))


def _require_alike(rows: list[dict[str, Any]], way_out: str) -> None:
    for label in sorted({label for row in rows for label in row}):
        if len({row[label] for row in rows if label in row}) > 1:
            raise UnsupportedScript(f"The ranks begin with different values of {label}", way_out)
