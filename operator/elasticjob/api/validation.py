"""Defines the CEL rules that the API server enforces at `kubectl apply` and `kubectl scale`."""

import hashlib
import json

from elasticjob.api.model import Json
from elasticjob.api.spec import Launcher, Spec

# Fields that are fixed in a pod when it is created, each with the launchers for which that is so.
BAKED_IN: dict[str, tuple[Launcher, ...]] = {
    "template": tuple(Launcher),
    "procsPerNode": tuple(Launcher),
    "heartbeatTimeoutSeconds": tuple(Launcher),
    "scheduling.surplusPriorityClassName": tuple(Launcher),
    "scheduling.podGroup": tuple(Launcher),
    "warmStart": (Launcher.MANAGED,),
    "nodeCheck": (Launcher.MANAGED,),
    "checkpointUrl": (Launcher.MANAGED,),
    "minNodes": (Launcher.TORCHRUN,),
    "maxNodes": (Launcher.TORCHRUN,),
}

MANAGED_ONLY = (
    "allowedNodes",
    "spares",
    "warmStart",
    "nodeCheck",
    "resumeArgs",
    "checkpointUrl",
    "checkpointGraceSeconds",
    "scaleUpDelaySeconds",
    "failurePolicy.rules",
    "failurePolicy.progressTimeoutSeconds",
    "failurePolicy.slowNodes",
    "failurePolicy.onNotFinite",
)


def revision(spec: Spec) -> str:
    """Returns a hash of the `BAKED_IN` fields. Pods of different revisions must not train together."""
    fields = spec.to_json()
    fields |= {f"scheduling.{name}": value for name, value in fields["scheduling"].items()}
    # What is unset is left out, so that an operator with a new field does not restart every job.
    baked_in = {name: value for name, value in fields.items() if spec.launcher in BAKED_IN.get(name, ())}
    return hashlib.sha256(json.dumps(baked_in, sort_keys=True).encode()).hexdigest()[:10]


def _rule(field: str, rule: str, message: str) -> Json:
    return {"rule": rule, "message": message, "fieldPath": f".{field}"}


def _only_while_suspended(field: str, launchers: tuple[Launcher, ...]) -> Json:
    unchanged = f"(has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field}))"
    rule = f"oldSelf.suspend || self.suspend || {unchanged}"
    message = f"{field} can only be changed while the job is suspended"
    if launchers == (Launcher.TORCHRUN,):
        rule += " || self.launcher != 'Torchrun'"
        message += " if its launcher is Torchrun, which fixes it at launch"
    return _rule(field, rule, message)


def _managed_only(field: str) -> Json:
    rule = f"self.launcher == 'Managed' || !has(self.{field})"
    return _rule(field, rule, f"{field} needs the Managed launcher")


def _has_policy(spec: str, policy: str) -> str:
    return f"(has({spec}.resizePolicy) && {spec}.resizePolicy == '{policy}')"


def _has_mode(mode: str) -> str:
    return f"(has(self.status) && has(self.status.resizeMode) && self.status.resizeMode == '{mode}')"


def _keeps_policy(policy: str) -> str:
    return f"{_has_policy('self.spec', policy)} == {_has_policy('oldSelf.spec', policy)}"


def _of_replicas(rule: str, message: str) -> Json:
    """Returns a rule that the operator's own value is free of, since that is about to follow an edit of maxNodes."""
    is_ours = (
        "has(self.status) && has(self.status.defaultReplicas) && self.status.defaultReplicas == self.spec.replicas"
    )
    return _rule("spec.replicas", f"!has(self.spec.replicas) || ({is_ours}) || {rule}", message)


JOB_RULES = [
    {
        "rule": "self.metadata.name.size() <= 63",
        "message": "metadata.name must be at most 63 characters, because it labels the job's pods",
    },
    _of_replicas(
        "(self.spec.minNodes <= self.spec.replicas && self.spec.replicas <= self.spec.maxNodes)",
        "replicas must be between minNodes and maxNodes",
    ),
    _of_replicas(
        "!has(self.spec.allowedNodes) || self.spec.allowedNodes.exists(n, n <= self.spec.replicas)",
        "replicas must be at least the smallest of allowedNodes",
    ),
    _rule(
        "spec.maxNodes",
        f"!has(self.status) || !has(self.status.fullNodes) || {_has_mode('Auto')} || "
        "self.spec.maxNodes <= self.status.fullNodes || self.spec.maxNodes <= oldSelf.spec.maxNodes",
        "maxNodes cannot exceed status.fullNodes, the size that a Trainer or Lightning run is defined by",
    ),
    _rule(
        "spec.maxNodes",
        f"!{_has_mode('Held')} || !has(self.status.fullNodes) || "
        "self.spec.maxNodes >= self.status.fullNodes || self.spec.maxNodes >= oldSelf.spec.maxNodes",
        "maxNodes cannot be less than status.fullNodes, because the job is held at that size",
    ),
    _rule(
        "spec.resizePolicy",
        f"{_keeps_policy('InPlace')} && (!has(self.status) || !has(self.status.startTime) || "
        f"({_keeps_policy('Restart')} && (has(self.status.resizeMode) || {_keeps_policy('Auto')})) || "
        f"(!has(self.status.resizeMode) && !{_has_policy('self.spec', 'Auto')}))",
        "resizePolicy cannot be changed to or from InPlace, or to or from Auto once the job has started",
    ),
]

SPEC_RULES = [
    _rule("minNodes", "self.minNodes <= self.maxNodes", "minNodes must not exceed maxNodes"),
    _rule(
        "allowedNodes",
        "!has(self.allowedNodes) || self.allowedNodes.all(n, self.minNodes <= n && n <= self.maxNodes)",
        "allowedNodes must all be between minNodes and maxNodes",
    ),
    _rule(
        "template",
        "self.launcher != 'Managed' || size(self.template.spec.containers) == 0 || "
        "(has(self.template.spec.containers[0].command) && size(self.template.spec.containers[0].command) > 0)",
        "the first container needs a command, because the Managed launcher cannot see an image's entry point",
    ),
    *map(_managed_only, MANAGED_ONLY),
    _rule(
        "resizePolicy",
        f"self.launcher == 'Managed' || !{_has_policy('self', 'InPlace')}",
        "resizePolicy InPlace needs the Managed launcher",
    ),
    _rule(
        "resizePolicy",
        f"self.launcher == 'Managed' || !{_has_policy('self', 'Auto')}",
        "resizePolicy Auto needs the Managed launcher",
    ),
    _rule("launcher", "self.launcher == oldSelf.launcher", "launcher cannot be changed"),
    *(_only_while_suspended(field, launchers) for field, launchers in BAKED_IN.items()),
]
