"""The variables that configure stock torchrun."""

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller import command
from elasticjob.controller.children import etcd

_FOREVER = 10**8


def required_env(job: ElasticJob, tls: str) -> list[Json]:
    assert job.status.rendezvous is not None
    spec = job.spec
    interval = max(1, spec.heartbeat_timeout_seconds // 10)
    options = {
        "protocol": "https",
        "ca_cert": f"{tls}/ca.crt",
        "ssl_cert": f"{tls}/client.crt",
        "ssl_cert_key": f"{tls}/client.key",
        "keep_alive_interval": interval,
        # Peers prune by their own clocks, and restart nobody. That is left as a fallback for when the
        # operator is down.
        "keep_alive_max_attempt": max(60, 3 * spec.heartbeat_timeout_seconds) // interval,
        "join_timeout": _FOREVER,  # below minNodes, wait for capacity
        "last_call_timeout": 30,  # the operator ends it sooner
    }
    values = {
        "PET_NNODES": f"{spec.min_nodes}:{spec.max_nodes}",
        "PET_STANDALONE": "0",
        "PET_RDZV_BACKEND": "etcd-v2",
        "PET_RDZV_ENDPOINT": f"{etcd.host(job)}:{etcd.PORT}",
        "PET_RDZV_ID": job.status.rendezvous.pod_name,
        "PET_RDZV_CONF": ",".join(f"{name}={value}" for name, value in options.items()),
        # Otherwise agents keep the first round's store, and no node can join later.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    if spec.procs_per_node:
        values["PET_NPROC_PER_NODE"] = str(spec.procs_per_node)
    address = {"name": "PET_LOCAL_ADDR", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    return [*_variables(values), address]


def default_env(job: ElasticJob) -> list[Json]:
    values = {
        # torchrun counts per node, and charges survivors for each lost peer. The job keeps the budget.
        "PET_MAX_RESTARTS": str(_FOREVER),
        # No round is then shorter than the operator's poll.
        "PET_MONITOR_INTERVAL": "0.5",
    }
    if not job.spec.procs_per_node:
        values["PET_NPROC_PER_NODE"] = str(command.default_procs_per_node(job.spec))
    return _variables(values)


def _variables(values: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]
