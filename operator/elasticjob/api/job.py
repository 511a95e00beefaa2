"""The ElasticJob object, and the names of the things that belong to it."""

import re
from datetime import datetime

from pydantic import Field, field_validator

from elasticjob.api.model import Model
from elasticjob.api.spec import Spec
from elasticjob.api.status import Status

GROUP = "elasticjob.dev"
VERSION = "v1alpha1"
KIND = "ElasticJob"
PLURAL = "elasticjobs"
API_VERSION = f"{GROUP}/{VERSION}"

NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")  # a job's

JOB_NAME_LABEL = f"{GROUP}/job-name"
ROLE_LABEL = f"{GROUP}/role"
WORKER = "worker"
RENDEZVOUS = "rendezvous"
MARKER = "marker"  # a pod that marks a machine as faulty
SCHEDULING = "scheduling"  # a Workload or a PodGroup

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
DEFAULT_QUEUE = "default"


class Metadata(Model):
    """The part of an object's metadata that the operator uses."""

    name: str
    namespace: str
    uid: str
    generation: int = 1
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)  # only those for Kueue's ProvisioningRequests
    creation_timestamp: datetime | None = None


class ElasticJob(Model):
    """One job: what the user asks for, and what the operator reports."""

    metadata: Metadata
    spec: Spec
    status: Status = Field(default_factory=Status)

    @field_validator("spec", mode="before")
    @classmethod
    def _read_known_fields(cls, spec: object) -> Spec:
        """Parses the spec and ignores unknown fields, because a stored job may have those of a later release."""
        return Spec.model_validate(spec, extra="ignore")

    def child_name(self, suffix: str) -> str:
        """Returns a name for a child object. It is valid even for a Service, and differs for a recreated job."""
        stem = self.metadata.name.replace(".", "-")
        if not stem[0].isalpha():
            stem = f"ej-{stem}"
        return f"{stem[:40].rstrip('-')}-{self.metadata.uid[:6]}-{suffix}"

    def labels(self, role: str) -> dict[str, str]:
        return {JOB_NAME_LABEL: self.metadata.name, ROLE_LABEL: role}
