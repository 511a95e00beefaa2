"""Translates Kubeflow's PyTorchJobs and the TorchElastic Controller's ElasticJobs."""

import re
from collections.abc import Sequence

import click
from pydantic import ValidationError

from elasticjob.api import command
from elasticjob.api.job import API_VERSION, KIND, NAME, QUEUE_LABEL
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_BACKOFF_LIMIT, Spec
from elasticjob.cli.convert import launch, pods
from elasticjob.cli.convert.documents import EXPAND_IT, VARIABLE
from elasticjob.cli.convert.fields import Fields

_PYTORCH_JOB = ("kubeflow.org/v1", "PyTorchJob")
_TORCHELASTIC = ("elastic.pytorch.org/v1alpha1", "ElasticJob")
_OLD_KINDS = (_PYTORCH_JOB, _TORCHELASTIC)
_MAY_HOLD_VARIABLES = re.compile(r"^\.status\.|\.managedFields\[|\.(command|args)\[|\.(annotations|data|stringData)\.")
_GANG_SCHEDULERS = {"volcano": "Volcano", "scheduler-plugins-scheduler": "SchedulerPlugins"}
_OWN_ETCD = "each job gets an etcd of its own"


def convert_all(
    documents: Sequence[Json], entrypoint: Sequence[str], namespace: str | None
) -> tuple[list[Json], list[str]]:
    """Converts the documents, and returns the objects to apply and the warnings."""
    if not any(_type(document) in _OLD_KINDS for document in documents):
        found = ", ".join(sorted({" ".join(_type(document)) for document in documents})) or "nothing"
        raise click.ClickException(
            f"the file has no {' '.join(_PYTORCH_JOB)} or {' '.join(_TORCHELASTIC)}, but {found}"
        )
    objects: list[Json] = []
    warnings: list[str] = []
    for document in documents:
        metadata = document.get("metadata")
        name = (metadata.get("name") or metadata.get("generateName")) if isinstance(metadata, dict) else None
        source = Fields(document, f"{document['kind']} {name or 'without a name'}", warnings)
        _look_for_variables(source)
        if _type(document) in _OLD_KINDS:
            objects += _convert(source, _type(document) == _PYTORCH_JOB, entrypoint, namespace)
        else:
            objects.append(_passed_through(source, str(name), namespace))
    return objects, warnings


def _type(document: Json) -> tuple[str, str]:
    return str(document.get("apiVersion")), str(document.get("kind"))


def _passed_through(source: Fields, name: str, namespace: str | None) -> Json:
    if namespace and "metadata" in source.values:  # it moves with the job; ignored if it is cluster-scoped
        source.inside("metadata").values["namespace"] = namespace
    if source.values["kind"] == "HorizontalPodAutoscaler":
        target = source.inside("spec").inside("scaleTargetRef")
        if _type(target.values) in _OLD_KINDS:
            target.values |= {"apiVersion": API_VERSION, "kind": KIND}
            target.warn("kind", "is now the converted job's")
    elif (
        source.values["kind"] in (_PYTORCH_JOB[1], _TORCHELASTIC[1]) and source.values.get("apiVersion") != API_VERSION
    ):
        source.warn("apiVersion", "is not one that can be converted, so it is passed through")
    elif "etcd" in name:
        source.warn("metadata.name", f"suggests a rendezvous. It is passed through, but {_OWN_ETCD}")
    return source.values


def _convert(source: Fields, kubeflow: bool, entrypoint: Sequence[str], namespace: str | None) -> list[Json]:
    for name in ("apiVersion", "kind", "status"):
        source.values.pop(name, None)
    metadata, old = _metadata(source, namespace), source.section("spec")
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
    for kind in ("labels", "annotations"):
        pods.add_to_metadata(template, kind, pods.about_queueing(metadata.get(kind, {})))
    if QUEUE_LABEL in metadata.get("labels", {}) and spec.pop("suspend", None):
        source.warn("spec.runPolicy.suspend", "was dropped, because the job waits for its queue without it")
    for name in ("rdzvEndpoint", "rdzvBackend", "rdzvHost", "rdzvPort", "rdzvId", "rdzvConf", "standalone"):
        elastic.drop(name, _OWN_ETCD)

    job: Json = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
    job["spec"] = spec | {"template": {name: part for name, part in template.items() if part}}
    _validate(source, job["spec"])
    autoscalers = _autoscalers(elastic, job) if kubeflow else []
    source.drop_the_rest()
    return [job, *autoscalers]


def _look_for_variables(source: Fields) -> None:
    for path, text in source.texts():
        if (variable := VARIABLE.search(text)) and not _MAY_HOLD_VARIABLES.search(f".{path}"):
            message = f"has the unexpanded variable {variable[0]}; {EXPAND_IT}"
            if _type(source.values) in _OLD_KINDS and not re.search(r"\.env\[\d+]\.value$", path):
                raise source.error(path, message)
            source.warn(path, message)


def _metadata(source: Fields, namespace: str | None) -> Json:
    """Returns the new job's metadata, without the fields that the API server adds to an exported object."""
    old = source.inside("metadata")
    del source.values["metadata"]
    name, stem = old.peek("name", str), old.peek("generateName", str)
    if not NAME.fullmatch(name or (stem and f"{stem[:58]}x") or ""):
        raise old.error("name", "must be up to 63 lower-case letters, digits, dashes and dots")
    for unwanted in ("ownerReferences", "finalizers"):
        old.drop(unwanted, "they belong to the old job")
    annotations = old.inside("annotations").values
    annotations.pop("kubectl.kubernetes.io/last-applied-configuration", None)
    metadata: Json = {"name": name} if name else {"generateName": stem}
    metadata |= {"namespace": namespace or old.peek("namespace", str), "labels": old.peek("labels", dict)}
    return {key: value for key, value in (metadata | {"annotations": annotations}).items() if value}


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


def _autoscalers(elastic: Fields, job: Json) -> list[Json]:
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


def _validate(source: Fields, spec: Json) -> None:
    try:
        Spec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise source.error("spec", f"would give {where}: {first['input']}, but {first['msg'].lower()}") from error
