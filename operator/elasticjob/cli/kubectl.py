"""All access to the cluster goes through kubectl, so that credentials, contexts and proxies work just as there."""

import json
import re
import subprocess
from collections.abc import Mapping
from typing import Any

import click

_RESOURCE = "elasticjobs.elasticjob.dev"


class KubectlError(click.ClickException):
    @property
    def not_found(self) -> bool:
        return "(NotFound)" in self.message


class Kubectl:
    def __init__(self, flags: Mapping[str, str]) -> None:
        self.namespace = flags.get("namespace")
        self._command = ["kubectl", *(f"--{name}={value}" for name, value in flags.items())]

    def get_jobs(self, *selection: str) -> dict[str, Any]:
        """One by its name, or else a List."""
        return self._json("get", _RESOURCE, *selection)

    def patch_job(self, name: str, patch: object) -> dict[str, Any]:
        return self._json("patch", _RESOURCE, name, "--type=merge", f"--patch={json.dumps(patch)}")

    def delete_job(self, name: str) -> None:
        self._run("delete", _RESOURCE, name)

    def create(self, body: object, *flags: str) -> dict[str, Any]:
        return self._json("create", "--filename=-", *flags, stdin=json.dumps(body).encode())

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        try:
            pipe = subprocess.PIPE
            return subprocess.Popen([*self._command, *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
        except FileNotFoundError:
            raise KubectlError("kubectl is not on the PATH") from None

    def _json(self, *arguments: str, stdin: bytes = b"") -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(self._run(*arguments, "--output=json", stdin=stdin))
        return answer

    def _run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        with self.start(*arguments) as process:
            output, errors = process.communicate(stdin)
        if process.returncode:
            raise KubectlError(complaint(errors))
        return output


def complaint(errors: bytes) -> str:
    """kubectl's error, without the log lines of its retries."""
    lines = [line for line in errors.decode(errors="replace").splitlines() if not re.match(r"[EIW]\d{4} ", line)]
    message = "\n".join(lines).removeprefix("error: ")
    if "have a resource type" in message or "no matches for kind" in message:
        return "this cluster has no ElasticJob resource; install the elasticjob chart"
    return message
