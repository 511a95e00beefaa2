import os
import signal
from contextlib import suppress

from elasticjob.protocol import records
from elasticjob.protocol.records import Progress
from tests.support import resizable
from tests.support.sharded import script as sharded


class Job:
    """Nodes that run the script, with the test as their operator."""

    script = resizable

    def __init__(self, stage, pods, *options, procs=1, **variables):
        self.stage, self.members, self._variables = stage, [], variables
        self._command = ["torchrun", f"--nproc-per-node={procs}", self.script.__file__, str(stage.folder), *options]
        (stage.folder / "steps").mkdir()
        for pod in pods:
            self.launch(pod)

    def launch(self, pod):
        # torch's ring of past collectives would look like a leak while it fills.
        return self.stage.launch(pod, *self._command, warm=True, TORCH_FR_BUFFER_SIZE="0", **self._variables)

    @property
    def progress(self):
        return self.stage.read(Progress, records.PROGRESS)

    def commits(self, pod):
        """Each as its process id, and the port of its round."""
        log = self.stage.folder / "steps" / pod
        return [tuple(map(int, line.split()[3:5])) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def pid(self, pod):
        return self.commits(pod)[-1][0]

    def begin(self, pods, **fields):
        self._note_round(pods)
        return self.stage.begin(*pods, grace=60, **{"steps": self.progress.steps if self.progress else 0} | fields)

    def _note_round(self, pods):
        """Its port does not tell a round's commits from all earlier ones, because the kernel gives ports out again."""
        self.members, self._commits_before = pods, {pod: len(self.commits(pod)) for pod in pods}

    def train(self, pods, commits=2, **fields):
        """Returns the round's progress."""
        return self.until_commits(self.begin(pods, **fields), commits)

    def prepare(self, pods):
        self.stage.announce(*pods)
        self.stage.until_prepared()

    def switch(self, grace=60):
        self._note_round([pod for pod, _, _ in self.stage.coming.members])
        return self.stage.switch(grace=grace, steps=self.progress.steps)

    def change(self, pods, commits=2):
        """Goes on with these, by a prepared change. Returns the round's progress."""
        self.prepare(pods)
        return self.until_commits(self.switch(), commits)

    def until_commits(self, order, commits=2):
        def have_committed():
            ports = ([port for _, port in self.commits(pod)[before:]] for pod, before in self._commits_before.items())
            return all(own.count(order.port) >= commits for own in ports)

        self.stage.until(have_committed, f"commits on {self.members}")
        return self.stage.until(lambda: self.progress.round == order.number and self.progress, "the progress")

    def drain(self):
        self.stage.stop("drain")
        outcomes = [self.stage.outcome(pod) for pod in self.members]
        assert {outcome.result for outcome in outcomes} == {"stopped"}, outcomes

    def arm(self, pod, point, fault):
        self.stage.write("next", f"{point} {fault}").rename(self.stage.folder / f"fault-{pod}")

    def lose(self, victim):
        """Once its fault has struck. The others must come out of the round while it is still frozen."""
        stage = self.stage
        stage.until(lambda: not (stage.folder / f"fault-{victim}").exists(), f"the fault on {victim}")
        stage.stop("abort")
        for pod in self.members:
            if pod != victim:
                stage.outcome(pod)
        with suppress(ProcessLookupError):
            os.kill(int((stage.folder / "victim").read_text()), signal.SIGKILL)
        stage.outcome(victim)

    def dismiss(self, pods):
        """Tells these to leave, as the deletion of their pods would."""
        for pod in pods:
            self.stage.agents[pod].terminate()

    def until_gone(self, pods):
        assert {self.stage.agents[pod].wait(90) for pod in pods} == {143}

    def finish(self, ranks=1):
        self.stage.write("finish", "")
        assert {self.stage.outcome(pod).result for pod in self.members} == {"succeeded"}
        marks = set()
        for rank in range(ranks):
            marks.add(resizable.assert_undisturbed(self.stage.folder / f"result-{rank}.pt"))
        assert len(marks) == 1


class ShardedJob(Job):
    script = sharded

    def finish(self):
        self.stage.write("finish", "")
        assert {self.stage.outcome(pod).result for pod in self.members} == {"succeeded"}
        sharded.assert_undisturbed(self.stage.folder / "result-0.pt")
