"""The base of every API model: snake_case in Python, camelCase on the wire."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

Json = dict[str, Any]


class Model(BaseModel):
    """A model with camelCase names in JSON. The string after a field becomes its text in `kubectl explain`."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
