"""A job whose script logs its steps, and is steered, through a folder. It may run on the cluster or locally."""

import time
from datetime import datetime
from typing import NamedTuple

from tests.support.api import Watched


class Step(NamedTuple):
    time: float
    rank: int
    world: int
    pid: int
    group: str
    number: int = 0  # not every script logs it


class Probed(Watched):
    def use_folder(self, folder):
        self.folder, self._steps = folder, {}
        for made in (folder, folder / "steps", folder / "starts"):
            made.mkdir(exist_ok=True)
            made.chmod(0o777)

    def order(self, name, text=""):
        (self.folder / f".{name}").write_text(text)
        (self.folder / f".{name}").rename(self.folder / name)

    def steps(self, pod):
        """Only new lines are parsed, or waiting for a step would take a core from the job."""
        file, steps = self.folder / "steps" / pod, self._steps.setdefault(pod, [])
        for line in file.read_text().split("\n")[len(steps) : -1] if file.exists() else []:
            at, rank, world, pid, group, *number = line.split()
            steps.append(Step(float(at), int(rank), int(world), int(pid), group, *map(int, number)))
        return list(steps)

    def total_steps(self):
        return sum(len(self.steps(file.name)) for file in (self.folder / "steps").iterdir())

    def pods_that_started(self):
        return {file.name for file in (self.folder / "starts").iterdir()}

    def members(self, status=None):
        """The latest round's pods, in rank order."""
        ranked = [worker for worker in (status or self.status).get("workers", []) if "rank" in worker]
        return [worker["name"] for worker in sorted(ranked, key=lambda worker: worker["rank"])]

    def until_training(self, nodes, after_round=0, timeout=120):
        """Until the status says so and every member has really stepped since. Returns the members."""

        def training():
            members = self.members(status := self.status)
            if status.get("nodes") != nodes or status["round"] <= after_round or len(members) != nodes:
                return None
            latest = [steps[-1] for steps in map(self.steps, members) if steps and steps[-1].time > since]
            return (
                len(latest) == nodes and len({step.group for step in latest}) == 1 and fresh(status, latest) and members
            )

        def fresh(status, latest):
            return all(step.time > timestamp(status["history"][-1]["startTime"]) for step in latest)

        since = time.time()
        return self.until(training, f"training on {nodes} nodes", timeout)

    def finish(self):
        self.order("finish")
        self.until_condition("Succeeded")

    def counters(self):
        status = self.status
        return {"failures": status["failures"], "evictions": status["evictions"]}


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()
