"""`run`: from flags to a job, with its script in a ConfigMap that goes when the job does."""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import click

from elasticjob.api.job import API_VERSION, KIND, NAME, QUEUE_LABEL
from elasticjob.api.model import Json
from elasticjob.api.spec import MAX_NODES
from elasticjob.cli.kubectl import Kubectl, KubectlError

_SCRIPT_FOLDER = "/elasticjob-script"
_MAX_SCRIPT = 1_000_000  # a ConfigMap holds 1 MiB


@dataclass(frozen=True)
class Request:
    """The flags and arguments of `run`."""

    name: str
    image: str
    nodes: str
    spares: int = 0
    gpus: int = 0
    resize_policy: str | None = None
    queue: str | None = None
    script: IO[bytes] | None = None
    env: tuple[str, ...] = ()
    claim: tuple[str, ...] = ()
    args: tuple[str, ...] = ()


def preview(kubectl: Kubectl, request: Request, checked_by: str) -> list[Json]:
    """The objects that `create` would make. If `checked_by` is "server", the API server checks them."""
    objects = _objects(request, kubectl.namespace, salt=b"")
    for body in objects if checked_by == "server" else ():
        kubectl.create(body, "--dry-run=server")
    return objects


def create(kubectl: Kubectl, request: Request) -> list[Json]:
    """Creates the job, and then its script's ConfigMap, which needs the job's UID to be owned by it."""
    # Salted, because the ConfigMap of a job that has just been deleted may still be there.
    job, *scripts = _objects(request, kubectl.namespace, salt=secrets.token_bytes())
    job = kubectl.create(job)
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": request.name, "uid": job["metadata"]["uid"]}
    try:
        return [job, *(kubectl.create(s | {"metadata": s["metadata"] | {"ownerReferences": [owner]}}) for s in scripts)]
    except KubectlError:
        kubectl.delete_job(request.name)  # it could never start
        raise


def _objects(request: Request, namespace: str | None, salt: bytes) -> list[Json]:
    if not NAME.fullmatch(request.name):
        raise click.BadParameter("use up to 63 lower-case letters, digits, dashes and dots", param_hint="NAME")
    if request.queue is not None and not NAME.fullmatch(request.queue):
        raise click.BadParameter(f"{request.queue!r} is not the name of a LocalQueue", param_hint="--queue")
    metadata = {"name": request.name} | ({"namespace": namespace} if namespace else {})
    command, scripts = list(request.args), []
    mounts = [
        (f"claim-{number}", path, {"persistentVolumeClaim": {"claimName": name}})
        for number, (name, path) in enumerate(
            _parts(claim, "([^:]+):(/.*)", "--claim", "NAME:/PATH") for claim in request.claim
        )
    ]
    if request.script:
        file = re.sub(r"[^-.\w]", "_", Path(request.script.name).name, flags=re.ASCII)
        scripts.append(_config_map(metadata, file, request.script.read(_MAX_SCRIPT + 1), salt))
        mounts.append(("script", _SCRIPT_FOLDER, {"configMap": {"name": scripts[0]["metadata"]["name"]}}))
        command = ["torchrun", f"{_SCRIPT_FOLDER}/{file}", *command]
    elif not command:
        raise click.UsageError("give --script FILE, or a command after --, as in: -- train.py --epochs 3")
    elif command[0].endswith(".py") or command[0].startswith("-"):
        command.insert(0, "torchrun")

    variables = (_parts(variable, "([^=]+)=(.*)", "--env", "NAME=VALUE") for variable in request.env)
    optional = {
        "env": [{"name": name, "value": value} for name, value in variables],
        "resources": request.gpus and {"limits": {"nvidia.com/gpu": request.gpus}},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path, _ in mounts],
    }
    trainer = {"name": "trainer", "image": request.image, "command": command} | {k: v for k, v in optional.items() if v}
    pod = {"containers": [trainer]} | (
        {"volumes": [{"name": name} | kind for name, _, kind in mounts]} if mounts else {}
    )
    options = {"spares": request.spares, "resizePolicy": request.resize_policy}
    spec = (
        _bounds(request.nodes) | {name: value for name, value in options.items() if value} | {"template": {"spec": pod}}
    )
    labels = {"labels": {QUEUE_LABEL: request.queue}} if request.queue else {}
    return [{"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata | labels, "spec": spec}, *scripts]


def _bounds(text: str) -> Json:
    low, high = _parts(text, r"([0-9]{1,9})(?::([0-9]{1,9}))?", "--nodes", "MIN:MAX or a number")
    if not 1 <= int(low) <= int(high or low) <= MAX_NODES:
        raise click.BadParameter(f"{text!r} must have 1 <= MIN <= MAX <= {MAX_NODES}", param_hint="--nodes")
    return {"minNodes": int(low), "maxNodes": int(high or low)}


def _config_map(metadata: Json, file: str, source: bytes, salt: bytes) -> Json:
    if len(source) > _MAX_SCRIPT:
        raise click.BadParameter("a ConfigMap holds only 1 MB; put the script in the image", param_hint="--script")
    try:
        content = {"data": {file: source.decode()}}
    except UnicodeDecodeError:
        content = {"binaryData": {file: base64.b64encode(source).decode()}}
    name = f"{metadata['name']}-script-{hashlib.sha256(salt + source).hexdigest()[:8]}"
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata | {"name": name}} | content


def _parts(text: str, pattern: str, flag: str, form: str) -> tuple[str, ...]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match.groups("")
    raise click.BadParameter(f"{text!r} is not {form}", param_hint=flag)
