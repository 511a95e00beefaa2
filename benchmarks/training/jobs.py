"""The contenders, with the same script and heartbeat timeout."""

from contextlib import contextmanager
from pathlib import Path

from tests.e2e.cluster import Cluster

HEARTBEAT_TIMEOUT = 3
BASELINE = "Torchrun"
CONTENDERS = (BASELINE, "Managed", "Library")


@contextmanager
def running(contender, env, **spec):
    cluster = Cluster(BASELINE if contender == BASELINE else "Managed")
    env = {"PET_MONITOR_INTERVAL": 0.1, "CONTENDER": contender} | env
    # Without the reset, the back-off between repeats would be measured.
    settings = {"heartbeatTimeoutSeconds": HEARTBEAT_TIMEOUT, "failurePolicy": {"resetAfterSeconds": 1}}
    settings["script"] = Path(__file__).with_name("train.py")
    with cluster.undo:
        job = cluster.run(
            container={"env": [{"name": name, "value": str(value)} for name, value in env.items()]},
            warm=True,
            **settings | spec,
        )
        yield cluster, job
