"""Builds the single pod template of a converted job."""

from elasticjob.api.model import Json
from elasticjob.cli.convert.fields import Fields


def template_of(replica: Fields, trainer_name: str | None) -> tuple[Json, Fields]:
    """Returns the pod template and its trainer container, which is moved to the front."""
    old = replica.section("template")
    for name in ("apiVersion", "kind"):
        old.drop(name, "a pod template has none")
    metadata = old.section("metadata")
    metadata.values.pop("creationTimestamp", None)
    kept = {name: values for name in ("labels", "annotations") if (values := metadata.take(name, dict))}

    spec = old.inside("spec")
    del old.values["spec"]
    spec.drop("restartPolicy", "the job restarts its workers")
    for name in ("schedulerName", "priorityClassName"):
        spec.peek(name, str)
    containers = spec.each("containers")
    if not containers:
        raise spec.error("containers", "is missing")
    for container in containers:
        for name in ("name", "image"):
            if not container.peek(name, str):
                raise container.error(name, "is missing")
    trainer = next((container for container in containers if container.values["name"] == trainer_name), containers[0])
    spec.values["containers"].sort(key=lambda container: container is not trainer.values)
    _remove_what_an_export_adds(trainer)
    return {"metadata": kept, "spec": spec.values}, trainer


def add_to_metadata(template: Json, kind: str, values: Json) -> None:
    """Adds labels or annotations to the template. Its existing values win."""
    if values:
        template["metadata"][kind] = values | template["metadata"].get(kind, {})


def about_queueing(values: Json) -> Json:
    """Returns the labels or annotations that belong to a queue or a batch scheduler, which must go on the pods."""
    schedulers = ("kueue.x-k8s.io/", "kai.scheduler/", "volcano.sh/", "yunikorn.apache.org/", "run.ai/", "runai/")
    return {key: value for key, value in values.items() if "queue" in key or any(s in key for s in schedulers)}


def _remove_what_an_export_adds(trainer: Fields) -> None:
    ports = [port.values for port in trainer.each("ports") if port.values.get("name") != "pytorchjob-port"]
    trainer.values["ports"] = ports
    for name in ("ports", "resources"):
        if not trainer.values.get(name):
            trainer.values.pop(name, None)
