"""Merges a TrainJob's patches and overrides into its runtime's JobSet template."""

import copy

from elasticjob.api.model import Json
from elasticjob.cli.convert.fields import Fields

# Kubernetes' strategic merge joins these lists by a key, and replaces any other.
_KEYS = {"volumeMounts": "mountPath"} | dict.fromkeys(
    ("replicatedJobs", "containers", "initContainers", "volumes", "env", "imagePullSecrets", "schedulingGates"), "name"
)
_ONLY_EXISTING = ("replicatedJobs", "containers", "initContainers")

# What a patch may hold. None stands for anything.
_METADATA = dict.fromkeys(("labels", "annotations", "creationTimestamp"))
_CONTAINER = dict.fromkeys(("name", "env", "volumeMounts", "securityContext"))
_POD: Json = {
    "metadata": _METADATA,
    "spec": {"containers": _CONTAINER, "initContainers": _CONTAINER}
    | dict.fromkeys(("serviceAccountName", "volumes", "imagePullSecrets", "securityContext", "nodeSelector"))
    | dict.fromkeys(("affinity", "tolerations", "schedulingGates", "terminationGracePeriodSeconds")),
}
_JOB: Json = {"name": None, "template": {"metadata": _METADATA, "spec": {"template": _POD}}}
_JOB_SET: Json = {"metadata": _METADATA, "spec": {"replicatedJobs": _JOB}}


def apply(spec: Fields, job_set: Fields) -> None:
    """Takes the patches from the TrainJob's spec, in the forms of all releases, and changes `job_set` in place."""
    for kind in ("labels", "annotations"):
        if values := spec.take(kind, dict):
            job_set.inside("metadata").inside(kind).values.update(values)
    for name in ("podSpecOverrides", "podTemplateOverrides"):
        for override in spec.sections(name):
            _override(job_set, override, is_spec=name == "podSpecOverrides")
    for patch in spec.sections("runtimePatches"):
        patch.values.pop("time", None)
        if (patch.take("manager", str) or "").startswith("kueue.x-k8s.io/"):
            patch.drop("trainingRuntimeSpec", "Kueue wrote it when it admitted the old job")
        _check(patch, {"trainingRuntimeSpec": {"template": _JOB_SET}})
        _merge(job_set, patch.inside("trainingRuntimeSpec").inside("template"))
        patch.values.clear()


def upsert_variables(container: Fields, variables: list[Fields]) -> None:
    """Sets variables as Kubeflow's plugins do: each replaces the whole of one with its name, or else comes last."""
    if variables:
        by_name = {each.peek("name", str): each.values for each in (*container.each("env"), *variables)}
        container.values["env"] = list(by_name.values())


def set_variable(container: Fields, name: str, value: str) -> None:
    upsert_variables(container, [container.related("", {"name": name, "value": value})])


def _override(job_set: Fields, override: Fields, is_spec: bool) -> None:
    names = [target.take("name", str) for target in override.sections("targetJobs")]
    jobs = {job.peek("name", str): job for job in job_set.inside("spec").each("replicatedJobs")}
    if not names or not set(names) <= set(jobs):
        raise override.error("targetJobs", f"must name some of the runtime's jobs: {', '.join(map(str, jobs))}")
    _check(override, _POD["spec"] if is_spec else _POD)
    for name in names:
        pod = jobs[name].inside("template").inside("spec").inside("template")
        _merge(pod.inside("spec") if is_spec else pod, override)
    override.values.clear()


def _check(patch: Fields, allowed: Json) -> None:
    """Raises for a field that Kubeflow would not have applied."""
    for name, value in list(patch.values.items()):
        if name not in allowed:
            raise patch.error(name, "is not a field that a TrainJob can patch")
        if allowed[name]:
            for part in patch.each(name) if isinstance(value, list) and name in _KEYS else [patch.inside(name)]:
                _check(part, allowed[name])


def _merge(base: Fields, patch: Fields) -> None:
    for name, value in list(patch.values.items()):
        if isinstance(value, dict):
            _merge(base.inside(name), patch.inside(name))
        elif isinstance(value, list) and value and name in _KEYS:
            base.values[name] = _merge_list(base, patch, name)
        elif value != []:  # Kubeflow leaves an empty list out of its patch
            base.values[name] = copy.deepcopy(value)


def _merge_list(base: Fields, patch: Fields, name: str) -> list[Json]:
    key = _KEYS[name]
    old = {item.peek(key, str): item for item in base.each(name)}
    patched = {}
    for item in patch.each(name):
        if (value := item.peek(key, str)) in old:
            _merge(old[value], item)
        elif name in _ONLY_EXISTING:
            raise item.error(key, f"is {value}, which is not among the runtime's {name}")
        patched[value] = old[value].values if value in old else copy.deepcopy(item.values)
    if name == "replicatedJobs":  # Kubeflow restores their order
        return [item.values for item in old.values()]

    # The order decides when init containers run, and what $(NAME) expands to. New items come as early as they can.
    position = {value: index for index, value in enumerate(old)}
    others, merged = [value for value in reversed(old) if value not in patched], []
    for value, values in patched.items():
        while others and position[others[-1]] < position.get(value, -1):
            merged.append(old[others.pop()].values)
        merged.append(values)
    return [*merged, *(old[value].values for value in reversed(others))]
