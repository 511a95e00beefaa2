"""Reads a Workload's status, and writes the part of it that Kueue leaves to a job's own operator."""

from datetime import datetime

from elasticjob.api.job import WORKER
from elasticjob.api.model import Json
from elasticjob.api.status import State
from elasticjob.controller.planning.snapshot import Readiness, Workload, WorkloadReport

_REQUEUED_AT_ONCE = ("Preempted", "NodeFailures")  # after any other eviction, Kueue chooses the time


def trim(body: Json) -> Json:
    """Returns the Workload without its pod templates, for caching."""
    metadata = {name: value for name, value in body["metadata"].items() if name != "managedFields"}
    spec = {"queueName": body["spec"].get("queueName"), "count": body["spec"]["podSets"][0]["count"]}
    return {"metadata": metadata, "spec": spec, "status": body.get("status", {})}


def read(body: Json) -> Workload:
    """Extracts what the rules need from a trimmed Workload."""
    conditions, status = _conditions(body), body["status"]
    true = {kind: condition for kind, condition in conditions.items() if condition["status"] == "True"}
    is_over = "Finished" in true or "deletionTimestamp" in body["metadata"]
    given_up = sum(entry["count"] for entry in status.get("reclaimablePods", []) if entry["name"] == WORKER)
    readiness = conditions.get("PodsReady", {}).get("reason")
    return Workload(
        body["metadata"]["name"],
        holds_quota="QuotaReserved" in true,
        is_admitted="Admitted" in true and "Evicted" not in true and not is_over,
        is_finished="Finished" in true,
        evicted_at=datetime.fromisoformat(true["Evicted"]["lastTransitionTime"]) if "Evicted" in true else None,
        why=_why_not_admitted(conditions, true, status),
        readiness=next((known for known in Readiness if known == readiness), Readiness.WAITING),
        workers=body["spec"]["count"] - given_up,
    )


def patch(body: Json, update: WorkloadReport, state: State, now: datetime) -> Json:
    """Builds a merge patch for the Workload's status, which applies only to this resourceVersion."""
    conditions, changes = _conditions(body), Json()

    def set_condition(kind: str, holds: bool, reason: str, message: str) -> None:
        new = {"type": kind, "status": str(holds), "reason": reason, "message": message}
        old = conditions.get(kind, {})
        since = old["lastTransitionTime"] if old.get("status") == new["status"] else f"{now:%Y-%m-%dT%H:%M:%SZ}"
        conditions[kind] = new | {"lastTransitionTime": since, "observedGeneration": body["metadata"]["generation"]}

    readiness = Readiness.WAITING if update.release else update.readiness
    is_ready = readiness in (Readiness.STARTED, Readiness.RECOVERED)
    set_condition("PodsReady", is_ready, readiness.value, f"Its pods are {'' if is_ready else 'not all '}running.")
    if given_up := body["spec"]["count"] - update.workers:
        changes["reclaimablePods"] = [{"name": WORKER, "count": given_up}]
    if update.finish:
        set_condition("Finished", True, state.value, f"The ElasticJob has {state.value.lower()}.")
    elif update.release:
        reason, message = conditions["Evicted"]["reason"], conditions["Evicted"]["message"]
        if (admitted := conditions.get("Admitted", {})).get("status") == "True":
            seconds = max(0, int((now - datetime.fromisoformat(admitted["lastTransitionTime"])).total_seconds()))
            total = "accumulatedPastExecutionTimeSeconds"
            changes[total] = body["status"].get(total, 0) + seconds
        changes["admission"] = None
        set_condition("QuotaReserved", False, "Pending", message)
        set_condition("Admitted", False, "NoReservation", "It holds no quota.")
        set_condition("Requeued", reason in _REQUEUED_AT_ONCE, reason, message)
    precondition = {"resourceVersion": body["metadata"]["resourceVersion"]}
    return {"metadata": precondition, "status": changes | {"conditions": list(conditions.values())}}


def _conditions(body: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in body["status"].get("conditions", [])}


def _why_not_admitted(conditions: dict[str, Json], true: dict[str, Json], status: Json) -> str:
    if "QuotaReserved" not in true:
        return str(conditions.get("QuotaReserved", {}).get("message", ""))
    if ended := true.get("Evicted") or true.get("Finished"):
        return str(ended.get("message", ""))
    checks = (check for check in status.get("admissionChecks", []) if check["state"] != "Ready")
    return " ".join(f"Admission check {c['name']} is {c['state']}. {c.get('message', '')}".strip() for c in checks)
