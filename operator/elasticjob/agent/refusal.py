"""Ends a container in which the agent can't work, in a way that the operator recognises.

Like `boot`, this has to run on Pythons that are too old for the agent.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def refuse(reason: str, message: str) -> "NoReturn":
    """Prints the reason and exits. The operator finds that line, and fails the job without retrying."""
    print(f"elasticjob: {reason}: {message}", file=sys.stderr, flush=True)
    os._exit(78)
