"""Checks the parts that a script attaches. What would later give a wrong result is refused at once."""

from typing import Any

from elasticjob.training.model_state import parts, sharding
from elasticjob.training.model_state.replica import Replica


def check_parts(replica: Replica, new: dict[str, Any]) -> None:
    """For before they are attached."""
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
    """For after they are."""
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
    meshes: set[Any] = {getattr(parameter, "device_mesh", None) for parameter in parameters} - {None}
    for mesh in meshes:
        size = dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)).get("tp", 1)
        if replica.sampling and replica.ranks_a_sample % size:
            raise ValueError(
                f'The {size} ranks along the mesh\'s "tp" need the same samples. '
                f"Give the Sampler or the Stream tensor_parallel_size={size}."
            )


def _has_only_objects(part: Any) -> bool:
    if isinstance(part, dict | list | tuple):
        return all(map(_has_only_objects, part.values() if isinstance(part, dict) else part))
    return parts.is_object(part)
