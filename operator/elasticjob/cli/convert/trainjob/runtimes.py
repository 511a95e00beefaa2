"""Finds the runtime that a TrainJob refers to, in the input or else in the cluster."""

import copy
import io
import re
from collections.abc import Sequence

from elasticjob.api.model import Json
from elasticjob.cli.convert import documents
from elasticjob.cli.convert.fields import Fields
from elasticjob.client.errors import ClientError
from elasticjob.client.kubectl import Kubectl

GROUP = "trainer.kubeflow.org"
API_VERSION = f"{GROUP}/v1alpha1"
_CLUSTER_KIND = "ClusterTrainingRuntime"
_KINDS = (_CLUSTER_KIND, "TrainingRuntime")
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


def is_runtime(document: Json) -> bool:
    return document.get("apiVersion") == API_VERSION and document.get("kind") in _KINDS


class Runtimes:
    """Looks up the runtimes of one input's jobs, and asks the cluster only for those that the input lacks."""

    def __init__(self, given: Sequence[Json], kubectl: Kubectl) -> None:
        self._given, self._kubectl = [document for document in given if is_runtime(document)], kubectl
        self._used: set[int] = set()
        self._read: dict[tuple[str, str, str | None], Json | None] = {}

    def of(self, spec: Fields, metadata: Fields) -> Fields:
        """Returns a copy of the runtime of the TrainJob with that spec and metadata."""
        reference = spec.section("runtimeRef")
        name, kind = reference.take("name", str) or "", reference.take("kind", str) or _CLUSTER_KIND
        if not _NAME.fullmatch(name):
            raise reference.error("name", f"must be the name of a runtime, not {name!r:.60}")
        if kind not in _KINDS:
            raise reference.error("kind", f"must be {' or '.join(_KINDS)}, not {kind!r:.60}")
        if reference.take("apiGroup", str) not in (None, GROUP):
            raise reference.error("apiGroup", f"must be {GROUP}")

        # -n moves the job, but its runtime is where the job was.
        namespace = metadata.peek("namespace", str) or self._kubectl.namespace
        found = [each for each in self._given if self._matches(reference, each, (kind, name), namespace)]
        if any(each.get("spec") != found[0].get("spec") for each in found):
            raise reference.error("name", f"is ambiguous: the input has more than one {kind} {name}, and they differ")
        self._used.update(map(id, found))
        missing = f"names the {kind} {name}, which is not in the input"
        try:
            runtime = found[0] if found else self._snapshot(metadata, namespace)
            runtime = runtime or self._get(f"{kind.lower()}s.{GROUP}", name, namespace)
        except ClientError as error:
            raise spec.error("runtimeRef", f"{missing}, and could not be read from the cluster: {error}") from error
        if not runtime:
            where = f"the namespace {namespace}" if namespace and kind != _CLUSTER_KIND else "the cluster"
            raise spec.error("runtimeRef", f"{missing} or in {where}")
        return spec.related(f"{kind} {name}: ", copy.deepcopy(runtime))

    def unused(self) -> list[str]:
        """Returns the kind and name of each runtime in the input that no job has asked for."""
        left = [Fields(each, each["kind"], []) for each in self._given if id(each) not in self._used]
        return [f"{each.values['kind']} {each.inside('metadata').peek('name', str)}" for each in left]

    def _matches(self, reference: Fields, runtime: Json, wanted: tuple[str, str], namespace: str | None) -> bool:
        metadata = reference.related(f"{runtime['kind']}: ", runtime).inside("metadata")
        own = None if runtime["kind"] == _CLUSTER_KIND else metadata.peek("namespace", str)
        return (runtime["kind"], metadata.peek("name", str)) == wanted and (not own or namespace in (None, own))

    def _snapshot(self, metadata: Fields, namespace: str | None) -> Json | None:
        """Returns the copy of its runtime that an exported job ran with. The runtime may have been edited since."""
        uid, name = metadata.peek("uid", str), metadata.peek("name", str)
        stored = (uid and name and self._get("configmaps", f"{name}-runtime-snapshot", namespace)) or {}
        if not any(owner["uid"] == uid for owner in stored.get("metadata", {}).get("ownerReferences", [])):
            return None
        text = stored.get("data", {}).get("runtime", "")
        return next(iter(documents.read(io.BytesIO(text.encode()))), None)

    def _get(self, resource: str, name: str, namespace: str | None) -> Json | None:
        if (key := (resource, name, namespace)) not in self._read:
            self._read[key] = self._kubectl.find(*key)
        return self._read[key]
