"""Reduces an MPI runtime's launcher and nodes to one kind of pod."""

from elasticjob.api.model import Json
from elasticjob.cli.convert.fields import Fields
from elasticjob.cli.convert.trainjob.steps import NODE, Step

_FOR_SSHD = ("command", "args", "ports", "readinessProbe", "livenessProbe", "startupProbe")
_DECIDE_THE_TRAINING = ("image", "env", "envFrom", "volumeMounts", "workingDir", "resources", "volumes")


def keep_the_launcher(mpi: Fields, job_set: Fields, launcher: Step, steps: list[Step]) -> Step:
    """Checks that the launcher's pod can stand for all nodes. Returns the step of the others, which is dropped."""
    others = next((step for step in steps if step.name == NODE and step is not launcher), None)
    if not mpi.take("runLauncherAsNode", bool) or launcher.name != "launcher" or not others:
        raise mpi.error("runLauncherAsNode", "must be true, with the jobs launcher and node, as in Kubeflow's runtime")
    kept, dropped = _settings(launcher), _settings(others)
    for name in sorted(name for name in {*kept, *dropped} if kept.get(name) != dropped.get(name)):
        if name in (*_DECIDE_THE_TRAINING, "initContainers"):
            raise others.job.error("template", f"differs from the launcher's in {name}, but all nodes must be alike")
        others.job.warn("template", f"differs from the launcher's in {name}, and every node now has the launcher's")
    del others.job.values["template"]
    for name in ("mpiImplementation", "sshAuthMountPath"):
        mpi.values.pop(name, None)
    job_set.values.pop("successPolicy", None)  # it was there because sshd never ends
    return others


def _settings(step: Step) -> Json:
    container = {name: value for name, value in step.container(NODE).values.items() if name not in _FOR_SSHD}
    container["the container's securityContext"] = container.pop("securityContext", None)
    sidecars = [each.values for each in step.pod.each("containers") if each.values.get("name") != NODE]
    template = step.job.inside("template")
    metadata = {kind: template.inside("metadata").values.get(kind) for kind in ("labels", "annotations")}
    return {
        name: value
        for name, value in (step.pod.values | container | metadata | {"containers": sidecars}).items()
        if value
    }
