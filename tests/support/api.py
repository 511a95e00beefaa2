"""A thin client for a real API server, and a handle on one job in it."""

import json
import subprocess
from pathlib import Path

import urllib3
import yaml

from elasticjob.controller.kube.client import path
from tests.support.waiting import holds, until

ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.3  # the API server shares the cores with the jobs


class Api:
    def __init__(self, kubeconfig):
        self.kubeconfig = str(kubeconfig)
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._server = cluster["server"]
        self._headers = {"Authorization": f"Bearer {user['token']}"}
        self._http = urllib3.PoolManager(ca_certs=cluster["certificate-authority"], timeout=30)

    def send(self, method, where, body=None, content="application/json", ignore=404):
        """The answer, or None for the status to ignore."""
        headers = self._headers | {"Content-Type": content}
        response = self._http.request(method, self._server + where, body=body and json.dumps(body), headers=headers)
        if response.status == ignore:
            return None
        assert response.status < 300, response.data.decode()
        return response.json()

    def get(self, where):
        return self.send("GET", where)

    def patch(self, where, body):
        return self.send("PATCH", where, body, "application/merge-patch+json")

    def kubectl(self, *arguments, stdin=None, check=True):
        return self._run("kubectl", arguments, stdin, check)

    def helm(self, *arguments, check=True):
        return self._run("helm", arguments, None, check)

    def _run(self, program, arguments, stdin, check):
        command = [program, "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=180)
        assert not (check and result.returncode), result.stderr
        return result

    def create_namespace(self, labels=None):
        body = {"metadata": {"generateName": "test-", "labels": labels or {}}}
        name = self.send("POST", "/api/v1/namespaces", body)["metadata"]["name"]
        # No pod is admitted without it. A cluster's controller may be quicker, and a bare API server has none.
        self.send("POST", path("serviceaccounts", name), {"metadata": {"name": "default"}}, ignore=409)
        return name


def manifest(name="job", container=None, pod=None, **spec):
    trainer = {"name": "trainer", "image": "trainer", "command": ["torchrun", "train.py"]} | (container or {})
    template = {"spec": {"containers": [trainer]} | (pod or {})}
    return {
        "apiVersion": "elasticjob.dev/v1alpha1",
        "kind": "ElasticJob",
        "metadata": {"name": name},
        "spec": {"minNodes": 2, "maxNodes": 3, "template": template} | spec,
    }


class Watched:
    """Waits on a job that has a `status` and can `explain` itself."""

    def condition(self, kind):
        return next((c for c in self.status.get("conditions", []) if c["type"] == kind), {})

    def until(self, condition, what, timeout=90):
        return until(condition, what, timeout, self.explain, _POLL_SECONDS)

    def holds(self, condition, what, seconds):
        holds(condition, what, seconds, self.explain, _POLL_SECONDS)

    def until_condition(self, kind, status="True", reason=None, timeout=90):
        def matching():
            found = self.condition(kind)
            return found.get("status") == status and reason in (None, found["reason"]) and found

        return self.until(matching, f"{kind}={status} {reason or ''}", timeout)


class Job(Watched):
    def __init__(self, api, namespace, body):
        self.api, self.namespace, self.name = api, namespace, body["metadata"]["name"]
        self.path = path("elasticjobs", namespace, self.name)
        self.uid = api.send("POST", path("elasticjobs", namespace) + "?fieldValidation=Strict", body)["metadata"]["uid"]

    @property
    def status(self):
        return self.api.get(self.path).get("status", {})

    def edit(self, **spec):
        self.api.patch(self.path, {"spec": spec})

    def delete(self):
        self.api.send("DELETE", self.path)

    def children(self, plural, role=None):
        selector = f"elasticjob.dev/job-name={self.name}" + (f",elasticjob.dev/role={role}" if role else "")
        items = self.api.get(f"{path(plural, self.namespace)}?labelSelector={selector}")["items"]
        return {i["metadata"]["name"]: i for i in items if i["metadata"]["ownerReferences"][0]["uid"] == self.uid}

    def until_it_has_pods(self, workers):
        """For an API server without nodes: that many workers exist, and they are the ones that the status names."""

        def settled():
            named = {w["name"] for w in self.status.get("workers", []) if w["state"] == "Pending"}
            return len(named) == workers and named == set(self.children("pods", "worker")) and named

        return self.until(settled, f"{workers} worker pods")

    def events(self, reason=None):
        found = self.api.get(f"{path('events', self.namespace)}?fieldSelector=involvedObject.uid={self.uid}")
        return [event for event in found["items"] if reason in (None, event["reason"])]

    def explain(self):
        events = [f"{e['lastTimestamp']} {e['reason']}: {e['message']}" for e in self.events()]
        pods = self.api.kubectl("get", "pods", "-n", self.namespace, "-o", "wide").stdout
        return "\n".join([yaml.safe_dump((self.api.get(self.path) or {}).get("status"), width=200), *events, pods])
