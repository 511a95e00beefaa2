"""Runs Lightning's validation or test loop once for each virtual rank, so that its metrics are the full size's.

Each rank has its own loop, results and torchmetrics' states, and calls the script's hooks. Lightning's own callbacks,
and the hooks for the end of the validation, run once in a process.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from elasticjob.training import callers
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks import loading
from elasticjob.training.frameworks.lightning import metrics, monitors
from elasticjob.training.frameworks.patches import do_nothing, is_a, replaced
from elasticjob.training.frameworks.virtual import samplers, samples, turns
from elasticjob.training.frameworks.virtual.identity import swapping
from elasticjob.training.frameworks.virtual.loader import FullSizeLoader, is_a_stream
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.model_state import generators, trees

VALIDATED = "validated"  # in an entry: how many loaders the validation has started, with any persistent workers


@contextmanager
def show_rank(trainer: Any, rank: int, nodes: int) -> Iterator[None]:
    """Has Lightning's cached values name that rank and number of nodes inside the block."""
    rank_zero_only = sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only
    name = "num_nodes" if "num_nodes" in vars(trainer.strategy) else "_num_nodes"
    with swapping(vars(trainer.strategy), {name: nodes}), swapping(vars(rank_zero_only), {"rank": rank}):
        yield


def count_loaders(loop: Any) -> int:
    return len(getattr(loop._combined_loader, "flattened", ()))


def note_data(trainer: Any, ranks: VirtualRanks, loader: FullSizeLoader) -> None:
    """Gives the training's loader a checksum of the validation's samples as rank 0 reads them, and its collators."""
    with generators.kept(), ranks.showing(0):
        found = trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
        loaders = found.flattened if is_a(found, "CombinedLoader") else trees.leaves(found, DataLoader).values()
        loader.checksums["validation"] = samples.of_evaluations(loaders, ranks.full_size)
    loader.other_collators = [getattr(own, "collate_fn", None) for own in loaders]


class Evaluation:
    """Replaces `run` of the evaluation loop that `owner` has under that name."""

    def __init__(self, trainer: Any, owner: Any, name: str, training: turns.Training) -> None:
        self._trainer, self._owner, self._name, self._training = trainer, owner, name, training
        self._loop, self._ranks = getattr(owner, name), training.ranks
        self._is_fitting = name == "val_loop"

    def run(self) -> Any:
        with self._ranks.values.as_first():
            return self._run()

    def _run(self) -> Any:
        trainer, loop, ranks = self._trainer, self._loop, self._ranks
        each = None
        if not ranks.is_full:
            each = turns.Turns(self._training, trainer.lightning_module, is_a(trainer.strategy, "FSDPStrategy"))
            self._sync_buffers()
        self._connectors = {ranks.local[0]: trainer._logger_connector}
        self._metrics = metrics.ByRank(trainer)
        has_validated = self._is_fitting and ranks.local[0].entry.get(VALIDATED)

        def work(rank: VirtualRank) -> Any:
            own, is_first = getattr(self._owner, self._name), rank is ranks.local[0]
            with replaced(own, **self._methods_of(own, each, is_first)):
                return type(own).run(own)

        with sharing_out(trainer, skips_seed=bool(has_validated), copies=bool(each)):
            result = each.run(work, self._own) if each else work(ranks.local[0])
        for rank in ranks.local if self._is_fitting and not loop.skip else ():
            rank.entry[VALIDATED] = count_loaders(loop)
        return result

    def _sync_buffers(self) -> None:
        """Does at once what DDP does at its first forward pass. It would do so for each rank that gets that far."""
        ddp = self._trainer.strategy.model
        if self._is_fitting and is_a(ddp, "DistributedDataParallel"):
            self._ranks.sync_buffers(ddp)

    def _methods_of(self, loop: Any, each: turns.Turns | None, is_first: bool) -> dict[str, Any]:
        kind = type(loop)

        def setup_data() -> None:
            with generators.kept() if self._is_fitting else nullcontext():  # a plain run has done this earlier
                kind.setup_data(loop)

        def on_run_start() -> None:
            kind.on_run_start(loop)
            if is_first:
                self._metrics.note_start()

        def on_run_end() -> Any:
            if each:  # a callback of Lightning's may now swap its averaged weights out again
                each.meet()
            if not is_first and loop._combined_loader is self._loop._combined_loader:
                raise UnsupportedScript("The ranks of a process would share one CombinedLoader", "Make it in the hook")
            return kind.on_run_end(loop)

        def end_once() -> None:
            if each:
                each.join()
                self._metrics.check()
            if self._is_fitting:
                monitors.require_agreement(self._trainer, self._connectors)
                monitors.note_values(self._trainer, self._connectors)
            kind._on_evaluation_end(loop)

        methods = {"setup_data": setup_data, "on_run_start": on_run_start, "on_run_end": on_run_end}
        if is_first:
            return methods | {"_on_evaluation_end": end_once}
        return methods | {"_on_evaluation_end": loop._results.reset, "_on_evaluation_model_train": do_nothing}

    def _own(self, rank: VirtualRank) -> turns.Swaps:
        trainer, package = self._trainer, type(self._loop).__module__.partition(".loops")[0]
        if (loop := rank.kept.get(self._loop)) is None:
            loop = rank.kept[self._loop] = self._new_loop()
        connector = self._connectors[rank] = copy.copy(trainer._logger_connector)
        vars(connector).update({name: dict(found) for name, found in vars(connector).items() if type(found) is dict})
        own_trainer = {
            "_logger_connector": connector,
            "profiler": sys.modules[f"{package}.profilers"].PassThroughProfiler(),
        }
        return [
            (vars(self._owner), {self._name: loop}),
            (vars(trainer), own_trainer),
            (vars(sys.modules[f"{package}.trainer.call"]), {"_call_callback_hooks": _call_the_scripts}),
            (vars(trainer.lightning_module), {"_current_fx_name": None}),
            *self._metrics.new_states(),
        ]

    def _new_loop(self) -> Any:
        loop = object.__new__(kind := type(self._loop))
        own = vars(loop)
        own.update({name: value for name, value in vars(self._loop).items() if not hasattr(kind, name)})
        own.update(batch_progress=copy.deepcopy(loop.batch_progress), _module_mode=type(loop._module_mode)())
        own.update(_results=type(loop._results)(training=False), _seen_batches_per_dataloader=defaultdict(int))
        own.update(_combined_loader=None, _data_fetcher=None, verbose=False)
        return loop


def sharing_out(trainer: Any, skips_seed: bool = False, copies: bool = False) -> AbstractContextManager[None]:
    """Gives each rank its own evaluation loader. A script's DistributedSampler has the rank that it was made with.

    With `skips_seed`, persistent workers would have been started already. With `copies`, ranks share this process.
    """
    process: Callable[[Any], Any] = trainer.strategy.process_dataloader
    # After its training, a script sees the true size.
    sizes = {
        loading.full_size,
        *([] if turns.training_of(trainer) or not dist.is_initialized() else [dist.get_world_size()]),
    }

    def own_and_process(loader: Any) -> Any:
        sampler, place = getattr(loader, "sampler", None), (trainer.global_rank, trainer.world_size)
        is_stale = samplers.size_of(sampler) in sizes and (loader.sampler.rank, loader.sampler.num_replicas) != place
        if isinstance(loader, DataLoader) and (copies or is_stale or is_a_stream(loader)):
            loader = samplers.resharded(loader, place, sizes)
        if isinstance(loader, DataLoader) and skips_seed:
            samplers.skip_seed_of_persistent_workers(loader)
        return process(loader)

    return replaced(trainer.strategy, process_dataloader=own_and_process)


def _call_the_scripts(trainer: Any, name: str, *arguments: Any, **keywords: Any) -> None:
    """Calls a hook of the script's own callbacks. The list stays whole, since a progress bar's thread reads it."""
    with replaced(trainer.lightning_module, _current_fx_name=name):
        for callback in filter(_is_the_scripts, trainer.callbacks):
            getattr(callback, name)(trainer, trainer.lightning_module, *arguments, **keywords)


def _is_the_scripts(callback: Any) -> bool:
    """Whether it is the script's own, and does not extend one of Lightning's that works for the whole process."""
    bases = [kind for kind in type(callback).__mro__[:-1] if callers.is_framework(kind.__module__)]
    return [kind.__name__ for kind in bases] == ["Callback"]
