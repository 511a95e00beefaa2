"""Handles a pod's uses of the names and numbers that only Kubeflow and JobSet gave it."""

import re

from elasticjob.api import command
from elasticjob.api.job import JOB_NAME_LABEL
from elasticjob.cli.convert.fields import Fields

_JOB_NAME = "metadata.labels['jobset.sigs.k8s.io/jobset-name']"
_OLD_LABELS = re.compile(r"jobset\.sigs\.k8s\.io/|batch\.kubernetes\.io/|\['job-name']")
_REPLACEMENTS = {
    "PET_NODE_RANK": "GROUP_RANK",
    "PET_NNODES": "GROUP_WORLD_SIZE",
    "PET_MASTER_ADDR": "MASTER_ADDR",
    "PET_MASTER_PORT": "MASTER_PORT",
    "JOB_COMPLETION_INDEX": "GROUP_RANK",
    "OMPI_COMM_WORLD_RANK": "RANK",
    "OMPI_COMM_WORLD_SIZE": "WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
}
_VARIABLE = re.compile(rf"\b({'|'.join(_REPLACEMENTS)})\b")
_HOST = re.compile(r"-(node|launcher)-\d+-\d+\.")
_MPI = re.compile(r"\b(import|from) (mpi4py|horovod)\b")


def translate(template: Fields, one_process: bool) -> None:
    """Replaces such uses where there is an equivalent, and raises where one would silently read something else."""
    pod = template.inside("spec")
    containers = [*pod.each("containers"), *pod.each("initContainers")]
    trainer = containers[0]
    for variable in (variable for container in containers for variable in container.each("env")):
        if any(text == _JOB_NAME for _, text in variable.texts()):
            variable.values["valueFrom"] = {"fieldRef": {"fieldPath": f"metadata.labels['{JOB_NAME_LABEL}']"}}
    for path, text in template.texts():
        if path.endswith("fieldPath") and _OLD_LABELS.search(text):
            raise template.error(path, f"reads {text:.100}, which the pods no longer have")
        if _OLD_LABELS.search(path) or _OLD_LABELS.search(text):
            template.warn(path, "names a label of JobSet's or of a Job's, which the pods no longer have")

    words = [*trainer.words("command"), *trainer.words("args")]
    can_set = one_process and command.is_python(words[0])
    for container in containers:
        _refuse_uses(container, is_code_exempt=can_set and container is trainer)
    if can_set and (names := sorted(set(_VARIABLE.findall(" ".join(words))))):
        settings = " ".join(f"{name}=${_REPLACEMENTS[name]}" for name in names)
        trainer.values["command"][:0] = ["torchrun", "--no-python", "sh", "-c", f'{settings} exec "$@"', "sh"]


def _refuse_uses(container: Fields, is_code_exempt: bool) -> None:
    for path, text in container.texts():
        is_command = path.startswith(("command[", "args["))
        if not (is_command or path.endswith(".value")):
            continue
        for name in _VARIABLE.findall(text):
            if not (is_code_exempt and is_command) or f"$({name})" in text or name.startswith("OMPI"):
                advice = f"read {_REPLACEMENTS[name]} in the script that torchrun starts"
                raise container.error(path, f"uses {name}, which the pod no longer has as it was; {advice}")
        if _HOST.search(text):
            raise container.error(path, "names one of the old job's hosts; use MASTER_ADDR in the script")
        if is_command and (module := _MPI.search(text)):
            raise container.error(path, f"imports {module[2]}, to which each process would now seem to be alone")
