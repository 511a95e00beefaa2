"""Runs Trainer's evaluation loop once for each virtual rank, so that its metrics are those of the full size."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
import transformers
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.state import GradientState
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import do_nothing, replaced, replaced_in_class
from elasticjob.training.frameworks.trainer.loop import script_state
from elasticjob.training.frameworks.virtual import samplers, samples, turns
from elasticjob.training.frameworks.virtual.identity import swapping
from elasticjob.training.frameworks.virtual.ranks import VirtualRank, VirtualRanks
from elasticjob.training.model_state import generators

EVALUATED = "evaluated"  # in an entry: the names of the loaders whose persistent workers have been started
_CACHE = "_eval_dataloaders"


class _Dropping:
    """Takes the place of an `EvalLoopContainer` for all but a process's first rank, to keep one copy of the values."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.add = self.to_cpu_and_numpy = self.get_arrays = do_nothing


def checksum_of_data(trainer: Any, ranks: VirtualRanks) -> int:
    """Returns a checksum of some of the samples of the evaluation's datasets that have an index."""
    given, workers = trainer.eval_dataset, trainer.args.dataloader_num_workers
    found = given.values() if isinstance(given, dict) else [given]
    indexed = (own for own in found if hasattr(own, "__len__") and not isinstance(own, IterableDataset))
    with ranks.showing(0):
        return samples.of_evaluations((DataLoader(own, num_workers=workers) for own in indexed), ranks.full_size)


def show_rank(trainer: Any, rank: int) -> Any:
    """Returns a context in which Trainer's own state names that rank."""
    return swapping(vars(trainer.state), {"is_world_process_zero": rank == 0})


@contextmanager
def as_at_full_size(trainer: Any, full_size: int) -> Iterator[None]:
    """Patches the Trainer for one call of `evaluate` or `predict`."""
    is_nested = "get_test_dataloader" in vars(trainer)  # as for a dictionary of datasets
    is_yet_to_be_sharded = trainer.is_fsdp_enabled and not trainer.accelerator._models
    if is_nested or is_yet_to_be_sharded or not dist.is_initialized():
        yield
        return
    training = turns.training_of(trainer) or turns.outside_training(
        full_size, trainer.model, script_state(trainer, None)
    )
    training.ranks.show_in_framework = functools.partial(show_rank, trainer)
    evaluation = _Evaluation(trainer, training)
    getters = {name: getattr(trainer, name) for name in ("get_eval_dataloader", "get_test_dataloader")}
    loop = transformers.Trainer.evaluation_loop

    def evaluation_loop(own: Any, *arguments: Any, **keywords: Any) -> Any:
        return evaluation.run(own, loop, *arguments, **keywords)

    with (
        replaced(trainer, **{name: functools.partial(evaluation.get_loader, get) for name, get in getters.items()}),
        replaced_in_class(transformers.Trainer, evaluation_loop=evaluation_loop),
        ExitStack() as stack,
    ):
        must_check = trainer.is_in_train and not training.ranks.is_full
        for kind in (DataLoaderShard, DataLoaderDispatcher, DistributedSampler) if must_check else ():
            stack.enter_context(replaced_in_class(kind, __iter__=evaluation.noting_reads(kind.__iter__)))
        yield
    if must_check and (evaluation.has_used_the_true_size or not evaluation.has_taken_turns):
        raise UnsupportedScript(
            "An evaluation has a loop or a DataLoader of its own, so its result may depend on the number of nodes",
            "Pass the loader from get_eval_dataloader() to Trainer's evaluation_loop()",
        )


class _Evaluation:
    def __init__(self, trainer: Any, training: turns.Training) -> None:
        self._trainer, self._training, self._ranks = trainer, training, training.ranks
        self._made: list[tuple[Any, Callable[[], Any]]] = []  # each loader, and the call that makes it again
        self.has_taken_turns = self.has_used_the_true_size = self._is_taking_turns = False

    def noting_reads(self, start: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps the `__iter__` of a class that shares data out among the ranks."""

        def note_and_start(own: Any) -> Any:
            self.has_used_the_true_size |= not self._is_taking_turns
            return start(own)

        return note_and_start

    def get_loader(self, get: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Returns the loader for the true size, which a subclass with a loop of its own needs."""
        make = functools.partial(get, *arguments, **keywords)
        if self._ranks.is_full:
            return self._make_for(self._ranks.local[0], make)
        with generators.kept():
            self._made.append((make(), make))
        return self._made[-1][0]

    def _make_for(self, rank: VirtualRank, make: Callable[[], Any]) -> Any:
        loader = make()
        for name in (name for name, cached in getattr(self._trainer, _CACHE, {}).items() if cached is loader):
            if name in rank.entry.get(EVALUATED, ()):
                samplers.skip_seed_of_persistent_workers(getattr(loader, "base_dataloader", loader))
            rank.entry[EVALUATED] = sorted({name, *rank.entry.get(EVALUATED, ())})
        return loader

    def run(self, trainer: Any, loop: Callable[..., Any], dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        make = next((make for loader, make in self._made if loader is dataloader), None)
        if make is None or trainer is not self._trainer:
            self.has_used_the_true_size |= trainer is self._trainer
            with self._ranks.values.as_first() if self._ranks.is_full else nullcontext():
                return loop(trainer, dataloader, *arguments, **keywords)
        self.has_taken_turns = True
        with self._ranks.values.as_first(), replaced(self, _is_taking_turns=True):
            return self._take_turns(loop, make, *arguments, **keywords)

    def _take_turns(
        self, loop: Callable[..., Any], make: Callable[[], Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        trainer = self._trainer
        each, first = turns.Turns(self._training, trainer.model, trainer.is_fsdp_enabled), self._ranks.local[0]
        loaders, compute_metrics = list(trainer.accelerator._dataloaders), trainer.compute_metrics

        def work(rank: VirtualRank) -> Any:
            return loop(trainer, self._make_for(rank, make), *arguments, **keywords)

        def compute_once(*arguments: Any, **keywords: Any) -> Any:
            each.join()
            self._is_taking_turns = False
            return compute_metrics(*arguments, **keywords)

        is_computed_at_the_end = compute_metrics and not trainer.args.batch_eval_metrics
        with (
            swapping(vars(trainer), _cache_of(first)),
            replaced(trainer, compute_metrics=compute_once) if is_computed_at_the_end else nullcontext(),
        ):
            result = each.run(work, self._own)
        trainer.accelerator._dataloaders[:] = loaders
        return result

    def _own(self, rank: VirtualRank) -> turns.Swaps:
        trainer = self._trainer
        return [
            (vars(trainer), {"gather_function": trainer.gather_function, "compute_metrics": None}),
            (vars(trainer), _cache_of(rank)),
            (vars(trainer.callback_handler), {"callbacks": [], "eval_dataloader": None}),
            (vars(GradientState()), {"_dataloader_references_ref": [None]}),
            (vars(transformers.trainer), {"EvalLoopContainer": _Dropping}),
        ]


def _cache_of(rank: VirtualRank) -> dict[str, Any]:
    cache: dict[str, Any] = rank.kept.setdefault(_CACHE, {_CACHE: {}})
    return cache


def note_evaluated(trainer: Any, ranks: VirtualRanks) -> None:
    """Records which loaders an evaluation before the training has started."""
    ranks.local[0].entry[EVALUATED] = sorted(getattr(trainer, _CACHE, {}))
