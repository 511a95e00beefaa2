"""Creates a job's children. An object that is not the job's own is never adopted."""

from elasticjob.api.job import ElasticJob
from elasticjob.api.model import Json
from elasticjob.controller.kube.client import ApiError, Kube, RefusedError, path_in
from elasticjob.controller.objects.common import owner_uid

_CREATION_TIMEOUT = 35  # an admission webhook may take 30 s


async def create(api: Kube, job: ElasticJob, where: str, body: Json) -> Json:
    """Creates a child object and returns it. If the job already has it, returns the existing one."""
    try:
        return await api.send("POST", where, body, {"fieldValidation": "Strict"}, _CREATION_TIMEOUT)
    except ApiError as error:
        existing = await api.get(path_in(where, body["metadata"]["name"])) if error.status == 409 else None
        if existing is None:
            raise RefusedError.or_transient(error) from error
        return require(job, existing)


def require(job: ElasticJob, child: Json) -> Json:
    if owner_uid(child) != job.metadata.uid:
        raise RefusedError(f"{child['kind']} {child['metadata']['name']} exists, and is not this job's.")
    return child
