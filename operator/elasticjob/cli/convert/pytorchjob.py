"""Builds an ElasticJob's spec from Kubeflow's PyTorchJob or the TorchElastic Controller's ElasticJob."""

from collections.abc import Sequence

from elasticjob.api import command
from elasticjob.api.job import API_VERSION, KIND
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_BACKOFF_LIMIT
from elasticjob.cli.convert import launch, pods
from elasticjob.cli.convert.fields import Fields

OWN_ETCD = "each job gets an etcd of its own"
_GANG_SCHEDULERS = {"volcano": "Volcano", "scheduler-plugins-scheduler": "SchedulerPlugins"}


def translate(old: Fields, kubeflow: bool, entrypoint: Sequence[str]) -> tuple[Json, Fields]:
    """Returns the new spec, and the part of the old one that has the elastic policy."""
    # The older kind has directly under its spec what Kubeflow has in policies.
    elastic, run = (old.section("elasticPolicy"), old.section("runPolicy")) if kubeflow else (old, old)
    replica, size = _replicas(old, kubeflow)
    spec = _size(elastic, size)
    template, trainer = pods.template_of(replica, "pytorch" if kubeflow else None)
    started = launch.rewrite(trainer, entrypoint, entrypoint_is_launcher=not kubeflow)
    if started.hidden:
        spec["launcher"] = "Torchrun"
    spec |= _processes(old, elastic, started, kubeflow) | _failure_policy(run, elastic, replica, started)
    spec |= _lifetime(run) | _scheduling(run.section("schedulingPolicy"), template)
    for name in ("rdzvEndpoint", "rdzvBackend", "rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"):
        elastic.drop(name, OWN_ETCD)
    return spec | {"template": template}, elastic


def autoscalers(elastic: Fields, job: Json) -> list[Json]:
    """Returns a HorizontalPodAutoscaler for the converted job, if the elastic policy has metrics."""
    if "name" not in job["metadata"]:
        elastic.drop("metrics", "an autoscaler can't find a job whose name is generated")
    if not (metrics := elastic.take("metrics", list)):
        return []
    metadata = {key: value for key, value in job["metadata"].items() if key in ("name", "namespace")}
    spec = {
        "scaleTargetRef": {"apiVersion": API_VERSION, "kind": KIND, "name": metadata["name"]},
        "minReplicas": job["spec"]["minNodes"],
        "maxReplicas": job["spec"]["maxNodes"],
        "metrics": metrics,
    }
    return [{"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": spec}]


def _replicas(old: Fields, kubeflow: bool) -> tuple[Fields, int]:
    """Returns the replica spec that every node will use, and the total number of pods."""
    key = "pytorchReplicaSpecs" if kubeflow else "replicaSpecs"
    types = old.section(key)
    names = [name for role in ("worker", "master") for name in types.values if name.lower() == role]
    if not names:
        raise old.error(key, "has neither Worker nor Master")
    sections = {name: types.section(name) for name in names}
    counts = {name: 1 if (n := section.take("replicas", int)) is None else n for name, section in sections.items()}
    chosen = next((name for name in names if counts[name]), names[0])
    for name in set(names) - {chosen}:
        if counts[name] and sections[name].values.get("template") != sections[chosen].values.get("template"):
            types.warn(f"{name}.template", f"is dropped though it differs: every node now runs {chosen}'s")
        sections[name].values.clear()
    return sections[chosen], sum(counts.values())


def _size(elastic: Fields, size: int) -> Json:
    low, high = elastic.take("minReplicas", int), elastic.take("maxReplicas", int)
    low, high = low or min(size, high or size), high or max(size, low or size)
    if low > high:
        raise elastic.error("minReplicas", f"is {low}, which is above maxReplicas, {high}")
    if not low <= size <= high:
        elastic.warn(
            "minReplicas",
            f"and maxReplicas do not allow the {size} replicas, so the job asks for {min(max(size, low), high)}",
        )
    # Without `replicas`, the job would ask for its maximum.
    return {"minNodes": low, "maxNodes": high, "replicas": min(max(size, low), high)}


def _processes(old: Fields, elastic: Fields, started: launch.Launch, kubeflow: bool) -> Json:
    """Returns `procsPerNode` if it must be set. Unset, a job starts one process per GPU, like Kubeflow's `auto`."""
    given = [(old, "nprocPerNode"), (elastic, "nProcPerNode")] if kubeflow else []
    settings = [(part, name, str(part.values.pop(name))) for part, name in given if name in part.values]
    if started.one_process:
        for part, name, value in settings:
            if value not in ("1", "auto"):
                part.warn(name, "is dropped: it is for torchrun, and the command ran one process in each pod")
    if started.one_process or (not kubeflow and command.PROCS not in started.flags):
        return {"procsPerNode": 1}
    own = started.flags.get(command.PROCS)
    for part, name, value in settings:
        if command.is_count(value) and (own is None or "PET_NPROC_PER_NODE" in own):
            return {"procsPerNode": int(value)}
        if value not in ("auto", "gpu", own):
            part.warn(name, "is dropped: the command's own count wins, or else there is one process for each GPU")
    return {}


def _failure_policy(run: Fields, elastic: Fields, replica: Fields, started: launch.Launch) -> Json:
    flag, policy = started.flags.get("max-restarts", ""), replica.take("restartPolicy", str)
    limits = [
        run.take("backoffLimit", int),
        int(flag) if command.is_count(flag) else None,
        elastic.take("maxRestarts", int),
    ]
    given = [limit for limit in limits if limit is not None]
    limit = min(max(given), MAX_BACKOFF_LIMIT) if given else 0 if policy == "Never" else None
    if len(set(given)) > 1:
        run.warn("backoffLimit", f"and torchrun's restarts are now one budget of {limit} for the whole job")
    if policy == "ExitCode" or (policy and limit is None):
        replica.warn("restartPolicy", "is dropped: any failure is retried, up to failurePolicy.backoffLimit")
    return {} if limit is None else {"failurePolicy": {"backoffLimit": limit}}


def _lifetime(run: Fields) -> Json:
    if run.values.get("cleanPodPolicy") == "None":  # Kubeflow's default, and what happens here
        del run.values["cleanPodPolicy"]
    run.drop("cleanPodPolicy", "finished pods are kept for their logs, until ttlSecondsAfterFinished")
    kept: Json = {name: run.take(name, int) for name in ("activeDeadlineSeconds", "ttlSecondsAfterFinished")}
    kept["suspend"] = run.take("suspend", bool) or None
    return {name: value for name, value in kept.items() if value is not None}


def _scheduling(policy: Fields, template: Json) -> Json:
    if queue := policy.take("queue", str):
        pods.add_to_metadata(template, "annotations", {"scheduling.volcano.sh/queue-name": queue})
    if priority := policy.take("priorityClass", str):
        template["spec"].setdefault("priorityClassName", priority)
    for name in ("minAvailable", "minResources"):
        policy.drop(name, "training waits for minNodes, and scheduling.podGroup or gangTimeoutSeconds avoids deadlocks")
    timeout = policy.take("scheduleTimeoutSeconds", int)
    scheduler = "volcano" if queue else template["spec"].get("schedulerName")
    fields = {"gangTimeoutSeconds": timeout, "podGroup": _GANG_SCHEDULERS.get(scheduler)}
    return {"scheduling": {name: value for name, value in fields.items() if value}} if any(fields.values()) else {}
