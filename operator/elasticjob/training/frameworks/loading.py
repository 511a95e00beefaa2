"""Controls what `torch.distributed` shows a script while it *loads*, which is until it begins to train.

Until a job is known to train with a framework, its script sees the real world size, and nothing here interferes. From
then on it sees the full size, so that whatever it derives from that is the same in every process, whenever that starts.
Its process group holds only the ranks that load along with it, because the others may be training. So a barrier works,
and `exchanges` does the other collectives.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elasticjob.protocol.environment import CHANNEL_VARIABLE, EXCHANGES_FILE, SAME_RUN_FILE
from elasticjob.training import callers, compat
from elasticjob.training.compat import functions, process_groups, thread_locals
from elasticjob.training.errors import (
    CannotResume,
    FrameworkFound,
    NeedsFullSize,
    RankZeroMoved,
    UnsupportedScript,
)
from elasticjob.training.frameworks import exchanges, hidden, preparing, trackers
from elasticjob.training.frameworks.patches import do_nothing, replaced
from elasticjob.training.frameworks.virtual import last_node, passes, persistent, seeds
from elasticjob.training.groups import group, handshake, messages, nccl, stores, threads

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("broadcast", "broadcast_object_list", "scatter", "scatter_object_list", "send", "recv", "isend", "irecv"),
    *("all_gather_single", "reduce_scatter_single"),
)
_EXCHANGES = [name for name in _COLLECTIVES if hasattr(dist, name)]  # those that this release of torch has
_OF_THE_FRAMEWORK = ("log_dir", "estimated_stepping_batches", "save_checkpoint")  # what a script may call in a hook

_patches, _lasting_patches = ExitStack(), ExitStack()
_is_loading = _shows_full_size = _records_all = _records_the_scripts = _has_stepped = _has_trained = False
_true_size = 0
_exit_with: Callable[[BaseException], None] = do_nothing
mode = ""
full_size = steps_taken = 0
loaded_as_first_node = False
start = last_node.Start({}, 0)
timeout: timedelta | None = None  # the process group's, as the script has asked for it


@contextmanager
def exiting_at_verdict() -> Iterator[None]:
    """Ends the process at one of the adapters' exceptions. A script's `finally` might save an untrained model."""
    try:
        yield
    except (CannotResume, FrameworkFound, NeedsFullSize, RankZeroMoved, UnsupportedScript) as verdict:
        _exit_with(verdict)
        raise


def configure(new_mode: str, true_size: int, full: int, steps: int, exit_with: Callable[[BaseException], None]) -> None:
    """Records how the script is run, once. `true_size` is the round's world size, or 0 if it starts before a round."""
    global mode, _true_size, full_size, steps_taken, loaded_as_first_node, _exit_with
    if mode:
        return
    mode, _true_size, full_size, steps_taken = new_mode, true_size, full, steps
    _exit_with = exit_with
    loaded_as_first_node = os.environ["GROUP_RANK"] == "0"
    if mode != "Auto":
        _patches.enter_context(hidden.hiding_own_files())
    if mode == "SameRun":
        if os.environ["RANK"] == "0":
            trackers.resume(trackers.recorded())
        _begin()
    elif mode == "Auto":
        register_optimizer_step_pre_hook(functions.outside_graphs(_note_step))


def begin_training(is_sharded: bool, must_load_again: bool = False) -> int:
    """Returns the full size, or raises `FrameworkFound` to restart a script that has not been shown that size.

    A script that saw the real world size can continue if that was the full size and it has not used its process group.
    """
    global _has_trained, timeout
    if _has_trained:
        raise UnsupportedScript("The script trains a second time, and a job is one training", "Use two jobs")
    if problem := compat.problem():
        raise UnsupportedScript(problem, "Use a release that the manual lists")
    if thread_locals.keeps_casts():
        raise UnsupportedScript(
            "The script trains inside torch.autocast, whose cache keeps the weights that a process first saw",
            "Use the framework's own mixed precision",
        )
    if not _is_loading:
        if is_sharded or must_load_again or _has_stepped or _true_size != full_size or _has_used_a_group():
            trackers.record(trackers.to_pass_on(trackers.active()) if os.environ["RANK"] == "0" else {})
            raise FrameworkFound("The script trains with a framework, so it starts again as the run of the full size.")
        _begin()
        if dist.is_initialized():
            timeout = process_groups.default_timeout()
    configure_nccl(is_sharded)
    persistent.forget_discarded()
    _has_trained = True
    (private_folder() / SAME_RUN_FILE).touch()
    return full_size


def configure_nccl(is_sharded: bool) -> None:
    """Sets NCCL up before its first collective. A sharded model is restarted and never aborted, so it needs nothing."""
    if not is_sharded:
        nccl.configure()


def leave_to_the_library() -> None:
    """Ends the loading of a script that uses the library. Any framework that it then calls is left alone."""
    global mode
    end()
    _lasting_patches.close()
    mode = "library"


def is_adapted() -> bool:
    """Whether an adapter should take over the framework's training."""
    return mode in ("Auto", "SameRun")


def is_before_training() -> bool:
    return mode in ("Auto", "SameRun", "Held") and not _has_trained


def note_training() -> None:
    """Records that a held job has begun to train."""
    global _has_trained
    _has_trained = True
    _patches.close()


def has_begun() -> bool:
    """Whether the script has been shown the full size."""
    return mode == "SameRun" or (mode == "Auto" and _has_trained)


def _begin() -> None:
    """Patches `torch.distributed` to show the full size. The environment shows it already."""
    global _is_loading, _shows_full_size, _records_all
    _is_loading = _shows_full_size = True
    _records_all = os.environ["GROUP_WORLD_SIZE"] != "1"
    made = exchanges.Exchanges(private_folder() / EXCHANGES_FILE, full_size, _true_size, steps_taken > 0)
    _patches.callback(made.keep)
    functions = {
        "init_process_group": functools.partial(_form_group, _true_size),
        "get_rank": _answering(dist.get_rank, b"RANK"),
        "get_world_size": _answering(dist.get_world_size, b"WORLD_SIZE"),
        "barrier": _over_gloo(dist.barrier),
        **{name: _recording(getattr(dist, name), made) for name in _EXCHANGES},
    }
    _patches.enter_context(replaced(dist, **functions))
    _patches.enter_context(register_optimizer_step_pre_hook(_refuse_step))
    _patches.enter_context(seeds.noting(has_stepped=steps_taken > 0))
    _lasting_patches.enter_context(persistent.watching())
    if 0 < _true_size < full_size and not steps_taken:
        _patches.enter_context(preparing.refusing_shared_work(int(os.environ["RANK"]), _exit_with))


def end(keeps_group: bool = False) -> None:
    """Destroys the loading group and removes the patches. A patch that the script has kept then only forwards calls.

    `keeps_group` is for a model that is sharded over the group. All the round's ranks have then loaded together.
    """
    global _is_loading, _shows_full_size, _records_all
    if _is_loading:
        _is_loading = _shows_full_size = _records_all = False
        _patches.close()
        if keeps_group:
            os.environ.update(_true_variables())
        elif dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()


def private_folder() -> Path:
    """Returns the agent's folder in this pod, which is writable even with a read-only root file system."""
    return Path(os.environ[CHANNEL_VARIABLE]).parent


def is_loading() -> bool:
    return _is_loading


def is_loading_together() -> bool:
    """Whether all ranks of the full size load along with this one."""
    return _is_loading and dist.get_world_size(dist.group.WORLD) == full_size


@contextmanager
def exchanging(with_the_script: bool = False) -> Iterator[None]:
    """Allows a framework's own collectives during its setup. Its adapter makes the results agree later."""
    global _records_all, _records_the_scripts
    before = _records_all, _records_the_scripts
    _records_all, _records_the_scripts = False, any(before) and not with_the_script
    try:
        yield
    finally:
        _records_all, _records_the_scripts = (records and _is_loading for records in before)


@contextmanager
def at_true_size(adopt: Callable[[], None]) -> Iterator[None]:
    """Shows the real rank and size, for an evaluation before training. `adopt` makes the framework reread them."""
    global _shows_full_size
    if not (_shows_full_size and dist.is_initialized()):
        yield
        return
    shown, _shows_full_size = dict(os.environ), False
    os.environ.update(true := _true_variables())
    try:
        adopt()
        with exchanging(with_the_script=True):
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
    store: dist.Store
    if true_size:
        stores.keep(store := stores.connect(os.environ, "group", timeout or dist.default_pg_timeout))
        own = int(os.environ["RANK"])
        store.set(f"{group.IS_LOADING}{own}", "yes")
        answers = store.multi_get([f"{group.IS_LOADING}{rank}" for rank in range(true_size)])
        rank, size = sum(map(bool, answers[:own])), sum(map(bool, answers))
    else:
        rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        store = dist.FileStore(str(private_folder() / "loading"), size)
    store = dist.PrefixStore("loading", store)
    dist.distributed_c10d.init_process_group(group.backend(), store=store, rank=rank, world_size=size, timeout=timeout)
    handshake.authenticate(f"{stores.scope(os.environ)}/loading")


def _answering(function: Callable[..., int], variable: bytes) -> Callable[..., int]:
    """Wraps `get_rank` or `get_world_size` to return that variable while the full size is shown.

    A caller that passes a group, as torch's and the frameworks' own collectives do, gets the real value.
    """

    @functools.wraps(function)
    def answer_at_full_size(group: Any = None) -> int:
        return int(os.environb[variable]) if _shows_full_size and group is None else function(group)

    return answer_at_full_size


def _over_gloo(barrier: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a barrier from starting NCCL, whose settings depend on what kind of training follows."""

    @functools.wraps(barrier)
    def wait_for_all(group: Any = None, async_op: bool = False, *arguments: Any, **keywords: Any) -> Any:
        if _is_loading and group in (None, dist.group.WORLD) and not async_op and "gloo" in dist.get_backend():
            return threads.wait(messages.begin_barrier())
        return barrier(group, async_op, *arguments, **keywords)

    return wait_for_all


def _recording(function: Callable[..., Any], made: exchanges.Exchanges) -> Callable[..., Any]:
    @functools.wraps(function)
    def exchange_while_loading(*arguments: Any, **keywords: Any) -> Any:
        call = callers.script_call() if _records_all or _records_the_scripts else None
        if _records_all or (call and call.entry not in _OF_THE_FRAMEWORK):
            with exiting_at_verdict(), replaced(sys.modules[__name__], _shows_full_size=False):
                return made.run(function, call.place if call else "", *arguments, **keywords)
        return function(*arguments, **keywords)

    return exchange_while_loading


def _has_used_a_group() -> bool:
    """Whether the script has run a collective or has a group that is hard to replace. NCCL reads settings only once."""
    if not dist.is_initialized():
        return False
    is_eager = getattr(dist.group.WORLD, "bound_device_id", None) is not None
    return is_eager or process_groups.count() > 1 or passes.collectives_started() > 0


def _note_step(*_: Any) -> None:
    global _has_stepped
    _has_stepped = True


@exiting_at_verdict()
def _refuse_step(*_: Any) -> None:
    raise UnsupportedScript(
        "The script takes an optimizer's step outside Trainer.train(), Trainer.fit() and the elasticjob library",
        "Put its loop under @elasticjob.run",
    )
