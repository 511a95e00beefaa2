"""Loads optimizer states bit for bit, and exports an attached optimizer's state by parameter name.

The names match those of `torch.distributed.checkpoint`.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from elasticjob.training.model_state import sharding, trees

Names = Mapping[int, str]  # by a parameter's id


@contextmanager
def exact_loading() -> Iterator[None]:
    """Makes every optimizer load its state as it was saved, also one that lies inside another object.

    `Optimizer.load_state_dict` casts each tensor to its parameter's type, and garbles strings. That would round the
    float32 state of bfloat16 weights, and only on the ranks that load it.
    """
    stock = Optimizer.load_state_dict

    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> None:
        saved: dict[str, Any] = {}  # as the script's own hooks have left it

        def put_back(_: Optimizer) -> None:
            for key, parameter in zip(_parameters_of(saved["param_groups"]), _parameters(optimizer), strict=True):
                if key in saved["state"]:
                    optimizer.state[parameter] = _as_saved(optimizer.state[parameter], saved["state"][key])

        with (
            optimizer.register_load_state_dict_pre_hook(lambda _, given: saved.update(given)),
            optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            stock(optimizer, state_dict)

    Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Optimizer.load_state_dict = stock  # type: ignore[method-assign]


def _as_saved(loaded: Any, saved: Any) -> Any:
    """Returns the loaded value with the saved one's types. Tensors stay on the devices that torch has chosen."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {key: _as_saved(item, saved[key]) if key in saved else item for key, item in loaded.items()}
    if type(saved) in (list, tuple, deque) and type(loaded) is type(saved):
        items = map(_as_saved, loaded, saved)
        return deque(items, saved.maxlen) if isinstance(saved, deque) else type(saved)(items)
    return saved if isinstance(saved, str) else loaded


def parameter_names(modules: Mapping[str, nn.Module]) -> Names:
    """Returns each parameter's name by its id. The module's name is prefixed only if the name is already taken."""
    names: dict[int, str] = {}
    for owner, module in modules.items():
        taken = set(names.values())
        for name, tensor in module.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter):
                names.setdefault(id(tensor), f"{owner}.{name}" if name in taken else name)
    return names


def export(optimizer: Any, names: Names) -> dict[str, Any]:
    """Returns the `state_dict`, keyed by parameter name. With ZeRO, "state" has only this rank's parameters."""
    stepping = _stepping(optimizer)
    saved, own = stepping.state_dict(), _parameters(stepping)
    by_number = dict(zip(_parameters_of(saved["param_groups"]), own, strict=True))
    for number, state in saved["state"].items():
        _refuse_own_shards(optimizer, by_number[number], state)
    states = {names[id(by_number[number])]: state for number, state in saved["state"].items()}
    groups = [group | {"params": [names[id(p)] for p in group["params"]]} for group in optimizer.param_groups]
    return dict(saved, state=states, param_groups=groups)


def match(optimizer: Any, names: Names, saved: Mapping[str, Any]) -> dict[Any, Tensor]:
    """Returns the parameters that this rank updates, by their keys in `saved`.

    The keys are numbers if the optimizer was not attached when it was saved.
    """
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
    """Loads an optimizer state that covers only `parameters`, as returned by `match`."""
    stepping, keys = _stepping(optimizer), {id(parameter): key for key, parameter in parameters.items()}
    settings = [
        {n: v for n, v in group.items() if n not in ("params", "param_names")} for group in saved["param_groups"]
    ]
    groups = [
        own | {"params": [keys[id(parameter)] for parameter in group["params"]]}
        for own, group in zip(settings, stepping.param_groups, strict=True)
    ]
    with exact_loading():
        stepping.load_state_dict(dict(saved, param_groups=groups))
    if stepping is not optimizer:
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            group.update(own)


def _refuse_own_shards(optimizer: Any, parameter: Tensor, state: Any) -> None:
    """Raises if a sharded parameter has plain state tensors, which would wrongly be taken as equal on all ranks."""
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
