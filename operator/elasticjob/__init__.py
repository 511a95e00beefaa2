"""Elastic PyTorch training on Kubernetes.

A training script uses `State`, `Sampler`, `Stream` and `run`. They are imported on first use, because they need
torch, which the operator lacks, and because every Python in a worker pod imports this package as it starts.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from elasticjob.training import Sampler, State, StateLost, Stream, run

__all__ = ["Sampler", "State", "StateLost", "Stream", "run"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from elasticjob import training

    return getattr(training, name)
