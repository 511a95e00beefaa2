"""The in-script library, which runs in the worker's process, inside the user's script.

One mechanism serves every change of membership: abort the process group, form the new one, and copy the state
from the most advanced rank to those that lack it. `session` has that loop.

It needs only the standard library and torch, on Python 3.10 or later.
"""

from elasticjob.training.data.sampler import Sampler
from elasticjob.training.data.stream import Stream
from elasticjob.training.errors import StateLost
from elasticjob.training.runner import run
from elasticjob.training.state import State

__all__ = ["Sampler", "State", "StateLost", "Stream", "run"]
