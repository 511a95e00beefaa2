"""The library's exceptions, and how to tell a failed collective from the script's own error."""

import re

from torch.distributed import DistError

_BACKEND = re.compile(r"gloo|nccl|pair closure", re.IGNORECASE)


class StateLost(Exception):
    """The job has trained, but no rank holds its state whole and there is no checkpoint to load."""

    __module__ = "elasticjob"  # the operator looks for this name in a traceback


class Interrupted(BaseException):
    """The round is over. It is no `Exception`, so that a script's own handlers let it pass."""


def is_communication_error(error: BaseException) -> bool:
    """Whether a collective raised this. gloo has no class for a broken connection, so the text has to tell."""
    return isinstance(error, DistError) or (type(error) is RuntimeError and bool(_BACKEND.search(str(error))))
