"""The library through planned changes and lost ranks, in float64, against one undisturbed process."""

import signal

from tests.gpu.nodes import DEVICE, Nodes
from tests.support import resizable
from tests.support.sharded import script as sharded

PODS = "abc"


class Resizing(Nodes):
    def start(self, pod, *options, script=resizable):
        self.launch(pod, script.__file__, self.folder, f"--device={DEVICE}", "--interval=1", *options)

    def finish(self, pods):
        self.until_all_exit(pods)
        for rank in range(len(pods)):
            resizable.assert_undisturbed(self.folder / f"result-{rank}.pt")

    def test_planned_changes_and_lost_ranks_cost_no_survivor_its_state(self):
        for pod in PODS:
            self.start(pod, "--scaler")
        for pods in ("ab", "cab", "b"):
            self.train(pods)
            self.stop(pods, "drain")
        faults = [("a", "backward", signal.SIGSTOP), ("c", "forward", signal.SIGKILL), ("b", "stepped", signal.SIGKILL)]
        for victim, point, fault in faults:
            self.train(PODS)
            survivors = self.lose(victim, point, fault, PODS)
            self.until(lambda pods=survivors: all(self.channels[pod].paused for pod in pods), "the survivors to pause")
            self.assertTrue(all(self.channels[pod].state.held for pod in survivors), point)
            self.train(survivors)
            self.processes[victim].kill()
            self.start(victim, "--scaler")
            self.stop(survivors, "drain")
        self.train(PODS)
        self.finish(PODS)

    def test_prepared_changes_stay_exact(self):
        for pod in PODS:
            self.start(pod, "--wide=6")
        self.train("a")
        self.train("ab", is_prepared=True)
        self.train("bc", is_prepared=True, leavers="a")
        self.finish("bc")

    def test_sharded_state_goes_through_planned_changes_and_a_lost_rank(self):
        for pod in PODS:
            self.start(pod, script=sharded)
        for pods in ("ab", "cab", "b"):
            self.train(pods)
            self.stop(pods, "drain")
        self.train(PODS)
        self.train(survivors := self.lose("a", "backward", signal.SIGKILL, PODS))
        self.until_all_exit(survivors)
        sharded.assert_undisturbed(self.folder / "result-0.pt")

    def test_an_aborted_collective_before_the_commit_leaves_the_rank_dirty(self):
        for pod in "ab":
            self.start(pod, "--log-before-commit")
        self.train("ab")
        self.lose("a", "stepped", signal.SIGSTOP, "ab")
        self.until(lambda: self.channels["b"].paused, "b to pause")
        logged = (self.folder / "stepped-a").read_text(), (self.folder / "stepped-b").read_text()
        self.assertEqual(self.channels["b"].state.held is None, logged[0] == logged[1], "dirty if it had stepped too")
        self.train("b")
        self.finish("b")

    def test_hsdps_communicators_are_aborted_together(self):
        for pod in "abcd":
            self.start(pod, "--kind=hsdp", script=sharded)
        self.train("abcd")
        self.train(survivors := self.lose("b", "backward", signal.SIGSTOP, "abcd"))
        self.until_all_exit(survivors)
        sharded.assert_undisturbed(self.folder / "result-0.pt")

    def test_a_loss_while_nccl_starts_leaves_the_survivor_its_state(self):
        for pod in "ab":
            self.start(pod)
        self.train("ab")
        self.stop("ab", "drain")
        self.until(lambda: all(channel.paused for channel in self.channels.values()), "both to pause")
        armed = self.arm("b", "authenticated", signal.SIGSTOP)
        self.begin("ab")
        self.until(lambda: not armed.exists(), "b to freeze")
        self.stop("a", "abort")
        self.until(lambda: self.channels["a"].paused, "a to pause")
        self.assertTrue(self.channels["a"].state.held)
        self.train("a")
        self.finish("a")
