"""Sets up a worker pod to run stock torchrun."""

import math

from elasticjob.api import command
from elasticjob.api.job import WORKER, ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.objects import common, quantities

_FOREVER = 10**8


def configure(job: ElasticJob, pod_spec: Json, etcd_pod_address: str) -> None:
    """Sets the variables by which stock torchrun finds the job's etcd."""
    # torchrun gives up at its first failed request, and the Service's DNS record or proxy rule may not be there yet. So
    # it gets the etcd pod's own address, which is safe because the run ends with that pod.
    pod_spec.setdefault("hostAliases", []).append({"ip": etcd_pod_address, "hostnames": [etcd.host(job)]})
    common.set_env(pod_spec["containers"][0], _required_env(job), _default_env(job))
    _count_cpus_by_limit(pod_spec["containers"][0])
    if job.spec.on_host_network:  # torchrun tells its agents apart by address and process id
        common.keep_apart_from(job, WORKER, pod_spec)


def _count_cpus_by_limit(trainer: Json) -> None:
    """Replaces an --nproc-per-node of cpu or auto with the CPU limit, where torchrun would count the machine's CPUs."""
    resources, first = trainer.get("resources") or {}, trainer.get("command") or []
    limits, words = resources.get("limits") or {}, [*first, *(trainer.get("args") or [])]
    has_devices = resources.get("claims") or any("/" in name for name in limits)
    for flag in command.launcher_flags(words):
        if flag.name == command.PROCS and "cpu" in limits and flag.value in ("cpu", *["auto"] * (not has_devices)):
            last, cpus = flag.words[-1], math.ceil(quantities.parse(limits["cpu"])) or 1
            part, place = (first, last) if last < len(first) else (trainer["args"], last - len(first))
            part[place] = f"{part[place].removesuffix(flag.value)}{cpus}"


def _required_env(job: ElasticJob) -> list[Json]:
    assert job.status.rendezvous is not None
    spec = job.spec
    interval = max(1, spec.heartbeat_timeout_seconds // 10)
    options = {
        "protocol": "https",
        "ca_cert": f"{common.TLS_PATH}/ca.crt",
        "ssl_cert": f"{common.TLS_PATH}/client.crt",
        "ssl_cert_key": f"{common.TLS_PATH}/client.key",
        "keep_alive_interval": interval,
        # torchrun's agents drop dead peers by their own clocks, and restart nobody. That is only a fallback for when
        # the operator is down.
        "keep_alive_max_attempt": max(60, 3 * spec.heartbeat_timeout_seconds) // interval,
        "join_timeout": _FOREVER,  # below minNodes, wait for capacity
        "last_call_timeout": 30,  # the operator ends it sooner
    }
    values = {
        "PET_NNODES": f"{spec.min_nodes}:{spec.max_nodes}",
        "PET_NPROC_PER_NODE": spec.procs_per_node,
        "PET_STANDALONE": "0",
        "PET_RDZV_BACKEND": "etcd-v2",
        "PET_RDZV_ENDPOINT": f"{etcd.host(job)}:{etcd.PORT}",
        "PET_RDZV_ID": job.status.rendezvous.pod_name,
        "PET_RDZV_CONF": ",".join(f"{name}={value}" for name, value in options.items()),
        # Otherwise agents keep the first round's store, and no node can join later.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return [*common.variables(values), common.variable_from_pod("PET_LOCAL_ADDR", "status.podIP")]


def _default_env(job: ElasticJob) -> list[Json]:
    return common.variables(
        {
            # torchrun counts restarts per node, even those for a lost peer. The job's backoffLimit applies instead.
            "PET_MAX_RESTARTS": _FOREVER,
            # No round is then shorter than the operator's poll after a change.
            "PET_MONITOR_INTERVAL": 0.5,
            "PET_NPROC_PER_NODE": command.default_procs_per_node(job.spec),
        }
    )
