"""Turns a runtime's dataset and model initializers into init containers."""

from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob import patches
from elasticjob.cli.convert.trainjob.steps import Step

ROLES = {"dataset-initializer": "dataset", "model-initializer": "model"}
_PRIVATE_VOLUMES = {"emptyDir", "ephemeral"}
_READ_ONLY_VOLUMES = {"configMap", "secret", "projected", "downwardAPI", "image"}


def move_into(trainer: Step, steps: list[Step], settings: Fields, claims: set[str]) -> None:
    """Puts the initializers before the trainer's own init containers. `settings` is the TrainJob's `initializer`."""
    pod, containers = trainer.pod, []
    for step in steps:
        if trainer.name in step.waits_for or step.parallelism != 1 or len(step.pod.each("containers")) != 1:
            raise step.job.error("template", "must be one pod with one container that runs before the trainer")
        container = step.container(str(step.role))
        _configure(container, settings.section(ROLES[str(step.role)]))
        old = step.job.section("template").section("spec")
        moved = [*old.each("initContainers"), *old.each("containers")]
        shared = _move_volumes(old, pod, moved, step.name) | claims
        if any(mount.peek("name", str) in shared for each in moved for mount in each.each("volumeMounts")):
            effect = "so it writes to its volume from several pods at once, and again while others train"
        else:
            effect = "but as before it shares no volume with the trainer"
        settings.related("the ", {}).warn(str(step.role), f"now runs in every new pod, as an init container, {effect}")
        containers += [each.values for each in moved]
        _move_the_rest(old, pod)
    for name in ROLES.values():
        if name in settings.values:
            raise settings.error(name, f"is set, but the runtime has no {name}-initializer")
    settings.refuse_the_rest()
    if containers:
        pod.values["initContainers"] = [*containers, *(each.values for each in pod.each("initContainers"))]
        names = [each.peek("name", str) for kind in ("initContainers", "containers") for each in pod.each(kind)]
        if len(set(names)) < len(names):
            raise pod.error("initContainers", "would share a name with an initializer's container; rename one")


def _configure(container: Fields, settings: Fields) -> None:
    if (uri := settings.take("storageUri", str)) is not None:
        patches.set_variable(container, "STORAGE_URI", uri)
    patches.upsert_variables(container, settings.each("env"))
    settings.values.pop("env", None)
    if secret := settings.section("secretRef").take("name", str):
        container.values["envFrom"] = [*(container.peek("envFrom", list) or []), {"secretRef": {"name": secret}}]
    settings.refuse_the_rest()
    if any((variable.peek("value", str) or "").startswith("cache://") for variable in container.each("env")):
        raise settings.error("storageUri", "asks for Kubeflow's data cache, which can be started only for a TrainJob")


def _move_volumes(old: Fields, pod: Fields, containers: list[Fields], step: str) -> set[str | None]:
    """Adds an initializer's volumes to the pod, and returns the names of those that outlast a pod."""
    volumes = {volume.peek("name", str): volume.values for volume in pod.each("volumes")}
    mounts = [mount for container in containers for mount in container.each("volumeMounts")]
    lasting = set()
    for volume in old.each("volumes"):
        name, is_private = volume.peek("name", str), bool(_PRIVATE_VOLUMES & set(volume.values))
        # In two pods, the same name did not have to mean the same files.
        new = f"{step}-{name}" if name in volumes and (is_private or volumes[name] != volume.values) else name
        for mount in mounts:
            if mount.peek("name", str) == name:
                mount.values["name"] = new
        volumes[new] = volume.values | {"name": new}
        if not is_private and not _READ_ONLY_VOLUMES & set(volume.values):
            lasting.add(new)
    if volumes:
        pod.values["volumes"] = list(volumes.values())
    return lasting


def _move_the_rest(old: Fields, pod: Fields) -> None:
    secrets = pod.peek("imagePullSecrets", list) or []
    if more := [secret for secret in old.take("imagePullSecrets", list) or [] if secret not in secrets]:
        pod.values["imagePullSecrets"] = [*secrets, *more]
    for name, value in list(old.values.items()):
        if name in ("containers", "initContainers", "volumes", "restartPolicy") or pod.values.get(name) == value:
            del old.values[name]
        old.drop(name, "the initializer now runs in the trainer's pod, with that pod's setting")
