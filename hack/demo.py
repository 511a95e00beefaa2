"""Runs an example on the local cluster, scales it, cuts a node's link, and tells what the job's own status says."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
NAMESPACE = "demo"
JOB = "spirals"
TIMEOUT = 240

Json = dict[str, Any]


def kubectl(*arguments: str, stdin: str | None = None, check: bool = True) -> str:
    result = subprocess.run(["kubectl", "-n", NAMESPACE, *arguments], input=stdin, capture_output=True, text=True)
    if check and result.returncode:
        sys.exit(f"error: kubectl {' '.join(arguments)}: {result.stderr}")
    return result.stdout


def link(action: str, node: str) -> None:
    subprocess.run([ROOT / "hack/cluster", action, node], check=True)


class Narrator:
    def __init__(self) -> None:
        self.status: Json = {}
        self.losses: dict[int, float] = {}
        self.ranks = 0  # that took part in the latest step
        self.cut_node: str | None = None
        self._started = time.monotonic()
        self._told_events: set[str] = set()
        self._told_step = 0

    def say(self, text: str, bold: bool = False) -> None:
        line = f"{time.monotonic() - self._started:5.0f} s  {text}"
        print(f"\033[1m{line}\033[0m" if bold and sys.stdout.isatty() else line, flush=True)

    def follow_until(self, what: str, reached: Callable[[], bool]) -> float:
        """Returns the seconds that it took."""
        started = time.monotonic()
        while not reached():
            if self.status.get("state") == "Failed" or time.monotonic() - started > TIMEOUT:
                sys.exit(f"error: gave up waiting for {what}.\n{kubectl('describe', 'ej', JOB)}")
            time.sleep(0.5)
            self._look()
        return time.monotonic() - started

    def follow_training(self, on: int) -> None:
        self.follow_until(f"training on {on} nodes", lambda: self.ranks == on)
        reports = len(self.losses)
        self.follow_until("more steps", lambda: len(self.losses) > reports or self.status["state"] == "Succeeded")

    def _look(self) -> None:
        job, *events = json.loads(kubectl("get", "ej,events", "-o", "json"))["items"]
        self.status = job.get("status", {})
        for event in sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"])):
            name = event["metadata"]["name"]
            if event["involvedObject"]["kind"] == "ElasticJob" and name not in self._told_events:
                self._told_events.add(name)
                self.say(f"{event['reason']}: {event['message']}")

        members = [w for w in self.status.get("workers", []) if "rank" in w and w["nodeName"] != self.cut_node]
        log = kubectl("logs", "--tail=50", members[0]["name"], check=False) if members else ""
        for step, loss, ranks in re.findall(r"^step (\d+) loss (\S+) ranks (\d+)", log, re.MULTILINE):
            if int(step) in self.losses:
                continue
            self.losses[int(step)] = float(loss)
            if int(ranks) != self.ranks or int(step) >= self._told_step + 100:
                self.say(f"    step {step}: loss {loss} on {ranks} nodes")
                self._told_step = int(step)
            self.ranks = int(ranks)


def submit(example: str) -> None:
    """Afresh, with the nodes' shared folder standing in for a ReadWriteMany volume."""
    kubectl("delete", f"namespace/{NAMESPACE}", "pv/demo", "--ignore-not-found")
    kubectl("create", "namespace", NAMESPACE)
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    folder = tempfile.mkdtemp(dir=os.environ["SHARED_DIR"])
    for kind, name, spec in (
        ("PersistentVolume", "demo", {"capacity": {"storage": "1Gi"}, "hostPath": {"path": folder}}),
        ("PersistentVolumeClaim", "checkpoints", {"resources": {"requests": {"storage": "1Gi"}}}),
    ):
        body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": shared | spec}
        kubectl("create", "-f", "-", stdin=json.dumps(body))
    kubectl("wait", "pvc/checkpoints", "--for=jsonpath={.status.phase}=Bound", "--timeout=60s")
    kubectl("apply", "-k", str(ROOT / "examples" / example))


def summarize(story: Narrator, evicted_after: float) -> None:
    status, history = story.status, story.status["history"]
    print(f"\n{kubectl('get', 'ej')}")
    if measured := [past for past in history if "stallSeconds" in past]:
        print("ROUND  NODES  CAUSE         STALL    STEPS LOST")
        for past in measured:
            stall = f"{past['stallSeconds']:.2f} s"
            print(f"{past['round']:<7}{past['nodes']:<7}{past['cause']:<14}{stall:<9}{past['stepsLost']}")
        print(f"\nSteps lost: {sum(past.get('stepsLost', 0) for past in history)} of {status['progress']['total']}.")
    first, last = story.losses[min(story.losses)], story.losses[max(story.losses)]
    print(f"The cut node was evicted after {evicted_after:.0f} s.")
    print(f"The job Succeeded with {status['failures']} failures. Its loss fell from {first} to {last}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", nargs="?", choices=["in-place", "ddp"], default="in-place")
    example = parser.parse_args().example
    submit(example)
    story = Narrator()
    story.say(f"Applied examples/{example}: 2 to 3 nodes, with a heartbeat timeout of 5 s.", bold=True)
    story.follow_training(on=3)

    for nodes in (2, 3):
        story.say(f"kubectl scale ej/{JOB} --replicas={nodes}", bold=True)
        kubectl("scale", f"ej/{JOB}", f"--replicas={nodes}")
        story.follow_training(on=nodes)

    node = story.cut_node = next(w["nodeName"] for w in story.status["workers"] if w.get("rank") == 0)
    story.say(f"Cutting the network link of {node}, which has rank 0. Its pod goes on reading Running.", bold=True)
    link("cut", node)
    try:
        evicted_after = story.follow_until("the eviction", lambda: story.status["evictions"] == 1)
        story.follow_training(on=2)
        print(f"\n{kubectl('get', 'ej')}")
        story.say(f"Mending the link of {node}.", bold=True)
    finally:
        link("mend", node)
    story.cut_node = None
    story.follow_training(on=3)
    story.follow_until("the job to succeed", lambda: story.status["state"] == "Succeeded")
    summarize(story, evicted_after)


if __name__ == "__main__":
    main()
