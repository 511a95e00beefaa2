"""Creates a job, with its code in Secrets that the job owns. A ConfigMap would be readable by the `view` role."""

import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from elasticjob.api.job import API_VERSION, KIND, NAME, QUEUE_LABEL
from elasticjob.api.model import Json
from elasticjob.api.spec import Spec
from elasticjob.client import pod_security
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl
from elasticjob.client.run import Run, translate

_UPLOADS_AT_ONCE = 4


def preview(kubectl: Kubectl, name: str, run: Run, checked_by: str) -> list[Json]:
    """Returns the objects that `create` would make. If `checked_by` is "server", the API server validates them."""
    objects = _objects(kubectl, name, run, {}, salt=b"")
    if checked_by == "server":
        pod_security.meet(kubectl, objects[0]["spec"]["template"]["spec"])
    for body in objects if checked_by == "server" else ():
        kubectl.create(body, "--dry-run=server")
    return objects


def create(kubectl: Kubectl, name: str, what: Run | Spec, labels: Mapping[str, str]) -> list[Json]:
    """Creates the job, and then its Secrets, which need the job's UID to be owned by it."""
    # Salted, because the Secrets of a job that has just been deleted may still be there.
    job, *code = _objects(kubectl, name, what, labels, salt=secrets.token_bytes())
    if isinstance(what, Run):
        pod_security.meet(kubectl, job["spec"]["template"]["spec"])
    job = kubectl.create(job)
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": job["metadata"]["uid"]}
    owned = (body | {"metadata": body["metadata"] | {"ownerReferences": [owner]}} for body in code)
    try:
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as uploads:
            # To validate each, kubectl would fetch and parse the API's schema anew.
            return [job, *uploads.map(lambda body: kubectl.create(body, "--validate=false"), owned)]
    except (ClientError, KeyboardInterrupt):
        kubectl.delete_job(name)  # it could never start
        raise


def _objects(kubectl: Kubectl, name: str, what: Run | Spec, labels: Mapping[str, str], salt: bytes) -> list[Json]:
    if not NAME.fullmatch(name):
        raise ClientError(f"{name!r} can't name a job: use up to 63 lower-case letters, digits, dashes and dots")
    if isinstance(what, Run) and what.queue is not None:
        if not NAME.fullmatch(what.queue):
            raise ClientError(f"{what.queue!r} is not the name of a LocalQueue")
        labels = {**labels, QUEUE_LABEL: what.queue}
    spec, contents = translate(name, what, salt, kubectl.warn) if isinstance(what, Run) else (what.to_json(), {})
    place: Json = {"namespace": kubectl.namespace} if kubectl.namespace else {}
    metadata = {"name": name} | place | ({"labels": dict(labels)} if labels else {})
    return [
        {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec},
        *({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": n} | place} | c for n, c in contents.items()),
    ]
