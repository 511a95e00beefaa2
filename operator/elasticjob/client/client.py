"""`elasticjob.Client`: the Python API for what the `elasticjob` command does."""

import builtins
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from elasticjob.api.job import NAME, ElasticJob
from elasticjob.api.spec import Spec
from elasticjob.api.status import State
from elasticjob.api.terms import ConditionType
from elasticjob.client import edits, logs, submission
from elasticjob.client.errors import ClientError, NotFoundError
from elasticjob.client.kubectl import Kubectl
from elasticjob.client.logs import LogLine
from elasticjob.client.run import Run


class JobFailedError(ClientError):
    """The job that was waited for has failed."""

    def __init__(self, job: ElasticJob) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        failed = self.job.status.condition(ConditionType.FAILED)
        return f"{self.job.metadata.name} has failed" + (f": {failed.message}" if failed else "")


class Client:
    """Manages the jobs of one namespace. It goes through kubectl, and so has kubectl's credentials and defaults."""

    def __init__(
        self, namespace: str | None = None, *, context: str | None = None, kubeconfig: str | Path | None = None
    ) -> None:
        flags = {"namespace": namespace, "context": context, "kubeconfig": kubeconfig}
        given = {name: str(value) for name, value in flags.items() if value is not None}
        self._kubectl = Kubectl(given, logging.getLogger("elasticjob").warning)

    def create(self, name: str, job: Run | Spec, *, labels: Mapping[str, str] | None = None) -> ElasticJob:
        """Creates a job from a `Run`, which has the options of `elasticjob run`, or from a full `Spec`."""
        return ElasticJob.model_validate(submission.create(self._kubectl, name, job, labels or {})[0])

    def get(self, name: str) -> ElasticJob:
        return ElasticJob.model_validate(self._kubectl.get_jobs(_checked(name)))

    def list(
        self, *, labels: Mapping[str, str] | None = None, all_namespaces: bool = False
    ) -> builtins.list[ElasticJob]:
        """Returns the jobs that have all of these labels."""
        selector = ",".join(f"{name}={value}" for name, value in (labels or {}).items())
        found = self._kubectl.get_jobs(f"--selector={selector}", f"--all-namespaces={all_namespaces}")
        return [ElasticJob.model_validate(job) for job in found["items"]]

    def wait(
        self,
        name: str,
        until: State | str | Callable[[ElasticJob], object] = State.SUCCEEDED,
        *,
        timeout: float | None = None,
    ) -> ElasticJob:
        """Waits until the job is in the state `until`, or until the function `until` is true of it, and returns it.

        Raises `JobFailedError` if the job fails first, `ClientError` if it succeeds first, and `TimeoutError` after
        `timeout` seconds. A state counts only once the operator has observed the latest spec.
        """
        if not callable(until) and until not in list(State):
            raise ClientError(f"{until!r} is not a state; those are {', '.join(State)}")
        deadline = None if timeout is None else time.monotonic() + timeout
        for job in map(ElasticJob.model_validate, self._kubectl.poll_jobs(_checked(name), deadline=deadline)):
            status = job.status
            is_current = status.observed_generation == job.metadata.generation or status.completion_time
            if until(job) if callable(until) else is_current and status.state is State(until):
                return job
            if deadline and time.monotonic() >= deadline and not status.completion_time:
                raise TimeoutError(f"{name} is still {status.state.value} after {timeout:g} s")
        if job.status.state is State.FAILED:
            raise JobFailedError(job)
        raise ClientError(f"{name} has succeeded, and what was waited for has not come about")

    def logs(self, name: str, *, follow: bool = False, rank: int | None = None, tail: int = -1) -> Iterator[LogLine]:
        """Returns the trainers' log lines, merged by time.

        With `follow`, they go on across rounds until the job ends.
        """
        items = (logs.follow if follow else logs.read)(self._kubectl, _checked(name), rank, tail)
        return (item for item in items if isinstance(item, LogLine))

    def scale(self, name: str, nodes: int) -> ElasticJob:
        """Sets how many nodes the job wants, between its minimum and its maximum."""
        return self._change(name, replicas=nodes)

    def suspend(self, name: str) -> ElasticJob:
        """Lets the ranks checkpoint, and removes the job's pods."""
        return self._change(name, suspend=True)

    def resume(self, name: str) -> ElasticJob:
        return self._change(name, suspend=False)

    def delete(self, name: str) -> None:
        """Deletes the job, and with it its pods, their logs and the code that was shipped."""
        self._kubectl.delete_job(_checked(name))

    def _change(self, name: str, **fields: object) -> ElasticJob:
        return ElasticJob.model_validate(edits.change_spec(self._kubectl, _checked(name), fields)[0])


def _checked(name: str) -> str:
    """Returns the name if it is valid, and raises otherwise. kubectl would take a name such as `--all` for a flag."""
    if not NAME.fullmatch(name):
        raise NotFoundError(f"{name!r} is not the name of a job")
    return name
