"""The log of one job."""

import logging
from collections.abc import MutableMapping
from typing import Any


class JobLog(logging.LoggerAdapter[logging.Logger]):
    """Puts the job's name before each line and, for JSON logs, in a field, so that one job can be followed."""

    def __init__(self, job_name: str) -> None:
        super().__init__(logging.getLogger(__package__))
        self._job_name = job_name

    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, MutableMapping[str, Any]]:
        return f"{self._job_name}: {msg}", {**kwargs, "extra": {"job": self._job_name, **kwargs.get("extra", {})}}
