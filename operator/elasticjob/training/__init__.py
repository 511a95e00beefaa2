"""The in-script library. It needs only the standard library and torch, on Python 3.10 or later.

One mechanism serves every change of membership: abort the process group, form the new one, and copy the state
from the most advanced rank to those that lack it. `runner` has that loop.
"""

from elasticjob.training.errors import StateLost
from elasticjob.training.runner import run
from elasticjob.training.sampler import Sampler
from elasticjob.training.state import State

__all__ = ["Sampler", "State", "StateLost", "run"]
