"""The base of every API model: snake_case in Python, camelCase on the wire."""

import copy
from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Json = dict[str, Any]
AnyModel = TypeVar("AnyModel", bound="Model")
_PLAIN = {type(None), bool, int, float, str}


class Model(BaseModel):
    """A model with camelCase names in JSON. The string after a field becomes its text in `kubectl explain`."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class StrictModel(Model):
    """A model that users write. It rejects unknown fields, which would otherwise be dropped silently."""

    model_config = ConfigDict(extra="forbid")

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copies the model, and rejects unknown names in `update`, which pydantic's own method accepts."""
        if unknown := sorted((update or {}).keys() - type(self).model_fields.keys()):
            raise ValueError(f"{type(self).__name__} has no field {', '.join(unknown)}")
        return super().model_copy(update=update, deep=deep)


def copy_of(model: AnyModel) -> AnyModel:
    """Returns a copy of a model and of the models and lists in it. `deepcopy` would take half of a reconcile pass."""
    copied = model.model_copy()
    fields = vars(copied)
    for name, value in fields.items():
        if type(value) is list:
            fields[name] = [copy_of(item) if isinstance(item, Model) else item for item in value]
        elif type(value) is dict:
            fields[name] = copy.deepcopy(value)
        elif type(value) not in _PLAIN and isinstance(value, Model):
            fields[name] = copy_of(value)
    return copied
