"""Reads the replicated jobs of a runtime, which are the steps of a TrainJob."""

from dataclasses import dataclass

from elasticjob.cli.convert.fields import Fields

ROLE_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
NODE = "node"  # the name of the training container, and of the job that has the nodes


@dataclass
class Step:
    """One replicated job of the runtime's JobSet."""

    name: str
    role: str | None  # the part of the TrainJob that is merged into it
    waits_for: list[str | None]
    replicas: int
    parallelism: int
    job: Fields  # the spec of its Kubernetes Job

    @property
    def pod(self) -> Fields:
        """The spec of its pods. Changes to it are kept."""
        return self.job.inside("template").inside("spec")

    def container(self, name: str) -> Fields:
        pod = self.pod
        found = next((each for each in pod.each("containers") if each.peek("name", str) == name), None)
        if not found:
            raise pod.error("containers", f"has none that is named {name}")
        return found


def read(job_set: Fields) -> list[Step]:
    """Takes the replicated jobs from the spec of a JobSet."""
    steps = []
    for replicated in job_set.sections("replicatedJobs"):
        template = replicated.section("template")
        metadata, job = template.section("metadata"), template.section("spec")
        metadata.values.pop("creationTimestamp", None)
        replicated.values.pop("groupName", None)
        for name in ("completions", "completionMode"):  # Kubeflow and JobSet set these themselves
            job.values.pop(name, None)
        step = Step(
            name=replicated.take("name", str) or "",
            role=metadata.section("labels").take(ROLE_LABEL, str),
            waits_for=[other.peek("name", str) for other in replicated.each("dependsOn")],
            replicas=replicated.take("replicas", int) or 1,
            parallelism=job.take("parallelism", int) or 1,
            job=job,
        )
        replicated.values.pop("dependsOn", None)
        steps.append(step)
    return steps
