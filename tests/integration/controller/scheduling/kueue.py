"""Writes what Kueue would write, for one job."""

from datetime import UTC, datetime

from elasticjob.controller.kube.client import path
from tests.integration.controller.scheduling import kinds

KUEUE = "kueue.x-k8s.io/v1beta2"
SPOT = {"key": "spot", "operator": "Exists"}


def install(api):
    kinds.install(api, KUEUE, "Workload", "workloads")
    kinds.install(api, KUEUE, "ResourceFlavor", "resourceflavors", "Cluster")
    kinds.install(api, KUEUE, "WorkloadPriorityClass", "workloadpriorityclasses", "Cluster")
    for name, spec in (("plain", {}), ("spot", {"nodeLabels": {"pool": "spot"}, "tolerations": [SPOT]})):
        flavor = {"apiVersion": KUEUE, "kind": "ResourceFlavor", "metadata": {"name": name}, "spec": spec}
        api.send("POST", f"/apis/{KUEUE}/resourceflavors", flavor, ignore=409)


class Queue:
    def __init__(self, job):
        self.api, self.namespace, self.uid, self.until = job.api, job.namespace, job.uid, job.until

    def workloads(self):
        """The minimum's first."""
        found = self.api.get(path("workloads", self.namespace, version=KUEUE))["items"]
        return [body for body in found if body["metadata"]["ownerReferences"][0]["uid"] == self.uid]

    def until_workloads(self, count):
        return self.until(lambda: len(found := self.workloads()) == count and found, f"{count} Workloads")

    def conditions(self, place):
        found = self.workloads()[place].get("status", {}).get("conditions", [])
        return {condition["type"]: (condition["status"], condition["reason"]) for condition in found}

    def answer(self, place, message="", reason="Some", status=None, **conditions):
        def written():
            body, now = self.workloads()[place], f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            kept = [c for c in body.get("status", {}).get("conditions", []) if c["type"] not in conditions]
            common = {"reason": reason, "message": message, "lastTransitionTime": now}
            new = [{"type": kind, "status": str(holds)} | common for kind, holds in conditions.items()]
            body["status"] = body.get("status", {}) | (status or {}) | {"conditions": kept + new}
            where = path("workloads", self.namespace, body["metadata"]["name"], KUEUE)
            return self.api.send("PUT", f"{where}/status", body, ignore=409)

        self.until(written, "the write")

    def admit(self, place, flavor="plain", more=None, **status):
        names = [pod_set["name"] for pod_set in self.workloads()[place]["spec"]["podSets"]]
        assigned = [{"name": name, "flavors": {"cpu": flavor}} | (more or {}) for name in names]
        status["admission"] = {"clusterQueue": "all", "podSetAssignments": assigned}
        self.answer(place, status=status, QuotaReserved=True, Admitted=True, Evicted=False)
