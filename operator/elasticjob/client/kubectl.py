"""All access to the cluster goes through kubectl, so that credentials, contexts and proxies work just as there."""

import json
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from elasticjob.client.errors import ClientError, NotFoundError

_RESOURCE = "elasticjobs.elasticjob.dev"
_POLL_SECONDS = 1
_LAST_REQUEST_SECONDS = 5  # so that a short wait still gets one answer


class Kubectl:
    """Runs kubectl with the connection flags that the user gave."""

    def __init__(self, flags: Mapping[str, str], warn: Callable[[str], None]) -> None:
        """Stores the connection flags. `warn` is called with problems that do not end a call."""
        self.namespace, self.warn = flags.get("namespace"), warn
        self._command = ["kubectl", *(f"--{name}={value}" for name, value in flags.items())]

    def get_jobs(self, *selection: str) -> dict[str, Any]:
        """Returns one job if the selection is a name, and else a List."""
        return self._json("get", _RESOURCE, *selection)

    def get_pod(self, name: str, *flags: str) -> dict[str, Any]:
        return self._json("get", "pod", name, *flags)

    def find(self, resource: str, name: str, namespace: str | None) -> dict[str, Any] | None:
        """Returns an object of any resource, or None if there is none of that name."""
        where = [f"--namespace={namespace}"] if namespace else []
        found = self.output("get", f"{resource}/{name}", *where, "--ignore-not-found", "--output=json")
        return json.loads(found) if found.strip() else None

    def poll_jobs(self, *selection: str, deadline: float | None = None) -> Iterator[dict[str, Any]]:
        """Yields the selected job or List each second, until the job has ended.

        The first request starts at once, before any iteration. Its failure raises, while later failures are retried. A
        request that is unanswered at `deadline`, a `time.monotonic` value, raises `TimeoutError`.
        """
        request = ("get", _RESOURCE, *selection, "--output=json")
        first = self.start(*request)

        def answer_of(process: subprocess.Popen[bytes]) -> Any:
            timeout = deadline and max(deadline - time.monotonic(), _LAST_REQUEST_SECONDS)
            return json.loads(_output_of(process, timeout=timeout))

        def answers() -> Iterator[dict[str, Any]]:
            body, last_error = answer_of(first), None
            yield body
            while not body.get("status", {}).get("completionTime"):
                time.sleep(_POLL_SECONDS)
                try:
                    body, last_error = answer_of(self.start(*request)), None
                except NotFoundError:
                    raise
                except ClientError as error:
                    if str(error) != last_error:
                        self.warn(f"will retry: {error}")
                    last_error = str(error)
                yield body

        return answers()

    def patch_job(self, name: str, patch: object) -> dict[str, Any]:
        return self._json("patch", _RESOURCE, name, "--type=merge", f"--patch={json.dumps(patch)}")

    def delete_job(self, name: str) -> None:
        self.output("delete", _RESOURCE, name)

    def create(self, body: object, *flags: str) -> dict[str, Any]:
        return self._json("create", "--filename=-", *flags, stdin=json.dumps(body).encode())

    def output(self, *arguments: str) -> bytes:
        return _output_of(self.start(*arguments))

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Starts kubectl with its streams piped, and does not wait for it."""
        try:
            pipe = subprocess.PIPE
            return subprocess.Popen([*self._command, *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
        except FileNotFoundError:
            raise ClientError("kubectl is not on the PATH") from None

    def _json(self, *arguments: str, stdin: bytes = b"") -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(_output_of(self.start(*arguments, "--output=json"), stdin))
        return answer


def _output_of(process: subprocess.Popen[bytes], stdin: bytes = b"", timeout: float | None = None) -> bytes:
    with process:
        try:
            output, errors = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            raise TimeoutError("the cluster has not answered in time") from None
    if process.returncode:
        message = error_message(errors)
        raise NotFoundError(message) if "(NotFound)" in message else ClientError(message)
    return output


def error_message(errors: bytes) -> str:
    """Returns kubectl's error message, without the log lines of its retries."""
    lines = [line for line in errors.decode(errors="replace").splitlines() if not re.match(r"[EIW]\d{4} ", line)]
    message = "\n".join(lines).removeprefix("error: ")
    if re.search(r'(have a resource type|no matches for kind) "elasticjob', message, re.IGNORECASE):
        return "this cluster has no ElasticJob resource; install the elasticjob chart"
    return message
