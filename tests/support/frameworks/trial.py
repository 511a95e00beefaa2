"""A framework's script under real agents. The test plays the operator."""

import os
import signal

from elasticjob.protocol import records
from elasticjob.protocol.records import Progress
from tests.support.agents import BIN
from tests.support.frameworks.same_run import observed


class Trial:
    """Between two rounds the job waits, so a script needs only a few steps for each.

    `nodes` is the full size. With 0, the job has the policy Restart.
    """

    def __init__(self, stage, command, nodes, procs=1, launcher=None, name="run", mode="SameRun", **variables):
        self.stage, self.members, self.folder = stage, "", stage.folder / name
        stage.mode = {"mode": mode, "full_nodes": nodes} if nodes else {}
        self._command = [*(launcher or ["torchrun", f"--nproc-per-node={procs}"]), *command]
        self._variables = observed(self.folder, ELASTICJOB_RUN_ID=name, **variables)
        self._variables["PATH"] = f"{BIN}:/usr/bin:/bin:{os.environ['FRAMEWORKS']}/bin"
        self.set_pace(0.15)

    @property
    def progress(self):
        return self.stage.read(Progress, records.PROGRESS)

    def set_pace(self, seconds):
        (self.folder / "pace").write_text(str(seconds))

    def launch(self, pods):
        for pod in pods:
            self.stage.launch(pod, *self._command, **self._variables)

    def steps(self, pod):
        """Each as its process id, the port of its round, and its number."""
        log = self.folder / "steps" / pod
        return [tuple(map(int, line.split()[3:])) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def begin(self, pods):
        self.launch([pod for pod in pods if pod not in self.stage.agents])
        self.members = pods

        def have_registered():
            for pod in pods:
                assert self.stage.agents[pod].poll() is None, self.stage.log(pod)[-5000:]
            return all(map(self.stage.registration, pods))

        self.stage.until(have_registered, "the agents")
        return self.stage.begin(*pods, grace=60, steps=self.progress.steps if self.progress else 0)

    def train(self, pods, steps=2):
        """Returns the round's progress."""
        return self._until_steps(self.begin(pods), steps)

    def change(self, pods):
        """Goes on with these, by a prepared change. Returns the round's progress."""
        self.stage.announce(*pods)
        self.stage.until_prepared()
        self.members = pods
        return self._until_steps(self.stage.switch(grace=60, steps=self.progress.steps), 2)

    def _until_steps(self, order, steps):
        pods = self.members
        before = {pod: len(self.steps(pod)) for pod in pods}  # an earlier round may have had the same port

        def have_stepped():
            for pod in pods:
                outcome = self.stage.read(records.Outcome, records.OUTCOMES + pod)
                assert not (outcome and outcome.round == order.number), self.stage.log(pod)[-5000:]
            return all(
                [port for _, port, _ in self.steps(pod)[before[pod] :]].count(order.port) >= steps for pod in pods
            )

        self.stage.until(have_stepped, f"steps on {pods}")
        return self.stage.until(lambda: (told := self.progress) and told.round == order.number and told, "the progress")

    def drain(self):
        self.stage.stop("drain")
        assert {self.stage.outcome(pod).result for pod in self.members} == {"stopped"}

    def lose(self, pod, at=None):
        """Kills a node, at once or when its script is about to write that note."""
        if at:
            self.stage.write("next", at).rename(order := self.folder / f"fault-{pod}")
            self.stage.until(lambda: not order.exists(), f"{pod} to get to {at}")
        self.stage.signal(pod, signal.SIGKILL)
        self.stage.stop("abort")
        for other in self.members.replace(pod, ""):
            self.stage.outcome(other)

    def suspend(self):
        """Returns the step at which it stopped."""
        self.stage.stop("drain", suspended=True)
        running = [agent for agent in self.stage.agents.values() if agent.poll() is None]
        for agent in running:
            agent.terminate()
        assert {agent.wait(90) for agent in running} == {143}
        return self.progress.steps

    def finish(self):
        self.set_pace(0)
        if self.stage.outcome(self.members[0]).cause == "rank_zero_moved":
            self.stage.stop("abort")
            self.begin(self.members)
        results = {self.stage.outcome(pod).result for pod in self.members}
        assert results == {"succeeded"}, self.stage.log(self.members[0])[-5000:]

    def go_through_changes(self, full):
        """A shrink to each smaller size, a growth, a killed rank 0 and a suspension. No step may be repeated."""
        first, size = "abcd"[:full], full - 1
        assert self.train(first).lost == 0
        for fewer in range(size, 0, -1):
            self.drain()
            assert self.train(first[:fewer]).lost == 0
        self.drain()
        grown = first[:size] + "n"
        assert self.train(grown).lost == 0
        self.lose("a")
        assert self.train(grown[1:]).lost == 0
        for pod in grown[1:]:
            assert len({pid for pid, _, _ in self.steps(pod)}) == 1
        step = self.suspend()
        assert self.train("x", steps=1).lost == 0
        assert self.steps("x")[0][2] == step + 1
        self.finish()
