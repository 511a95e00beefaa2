"""Translates the options of `elasticjob run` into a job's spec and Secrets."""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from elasticjob.api import command
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_NODES, ResizePolicy
from elasticjob.client.errors import ClientError
from elasticjob.client.shipping.shipment import Shipment, place_in

_SCRIPT_FOLDER = "/elasticjob-script"
_MAX_SCRIPT = 1_000_000  # a Secret holds 1 MiB
_NUMBER, _LABEL, _VALUE = r"(\d+\.?\d*|\.\d+)", r"([-a-z0-9.]+/)?[-\w.]+", r"[-\w.]*"
_TAINT = rf"{_LABEL}(={_VALUE})?(:(NoSchedule|PreferNoSchedule|NoExecute))?"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The options of `elasticjob run`. Each field is the flag of the same name, and `args` is what follows `--`."""

    image: str
    nodes: int | tuple[int, int]
    args: Sequence[str] = ()
    script: str | Path | None = None
    dir: str | Path | None = None
    requirements: str | Path | None = None
    include: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    claims: Sequence[tuple[str, str]] = ()  # each claim's name, and the path to mount it at
    secrets: Sequence[str] = ()  # each of their keys becomes a variable
    cpu: str | float | None = None
    memory: str | None = None
    gpus: int = 0
    gpu_resource: str | None = None
    service_account: str | None = None
    tolerations: Sequence[str] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    spares: int = 0
    resize_policy: ResizePolicy | Literal["Auto", "InPlace", "Restart"] | None = None
    resume_args: Sequence[str] = ()
    queue: str | None = None
    checkpoint_url: str | None = None


def bounds(nodes: int | tuple[int, int], most: int = MAX_NODES) -> tuple[int, int]:
    """Returns the minimum and the maximum number of nodes, and raises if they are out of range."""
    low, high = (nodes, nodes) if isinstance(nodes, int) else nodes
    if not 1 <= low <= high <= most:
        raise ClientError(f"the nodes {low}:{high} must have 1 <= MIN <= MAX <= {most}")
    return low, high


def translate(name: str, run: Run, salt: bytes, warn: Callable[[str], None]) -> tuple[Json, dict[str, Json]]:
    """Returns the job's spec, and the contents of the Secrets that it needs, by name. The salt varies those names."""
    fewest, most = bounds(run.nodes)
    for option in ("args", "include", "resume_args", "secrets", "tolerations"):
        if isinstance(words := getattr(run, option), str):
            raise ClientError(f"{option} is a list, as in {option}={words.split()}")
    if run.gpu_resource and not run.gpus:
        raise ClientError("--gpu-resource needs --gpus")
    _check_forms(run)
    if run.include and not run.dir:
        raise ClientError("--include needs --dir")
    try:
        pod, secrets = _pod(name, run, salt, warn)
    except OSError as error:
        raise ClientError(f"cannot read {error.filename}: {error.strerror}") from error
    options = {"spares": run.spares, "resizePolicy": run.resize_policy, "resumeArgs": [*map(str, run.resume_args)]}
    given = _given({**options, "checkpointUrl": run.checkpoint_url})
    return {"minNodes": fewest, "maxNodes": most, **given, "template": {"spec": pod}}, secrets


def _pod(name: str, run: Run, salt: bytes, warn: Callable[[str], None]) -> tuple[Json, dict[str, Json]]:
    folder, requirements, script = (Path(path) if path else None for path in (run.dir, run.requirements, run.script))
    words, secrets, in_folder = list(map(str, run.args)), {}, None
    mounts = [
        (f"claim-{number}", path, {"persistentVolumeClaim": {"claimName": claim}})
        for number, (claim, path) in enumerate(run.claims)
    ]
    if script and folder:
        if not (in_folder := place_in(folder, script)):
            raise ClientError(f"{script} is not in {folder}. Name a script in there, or give its path there after --")
        words = ["torchrun", in_folder, *words]
    elif script:
        file, source = re.sub(r"[^-.\w]", "_", script.name, flags=re.ASCII), _source_of(script)
        secrets[own := f"{name}-script-{_digest(salt, source)}"] = _content({file: source})
        mounts.append(("script", _SCRIPT_FOLDER, {"secret": {"secretName": own}}))
        words = ["torchrun", f"{_SCRIPT_FOLDER}/{file}", *words]
    elif not words:
        raise ClientError("give --script FILE, or a command after --, as in: -- train.py --epochs 3")
    elif words[0].startswith("-"):
        words.insert(0, "torchrun")
    elif words[0].endswith(".py"):
        in_folder = place_in(folder, Path(words[0])) if words[0].startswith("/") else words[0]
        words = ["torchrun", in_folder or words[0], *words[1:]]

    # The operator counts only the GPUs that it knows by name. Unlike procsPerNode, this yields to the command's flag.
    env = ({"PET_NPROC_PER_NODE": str(run.gpus)} if run.gpu_resource else {}) | dict(run.env)
    optional = {
        "env": [{"name": variable, "value": _escaped(str(value))} for variable, value in env.items()],
        "envFrom": [{"secretRef": {"name": secret}} for secret in run.secrets],
        "resources": _given({"limits": _limits(run)}),
        "volumeMounts": [{"name": volume, "mountPath": path} for volume, path, _ in mounts],
    }
    trainer = {"name": "trainer", "image": run.image, "command": words} | _given(optional)
    pod = {"containers": [trainer]} | _given({"volumes": [{"name": volume} | kind for volume, _, kind in mounts]})
    pod |= _placement(run)
    if folder or requirements:
        shipment = Shipment(folder, requirements, run.include, in_folder, warn)
        prefix = f"{name}-code-{_digest(salt, shipment.packed)}"
        parts = {f"{prefix}-{number}": _content(files) for number, files in enumerate(shipment.contents())}
        shipment.add_to(pod, list(parts))
        secrets |= parts
    for container in (*pod.get("initContainers", ()), trainer):
        container["command"] = list(map(_escaped, container["command"]))
    if problem := command.exceeded_limit_in(trainer["command"]):
        raise ClientError(problem)
    return pod, secrets


def _check_forms(run: Run) -> None:
    """Raises for a value that the API server would refuse only in a pod. It is not quoted, since it may be a token."""
    selectors = [f"{label}={value}" for label, value in run.node_selector.items()]
    forms: list[tuple[str, Sequence[object], str, str]] = [
        ("cpu", [run.cpu], rf"{_NUMBER}m?", "a number of cores, as in 8 or 500m"),
        ("memory", [run.memory], rf"{_NUMBER}[MGT]i?", "an amount with its unit, as in 512Mi or 32Gi"),
        ("gpu-resource", [run.gpu_resource], r"[-a-z0-9.]+/[-\w.]+", "a resource's whole name, as in amd.com/gpu"),
        ("secret", run.secrets, "[-a-z0-9.]+", "the name of a Secret"),
        ("service-account", [run.service_account], "[-a-z0-9.]+", "the name of a ServiceAccount"),
        ("toleration", run.tolerations, _TAINT, "one KEY[=VALUE][:EFFECT], as in spot=true:NoSchedule"),
        ("node-selector", selectors, f"{_LABEL}={_VALUE}", "one LABEL=VALUE, as in pool=spot"),
    ]
    for flag, values, pattern, form in forms:
        if not all(value is None or re.fullmatch(pattern, str(value), re.ASCII) for value in values):
            raise ClientError(f"--{flag} takes {form}")


def _limits(run: Run) -> Json:
    """Returns the trainer's limits, which Kubernetes also takes for its requests."""
    return _given({"cpu": run.cpu, "memory": run.memory, run.gpu_resource or "nvidia.com/gpu": run.gpus})


def _placement(run: Run) -> Json:
    """Returns the pod's fields that say where it runs, and as whom."""
    tolerations = list(map(_toleration, run.tolerations))
    selector = {label: str(value) for label, value in run.node_selector.items()}
    return _given({"tolerations": tolerations, "nodeSelector": selector, "serviceAccountName": run.service_account})


def _toleration(taint: str) -> Json:
    rest, _, effect = taint.partition(":")
    key, has_value, value = rest.partition("=")
    return _given({"key": key, "operator": "Equal" if has_value else "Exists", "value": value, "effect": effect})


def _escaped(text: str) -> str:
    """Escapes what the kubelet would expand in a command or a variable: `$$` and `$(NAME)`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _source_of(script: Path) -> bytes:
    with script.open("rb") as file:
        source = file.read(_MAX_SCRIPT + 1)
    if len(source) > _MAX_SCRIPT:
        raise ClientError("--script goes into a Secret, which holds only 1 MB; use --dir")
    return source


def _content(files: Mapping[str, bytes]) -> Json:
    return {"immutable": True, "data": {name: base64.b64encode(data).decode() for name, data in files.items()}}


def _digest(salt: bytes, data: bytes) -> str:
    return hashlib.sha256(salt + data).hexdigest()[:8]


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
