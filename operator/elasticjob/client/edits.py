"""Edits an existing job."""

from elasticjob.api.model import Json
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl


def change_spec(kubectl: Kubectl, name: str, fields: Json) -> tuple[Json, bool]:
    """Patches the spec, and returns the updated job and whether the spec changed. It refuses a finished job."""
    job = kubectl.get_jobs(name)
    if job.get("status", {}).get("completionTime"):
        raise ClientError(f"{name} has {job['status']['state'].lower()}, and a finished job stays finished")
    changed = kubectl.patch_job(name, {"spec": fields})
    return changed, changed["spec"] != job["spec"]
