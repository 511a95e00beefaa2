"""Converts the jobs among some documents, and passes the other documents through."""

import re
from collections.abc import Sequence

import click
from pydantic import ValidationError

from elasticjob.api.job import API_VERSION, KIND, NAME, QUEUE_LABEL
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_NODES, Spec
from elasticjob.cli.convert import pods, pytorchjob
from elasticjob.cli.convert.documents import EXPAND_IT, VARIABLE
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob import runtimes, translation
from elasticjob.client.kubectl import Kubectl

_PYTORCH_JOB = ("kubeflow.org/v1", "PyTorchJob")
_TORCHELASTIC = ("elastic.pytorch.org/v1alpha1", "ElasticJob")
_TRAIN_JOB = (runtimes.API_VERSION, "TrainJob")
_OLD_KINDS = (_TRAIN_JOB, _PYTORCH_JOB, _TORCHELASTIC)
_MAY_HOLD_VARIABLES = re.compile(r"^\.status\.|\.managedFields\[|\.(command|args)\[|\.(annotations|data|stringData)\.")


def convert_all(
    documents: Sequence[Json], entrypoint: Sequence[str], kubectl: Kubectl, nodes: tuple[int, int] | None = None
) -> tuple[list[Json], list[str]]:
    """Converts the documents, and returns the objects to apply and the warnings."""
    if nodes and not 1 <= nodes[0] <= nodes[1] <= MAX_NODES:
        raise click.BadParameter(f"it must hold that 1 <= MIN <= MAX <= {MAX_NODES}", param_hint="--nodes")
    if not any(_type(document) in _OLD_KINDS for document in documents):
        found = ", ".join(sorted({" ".join(_type(document)) for document in documents})) or "nothing"
        raise click.ClickException(f"the file has no {' or '.join(map(' '.join, _OLD_KINDS))}, but {found}")
    objects: list[Json] = []
    warnings: list[str] = []
    known = runtimes.Runtimes(documents, kubectl)
    for document in documents:
        if runtimes.is_runtime(document):  # it becomes a part of each job that uses it
            continue
        metadata = document.get("metadata")
        name = (metadata.get("name") or metadata.get("generateName")) if isinstance(metadata, dict) else None
        source = Fields(document, f"{document['kind']} {name or 'without a name'}", warnings)
        _look_for_variables(source)
        if _type(document) in _OLD_KINDS:
            objects += _convert(source, known, entrypoint, kubectl.namespace, nodes)
        else:
            objects.append(_passed_through(source, str(name), kubectl.namespace))
    return objects, warnings + [f"{name} is left out, because no job in the file uses it" for name in known.unused()]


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
        any(source.values["kind"] == kind for _, kind in _OLD_KINDS) and source.values.get("apiVersion") != API_VERSION
    ):
        source.warn("apiVersion", "is not one that can be converted, so it is passed through")
    elif "etcd" in name:
        source.warn("metadata.name", f"suggests a rendezvous. It is passed through, but {pytorchjob.OWN_ETCD}")
    return source.values


def _convert(
    source: Fields,
    known: runtimes.Runtimes,
    entrypoint: Sequence[str],
    namespace: str | None,
    nodes: tuple[int, int] | None,
) -> list[Json]:
    kind, old_metadata = _type(source.values), source.inside("metadata")
    for name in ("apiVersion", "kind", "status"):
        source.values.pop(name, None)
    metadata, old = _metadata(source, namespace), source.section("spec")
    claims: list[Json] = []
    if kind == _TRAIN_JOB:
        _look_for_variables(runtime := known.of(old, old_metadata))
        spec, claims = translation.translate(old, runtime, metadata, entrypoint)
    else:
        spec, elastic = pytorchjob.translate(old, kind == _PYTORCH_JOB, entrypoint)
    template = spec.pop("template")
    for name in ("labels", "annotations"):
        pods.add_to_metadata(template, name, pods.about_queueing(metadata.get(name, {})))
    if QUEUE_LABEL in metadata.get("labels", {}) and spec.pop("suspend", None):
        field = "runPolicy.suspend" if kind == _PYTORCH_JOB else "suspend"
        old.warn(field, "was dropped, because the job waits for its queue without it")
    if nodes:
        _make_elastic(source, spec, *nodes)

    job: Json = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
    job["spec"] = spec | {"template": {name: part for name, part in template.items() if part}}
    _validate(source, job["spec"])
    autoscalers = pytorchjob.autoscalers(elastic, job) if kind == _PYTORCH_JOB else []
    source.drop_the_rest()
    return [*claims, job, *autoscalers]


def _make_elastic(source: Fields, spec: Json, low: int, high: int) -> None:
    if high != spec["maxNodes"]:
        source.warn(
            "--nodes",
            f"changes the full size from {spec['maxNodes']} to {high} nodes, and so the global batch, unless the "
            f"script makes up for it. A maximum of {spec['maxNodes']} keeps the old run",
        )
    if low < high:
        source.warn(
            "--nodes",
            "lets the size change. A script with its own training loop must then resume from a checkpoint and keep "
            "its global batch, which `elasticjob rehearse` checks",
        )
    spec |= {"minNodes": low, "maxNodes": high, "replicas": high}


def _look_for_variables(source: Fields) -> None:
    for path, text in source.texts():
        if (variable := VARIABLE.search(text)) and not _MAY_HOLD_VARIABLES.search(f".{path}"):
            message = f"has the unexpanded variable {variable[0]}; {EXPAND_IT}"
            is_converted = _type(source.values) in _OLD_KINDS or runtimes.is_runtime(source.values)
            if is_converted and not re.search(r"\.env\[\d+]\.value$", path):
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


def _validate(source: Fields, spec: Json) -> None:
    try:
        Spec.model_validate(spec)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise source.error("spec", f"would give {where}: {first['input']}, but {first['msg'].lower()}") from error
