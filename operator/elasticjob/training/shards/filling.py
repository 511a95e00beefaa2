"""Fills a replica from a source of pieces. Each rank reads only the blocks that it is to have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from elasticjob.training.model_state import optimizers, pieces, sharding, trees
from elasticjob.training.model_state.pieces import COMMON, Read, Source
from elasticjob.training.model_state.replica import Replica


def fill_lasting_parts(replica: Replica, source: Source) -> None:
    """Loads the parts that are not attached, and so last from round to round. It leaves the replica dirty."""
    outline = pieces.merged_outline(source.contents)
    replica.check_fit(outline, source.name, yet_to_attach=outline["objects"].keys() - replica.objects.keys())
    filler = _Filler(source, sharding.Offsets(), replica)
    # A list of objects that the script is yet to attach may have been a part of the State when it was saved.
    lists = {name.partition("[")[0] for name in outline["objects"]} - replica.parts.keys()
    values = {name: value for name, value in outline["values"].items() if name not in lists}
    tree = filler.targets(outline | {"objects": {}, "values": values}, (), {})
    tree["objects"] = {
        name: filler.targets(outline["objects"][name], ("objects", name), found.state_dict())
        for name, found in replica.objects.items()
    }
    replica.begin_change()
    filler.read()
    replica.restore(tree)


def fill_attached_parts(replica: Replica, source: Source, offsets: sharding.Offsets) -> None:
    """Loads the attached parts. At step 0 the source may lack them, and they then stay as the script built them."""
    outline = pieces.merged_outline(source.contents)
    attached = {name: found for name, found in replica.objects.items() if replica.is_attached(name)}
    if not source.step and attached.keys().isdisjoint(outline["objects"]):
        return
    replica.check_fit(outline, source.name)
    filler, names = _Filler(source, offsets, replica), replica.parameter_names()
    for name, found in attached.items():
        saved, path = outline["objects"][name], ("objects", name)
        if sharding.is_optimizer(found):
            parameters = optimizers.match(found, names, saved)
            state_dict = filler.targets(saved | {"state": {}}, path, {})
            for key in filter(saved["state"].__contains__, parameters):
                state_dict["state"][key] = filler.moments(saved["state"][key], (*path, "state", key), parameters[key])
            filler.read()
            optimizers.load(found, parameters, state_dict)
        else:
            state_dict = filler.targets(saved, path, found.state_dict())
            filler.read()
            with optimizers.exact_loading():
                found.load_state_dict(state_dict)


def has_more_than(replica: Replica, source: Source) -> bool:
    """Whether the source has objects that the script is yet to attach."""
    return bool(source.contents[COMMON].outline["objects"].keys() - replica.objects.keys())


class _Filler:
    """Turns outlines into trees with real tensors, and then reads all of those at once."""

    def __init__(self, source: Source, offsets: sharding.Offsets, replica: Replica) -> None:
        self._source, self._offsets = source, offsets
        self._devices = trees.devices(replica.parameters())
        self._reads: dict[int, list[Read]] = {}

    def targets(self, outline: Any, prefix: trees.Path, live: Any) -> Any:
        """Returns the outline with a tensor for each placeholder: that of `live` if it fits, or a new one."""
        own = trees.tensors(live)
        made: dict[int, Tensor] = {}  # tied tensors have one placeholder
        taken: dict[Any, int] = {}

        def target(path: trees.Path, saved: Tensor) -> Tensor:
            tensor = own.get(path)
            if not saved.is_meta:
                return saved.clone()
            if tensor is not None and sharding.is_dtensor(tensor) and tensor.shape == saved.shape:
                is_repeated = taken.get(trees.identity(tensor)) == id(saved)
                taken[trees.identity(tensor)] = id(saved)
                return tensor if is_repeated else self._to_be_read((*prefix, *path), tensor)
            if id(saved) not in made:
                suits = tensor is not None and (tensor.shape, tensor.dtype) == (saved.shape, saved.dtype)
                if tensor is None or not suits or taken.setdefault(trees.identity(tensor), id(saved)) != id(saved):
                    tensor = self._new((*prefix, *path), saved)
                made[id(saved)] = self._to_be_read((*prefix, *path), tensor)
            return made[id(saved)]

        return trees.replace(outline, Tensor, target)

    def moments(self, outline: Any, prefix: trees.Path, parameter: Any) -> Any:
        """Returns the optimizer state to fill for one parameter. Tensors of its shape are sharded as it is."""

        def target(path: trees.Path, saved: Tensor) -> Tensor:
            if not saved.is_meta:
                return saved.clone()
            if saved.dim() and saved.shape == parameter.shape:
                return self._to_be_read(path, torch.empty_like(parameter, dtype=saved.dtype))
            whole = self._to_be_read(path, self._new(path, saved))
            if saved.dim() and sharding.is_dtensor(parameter):  # as Adafactor's sums of rows
                return type(parameter).from_local(whole, parameter.device_mesh, run_check=False)  # type: ignore[no-any-return]
            return whole

        return trees.replace(outline, Tensor, target, prefix)

    @torch.no_grad()
    def read(self) -> None:
        for number, reads in self._reads.items():
            self._source.read(number, reads)
        self._reads = {}

    def _new(self, path: trees.Path, saved: Tensor) -> Tensor:
        contents: Mapping[int, pieces.Contents] = self._source.contents
        kinds = (contents[number].slots[chunk.slot].device for number, chunk in pieces.chunks_of(contents, path))
        return torch.empty(saved.shape, dtype=saved.dtype, device=self._devices.get(next(kinds, "cpu"), "cpu"))

    def _to_be_read(self, path: trees.Path, tensor: Tensor) -> Tensor:
        block = sharding.local(tensor).detach()
        for number, read in pieces.reads_for(self._source.contents, path, self._offsets.of(tensor), block):
            self._reads.setdefault(number, []).append(read)
        return tensor
