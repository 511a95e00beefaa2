"""The base of every API model: snake_case in Python, camelCase on the wire."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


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
