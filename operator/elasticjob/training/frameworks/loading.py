"""The world that a script sees while it loads, which is until it begins to train.

It sees the full size, so that whatever it works out from that is the same in every process, whenever that one starts.
Its process group holds only the ranks that load along with it, because the others may be training. So a barrier works,
but no value can be exchanged: a node that joins later would have nobody to get it from.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elasticjob.protocol.environment import CHANNEL_VARIABLE
from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.patches import replaced
from elasticjob.training.groups import group, nccl

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("broadcast", "broadcast_object_list", "scatter", "scatter_object_list", "send", "recv", "isend", "irecv"),
    *("all_gather_single", "reduce_scatter_single"),
)
EXCHANGES = [name for name in _COLLECTIVES if hasattr(dist, name)]  # by this release of torch

_patches = ExitStack()
_is_loading = _shows_full_size = _refuses_exchanges = False
full_size = 0
timeout: timedelta | None = None  # the process group's, as the script has asked for it


def begin(true_size: int) -> None:
    """Puts the full size into `torch.distributed`. The agent has put it into the environment."""
    global full_size, _is_loading, _shows_full_size, _refuses_exchanges
    full_size, _is_loading, _shows_full_size = int(os.environ["WORLD_SIZE"]), True, True
    _refuses_exchanges = os.environ["GROUP_WORLD_SIZE"] != "1"
    functions = {
        "init_process_group": functools.partial(_form_group, true_size),
        "get_rank": _answering(dist.get_rank, int(os.environ["RANK"])),
        "get_world_size": _answering(dist.get_world_size, full_size),
        **{name: _refusing(getattr(dist, name)) for name in EXCHANGES},
    }
    _patches.enter_context(replaced(dist, **functions))
    _patches.enter_context(register_optimizer_step_pre_hook(_refuse_step))


def end(keeps_group: bool = False) -> None:
    """Closes that group and takes the patches away. A script may have kept one, which then only passes calls on.

    A model that is sharded over the group needs it. All the round's ranks have then loaded together.
    """
    global _is_loading, _shows_full_size, _refuses_exchanges
    if _is_loading:
        _is_loading = _shows_full_size = _refuses_exchanges = False
        _patches.close()
        if keeps_group:
            os.environ.update(_true_variables())
        elif dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def private_folder() -> Path:
    """The agent's folder in this pod. It can be written even where the root file system can't."""
    return Path(os.environ[CHANNEL_VARIABLE]).parent


def is_loading() -> bool:
    return _is_loading


@contextmanager
def exchanging() -> Iterator[None]:
    """Allows every collective, for a framework's own set-up. Its adapter makes the results agree later."""
    global _refuses_exchanges
    before, _refuses_exchanges = _refuses_exchanges, False
    try:
        yield
    finally:
        _refuses_exchanges = before and _is_loading


@contextmanager
def at_true_size(adopt: Callable[[], None]) -> Iterator[None]:
    """Shows the group as it is, for an evaluation before training. `adopt` makes the framework read it again."""
    global _shows_full_size
    if not (_shows_full_size and dist.is_initialized()):
        yield
        return
    shown, _shows_full_size = dict(os.environ), False
    os.environ.update(true := _true_variables())
    try:
        adopt()
        with exchanging():
            yield
    finally:
        _shows_full_size = True
        os.environ.update({name: shown[name] for name in true})
        adopt()


def _true_variables() -> dict[str, str]:
    rank, size, procs = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
    true = {"RANK": rank, "WORLD_SIZE": size, "GROUP_RANK": rank // procs, "GROUP_WORLD_SIZE": size // procs}
    return {name: str(value) for name, value in true.items()}


def _form_group(true_size: int, *_: Any, **options: Any) -> None:
    """Forms a group of the round's ranks that are loading too or, ahead of a round, of this node's."""
    global timeout
    timeout = options.get("timeout")
    nccl.configure()  # NCCL reads some of its settings only once
    store: dist.Store
    if true_size:
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.PrefixStore("group", dist.TCPStore(*address, timeout=timeout or dist.default_pg_timeout))
        own = int(os.environ["RANK"])
        store.set(f"{group.IS_LOADING}{own}", "yes")
        answers = store.multi_get([f"{group.IS_LOADING}{rank}" for rank in range(true_size)])
        rank, size = sum(map(bool, answers[:own])), sum(map(bool, answers))
    else:
        rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        store = dist.FileStore(str(private_folder() / "loading"), size)
    store = dist.PrefixStore("loading", store)
    dist.distributed_c10d.init_process_group(group.backend(), store=store, rank=rank, world_size=size, timeout=timeout)


def _answering(function: Callable[..., int], answer: int) -> Callable[..., int]:
    """A caller that names a group gets the truth. That is how torch's and the frameworks' own collectives ask."""

    @functools.wraps(function)
    def answer_at_full_size(group: Any = None) -> int:
        return answer if _shows_full_size and group is None else function(group)

    return answer_at_full_size


def _refusing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def refuse_while_loading(*arguments: Any, **keywords: Any) -> Any:
        if _refuses_exchanges:
            raise UnsupportedScript(
                f"The script calls {function.__name__} outside Trainer.train() and Trainer.fit(), "
                "which a node that joins later could not repeat",
                "Let each rank work that value out by itself",
            )
        return function(*arguments, **keywords)

    return refuse_while_loading


def _refuse_step(*_: Any) -> None:
    raise UnsupportedScript(
        "The script trains with neither Hugging Face's Trainer, nor Lightning's, nor the elasticjob library",
        "Put its loop under @elasticjob.run",
    )
