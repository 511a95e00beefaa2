"""Elastic PyTorch training on Kubernetes.

A training script uses `State`, `Sampler`, `Stream` and `run`, and a program that submits jobs uses `Client`. Each name
is imported on first use. The first four need torch and the others don't, and every Python in a worker pod imports
this package as it starts.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from elasticjob.api.job import ElasticJob as ElasticJob
    from elasticjob.api.spec import Spec as Spec
    from elasticjob.client.client import Client as Client
    from elasticjob.client.client import JobFailedError as JobFailedError
    from elasticjob.client.errors import ClientError as ClientError
    from elasticjob.client.errors import NotFoundError as NotFoundError
    from elasticjob.client.run import Run as Run
    from elasticjob.training import Sampler, State, StateLost, Stream, run

__all__ = ["Sampler", "State", "StateLost", "Stream", "run"]  # a pod has no others, and `import *` must work there

_MODULES = {
    **dict.fromkeys(__all__, "training"),
    "ElasticJob": "api.job",
    "Spec": "api.spec",
    "Client": "client.client",
    "JobFailedError": "client.client",
    "ClientError": "client.errors",
    "NotFoundError": "client.errors",
    "Run": "client.run",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
