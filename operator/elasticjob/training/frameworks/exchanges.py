"""Records the collectives that a script runs while it loads, and replays them for a node that loads later.

That node has nobody to exchange values with, because the others are training. A record has each rank's input, so any
rank can work its result out. The agents pass the record on through the job's etcd.
"""

import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from elasticjob.protocol.records import MAX_EXCHANGES_BYTES
from elasticjob.training.errors import NeedsFullSize, UnsupportedScript
from elasticjob.training.frameworks.virtual import collectives
from elasticjob.training.groups import messages

# For each collective, the places of its input and of its output among its parameters.
_BROADCASTS = dict.fromkeys(("broadcast", "broadcast_object_list"), (0, 0))
_GATHERS = dict.fromkeys(("all_gather", "all_gather_object", "all_gather_into_tensor", "all_gather_single"), (1, 0))
_KNOWN = _BROADCASTS | _GATHERS | {"all_reduce": (0, 0)}
_FRAMEWORKS = {"transformers", "lightning", "pytorch_lightning"}


class _Call(NamedTuple):
    name: str
    source: int | None  # of a broadcast
    place: str


_Record = list[tuple[_Call, list[bytes]]]  # each with the inputs that count


class Exchanges:
    """The collectives of one process's loading."""

    def __init__(self, file: Path, full_size: int, true_size: int, has_trained: bool) -> None:
        """`true_size` is the round's world size, or 0 ahead of a round."""
        self._file, self._full_size, self._true_size = file, full_size, true_size
        self._has_trained, self._made = has_trained, _Record()

    def run(self, function: Callable[..., Any], place: str, *arguments: Any, **keywords: Any) -> Any:
        """Does that function's collective as at the full size. `place` is where the script calls it."""
        name, call = function.__name__, inspect.signature(function).bind(*arguments, **keywords)
        call.apply_defaults()
        given, values, label = call.arguments, list(call.arguments.values()), f"{name}{place and f' at {place}'}"
        operation = getattr(given.get("op"), "name", "SUM")
        # A caller that names the group has asked that for its size, and has been told the true one.
        groups = (None, dist.group.WORLD) if name in _BROADCASTS else (None,)
        is_known = name in _KNOWN and given["group"] in groups and operation in collectives.COMBINING
        if not is_known or _FRAMEWORKS.isdisjoint(sys.modules):  # without one, it may be a step of the script's loop
            raise _cannot_repeat(label)
        source = (given["src"] or given.get("group_src") or 0) if name in _BROADCASTS else None
        own, output = (values[at] for at in _KNOWN[name])
        made = _Call(name, source, place)
        self._made.append((made, rows := self._inputs(made, label, own)))
        _fill(name, output, list(map(pickle.loads, rows)), operation)
        return collectives.Done() if given.get("async_op") else None

    def keep(self) -> None:
        """Leaves the record for the agent, once the script has loaded."""
        if self._made and os.environ["LOCAL_RANK"] == "0" and self._load_together():
            (partial := self._file.with_suffix(".own")).write_bytes(pickle.dumps(self._made))
            partial.replace(self._file)

    def _load_together(self) -> bool:
        return dist.get_world_size(dist.group.WORLD) == self._true_size

    def _inputs(self, call: _Call, label: str, own: Any) -> list[bytes]:
        """Returns the recorded inputs if the job has trained with them, since a new seed would give other data."""
        recorded = self._find(call)
        if not self._load_together():
            if recorded is None:
                raise _cannot_repeat(label)
            return recorded
        if self._has_trained and (
            rows := [row for row in messages.gather_bytes(pickle.dumps(recorded) if recorded else b"") if row]
        ):
            return list(pickle.loads(rows[0]))
        if (self._full_size - 1 if call.source is None else call.source) >= self._true_size:
            raise NeedsFullSize(f"The script's ranks exchange values while they load, by {label}.")
        return self._gathered(label, own, call.source)

    def _find(self, call: _Call) -> list[bytes] | None:
        """Looks a call up by its place. Rank 0 may make it in another line, so else by its number."""
        recorded: _Record = pickle.loads(self._file.read_bytes()) if self._file.exists() else []
        made = [earlier for earlier, _ in self._made]
        if made.count(call) < len(alike := [rows for found, rows in recorded if found == call]):
            return alike[made.count(call)]
        ours, theirs = [*made, call], [found for found, _ in recorded[: len(made) + 1]]
        is_in_step = [found[:2] for found in ours] == [found[:2] for found in theirs]
        return recorded[len(made)][1] if is_in_step else None

    def _gathered(self, label: str, own: Any, source: int | None) -> list[bytes]:
        data = b""
        if source in (None, dist.get_rank()):
            data = pickle.dumps(own.detach().to("cpu", copy=True) if isinstance(own, torch.Tensor) else own)
        so_far = sum(len(row) for _, rows in self._made for row in rows)
        if so_far + sum(messages.gather(len(data))) > MAX_EXCHANGES_BYTES:
            raise UnsupportedScript(
                f"The script exchanges more than {MAX_EXCHANGES_BYTES // 1000} kB while it loads, by {label}",
                "Let each rank read that from a file",
            )
        return [bytes(row) for row in messages.gather_bytes(data) if row]


def _fill(name: str, output: Any, inputs: list[Any], operation: str) -> None:
    """Writes a collective's result into its output."""
    if name == "broadcast_object_list":
        output[:] = inputs[0]
    elif name == "all_gather_object":
        output[: len(inputs)] = inputs
    elif name == "all_gather":
        for tensor, value in zip(output, inputs, strict=True):
            tensor.detach().copy_(value)
    elif name in _GATHERS:
        output.detach().copy_(torch.stack(inputs).view_as(output))
    else:
        total = functools.reduce(collectives.COMBINING[operation], inputs)
        output.detach().copy_(total / len(inputs) if operation == "AVG" else total)


def _cannot_repeat(label: str) -> UnsupportedScript:
    return UnsupportedScript(
        f"The script calls {label} while it loads, which a later node could not repeat",
        "Let each rank work that value out by itself",
    )
