"""An attached optimizer's state, by the names of its parameters, as `torch.distributed.checkpoint` has it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from elasticjob.training.model_state import sharding, trees

Names = Mapping[int, str]  # by a parameter's id


def parameter_names(modules: Mapping[str, nn.Module]) -> Names:
    """A name begins with its module's only if another module has the same."""
    names: dict[int, str] = {}
    for owner, module in modules.items():
        taken = set(names.values())
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter):
                names.setdefault(id(tensor), f"{owner}.{name}" if name in taken else name)
    return names


def export(optimizer: Any, names: Names) -> dict[str, Any]:
    """Its `state_dict`. For a ZeroRedundancyOptimizer, "state" has only this rank's parameters."""
    stepping = _stepping(optimizer)
    saved, own = stepping.state_dict(), _parameters(stepping)
    by_number = dict(zip(_parameters_of(saved["param_groups"]), own, strict=True))
    for number, state in saved["state"].items():
        _refuse_own_shards(optimizer, by_number[number], state)
    states = {names[id(by_number[number])]: state for number, state in saved["state"].items()}
    groups = [group | {"params": [names[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
    return dict(saved, state=states, param_groups=groups)


def match(optimizer: Any, names: Names, saved: Mapping[str, Any]) -> dict[Any, Tensor]:
    """The parameters that this rank steps, by their keys in `saved`. One that was not attached has numbers for keys."""
    keys, parameters = [group["params"] for group in saved["param_groups"]], _parameters(optimizer)
    own = [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
    flat_keys = _parameters_of(saved["param_groups"])
    if all(isinstance(key, str) for key in flat_keys):
        is_alike, flat_keys = list(map(set, keys)) == list(map(set, own)), [names[id(p)] for p in parameters]
    else:
        is_alike = list(map(len, keys)) == list(map(len, own))
    if not is_alike:
        raise ValueError(f"The {type(optimizer).__name__} has other parameters or groups than the job's state has.")
    stepped = set(map(id, _parameters(_stepping(optimizer))))
    return {key: parameter for key, parameter in zip(flat_keys, parameters, strict=True) if id(parameter) in stepped}


def load(optimizer: Any, parameters: Mapping[Any, Tensor], saved: Mapping[str, Any]) -> None:
    """Loads a state that has only those parameters, which are what `match` has returned."""
    stepping, keys = _stepping(optimizer), {id(parameter): key for key, parameter in parameters.items()}
    settings = [
        {n: v for n, v in group.items() if n not in ("params", "param_names")} for group in saved["param_groups"]
    ]
    groups = [
        own | {"params": [keys[id(parameter)] for parameter in group["params"]]}
        for own, group in zip(settings, stepping.param_groups, strict=True)
    ]
    stepping.load_state_dict(dict(saved, param_groups=groups))
    if stepping is not optimizer:
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            group.update(own)


def _refuse_own_shards(optimizer: Any, parameter: Tensor, state: Any) -> None:
    """A plain tensor is taken to be the same on all ranks, which one that was made from a shard is not."""
    if sharding.is_dtensor(parameter) and any(
        tensor.dim() and not sharding.is_dtensor(tensor) for tensor in trees.tensors(state).values()
    ):
        raise TypeError(
            f"{type(optimizer).__name__} keeps plain tensors for a sharded parameter, so its state can't be sharded "
            "anew. Use an optimizer that keeps DTensors, as those of torch.optim do."
        )


def _stepping(optimizer: Any) -> Any:
    return optimizer.optim if sharding.is_zero(optimizer) else optimizer


def _parameters(optimizer: Any) -> list[Any]:
    return _parameters_of(optimizer.param_groups)


def _parameters_of(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]
