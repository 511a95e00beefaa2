"""Checks the parts that a script attaches. What would later give a wrong result is refused at once."""

from typing import Any

from torch import Tensor, nn

from elasticjob.training.groups import messages
from elasticjob.training.model_state import digests, parts, sharding, trees
from elasticjob.training.model_state.replica import Replica


def check_parts(replica: Replica, new: dict[str, Any]) -> None:
    """Checks the arguments of `state.attach()`, before the parts are attached."""
    if replica.attached:
        raise RuntimeError("state.attach() was called twice. Pass it all that the function builds at once.")
    if not new:
        raise TypeError("state.attach() takes the parts by name, as in attach(model=model, optimizer=optimizer).")
    for name, part in new.items():
        if name in replica.parts:
            raise ValueError(f"state.{name} is in the State already. Give it to State() or to attach(), not to both.")
        if not _has_only_objects(part):
            raise TypeError(
                f"state.attach() takes modules, optimizers and other objects with a state_dict, and {name} is a "
                f"{type(part).__name__}. Put a sharded tensor into a module, and a plain value into State()."
            )
        for own_name, found in parts.find_objects(name, part):
            sharding.refuse_unsupported(own_name, found)


def check_tensors(replica: Replica, uses_nccl: bool) -> None:
    """Checks the parameters' owners, devices and tensor parallelism, after the parts are attached."""
    names, parameters = replica.parameter_names(), replica.parameters()
    attached = [found for name, found in replica.objects.items() if replica.is_attached(name)]
    groups = (group for found in attached for group in getattr(found, "param_groups", ()))
    if any(id(parameter) not in names for group in groups for parameter in group["params"]):
        raise ValueError(
            "An attached optimizer has parameters that are in no module of the State. Attach the model too, and make "
            "the optimizer after the model is sharded."
        )
    if any(parameter.is_meta for parameter in parameters):
        raise ValueError("The model is on the meta device. Call model.to_empty(device=...) before state.attach().")
    if any(parameter.is_cuda for parameter in parameters) and not uses_nccl:
        raise ValueError("The attached parts are on a GPU, so the State's own modules must be too, one GPU to a rank.")
    for size in sorted(_tensor_parallel_sizes(replica)):
        if replica.sampling and replica.ranks_a_sample % size:
            raise ValueError(
                f"The {size} ranks that share a layer by tensor parallelism need the same samples. "
                f"Give the Sampler or the Stream tensor_parallel_size={size}."
            )


def refuse_splitting_by_hand(replica: Replica) -> None:
    """Raises if a tensor that is no DTensor differs between ranks, since only one rank's copy of it is kept.

    All ranks call it, once they are known to have the same names and shapes.
    """
    attached = {
        name: o for name, o in replica.objects.items() if replica.is_attached(name) and isinstance(o, nn.Module)
    }
    tensors = trees.tensors({name: module.state_dict() for name, module in sorted(attached.items())})
    own = [digests.checksum([tensor]) if type(tensor) is Tensor else 0 for tensor in tensors.values()]
    if not any(own):
        return
    if odd := [path for path, is_alike in zip(tensors, messages.agree_on(own, len(own)), strict=True) if not is_alike]:
        raise ValueError(
            f"{'.'.join(map(str, odd[0]))} differs between ranks, and is no DTensor. A model that is split by hand "
            "can't be resharded: use DTensors, as fully_shard does. If all ranks are to have the same tensor, "
            "give them one seed, or make DistributedDataParallel before state.attach()."
        )


def _tensor_parallel_sizes(replica: Replica) -> set[int]:
    """Returns the tensor-parallel sizes, from mesh dimensions named "tp" and from `parallelize_module`'s layers."""
    meshes: set[Any] = {getattr(parameter, "device_mesh", None) for parameter in replica.parameters()} - {None}
    sizes = {dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)).get("tp", 1) for mesh in meshes}
    for layer in (layer for module in replica.modules() for layer in module.modules()):
        if isinstance(layer, nn.Linear | nn.Embedding) and any(
            map(_is_dtensors_hook, layer._forward_pre_hooks.values())
        ):
            weight: Any = layer.weight
            if sharding.is_dtensor(weight) and weight.placements[-1].is_shard():
                sizes.add(weight.device_mesh.shape[-1])
    return sizes


def _is_dtensors_hook(hook: Any) -> bool:
    return str(getattr(hook, "__qualname__", "")).startswith("distribute_module.")


def _has_only_objects(part: Any) -> bool:
    if isinstance(part, dict | list | tuple):
        return all(map(_has_only_objects, part.values() if isinstance(part, dict) else part))
    return parts.is_object(part)
