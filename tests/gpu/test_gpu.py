"""The library on CUDA and NCCL, with all ranks on one GPU. `make gpu` runs this.

It needs only Python and torch, so that it runs on a bare machine: it uses unittest, and plays the agents itself.
"""

import os
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist

from elasticjob.agent.processes.worker_channel import WorkerChannel
from elasticjob.protocol.environment import CHANNEL_VARIABLE
from tests.support import resizable
from tests.support.sharded import script as sharded
from tests.support.waiting import until

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
PODS = "abc"


class Resizing(unittest.TestCase):
    def setUp(self):
        self.assertTrue(DEVICE == "cpu" or torch.cuda.is_available(), "this torch finds no GPU")
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder, self.processes, self.channels, self.stores = Path(folder.name), {}, {}, []
        (self.folder / "steps").mkdir()

    def start(self, pod, *options, script=resizable):
        channel = self.channels[pod] = WorkerChannel(self.folder / f"{pod}.socket")
        env = {CHANNEL_VARIABLE: str(channel.path), "ELASTICJOB_POD_NAME": pod}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        command = [sys.executable, script.__file__, self.folder, f"--device={DEVICE}", "--interval=1", *options]
        process = self.processes[pod] = subprocess.Popen(command, env=os.environ | env)
        for step in (channel.close, process.wait, process.kill):
            self.addCleanup(step)

    def until(self, condition, what):
        def poll_and_check():
            for channel in self.channels.values():
                channel.poll()
            return condition()

        until(poll_and_check, what, timeout=60, interval=0.02)

    def train(self, pods, is_prepared=False, leavers=""):
        """Begins a round, and waits for each of these to commit twice in it."""
        self.stores.append(store := dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
        number, channels = len(self.stores), [self.channels[pod] for pod in pods]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(len(pods))}
        envs = {channel: shared | {"RANK": str(rank)} for rank, channel in enumerate(channels)}
        for channel in channels if is_prepared else ():
            channel.prepare(number, envs[channel])
        self.until(lambda: all(c.is_prepared if is_prepared else c.paused for c in channels), f"{pods} to be ready")
        for channel, env in envs.items():
            channel.offer_round(files=[], env=env, round=number, steps=0, preparation=number * is_prepared, grace=60)
        self.stop(leavers, "drain")
        logs = [self.folder / "steps" / pod for pod in pods]
        self.until(
            lambda: all(log.exists() and log.read_text().split().count(str(store.port)) > 1 for log in logs), "steps"
        )

    def stop(self, pods, order):
        for pod in pods:
            self.channels[pod].tell(order)

    def lose(self, victim, point, fault, pods):
        """The victim freezes or dies at that point of a step. Returns the others, which have been told to abort."""
        (self.folder / "next").write_text(f"{point} {fault.name}")
        armed = (self.folder / "next").rename(self.folder / f"fault-{victim}")
        self.until(lambda: not armed.exists(), f"the fault on {victim}")
        self.stop(survivors := pods.replace(victim, ""), "abort")
        return survivors

    def finish(self, pods):
        (self.folder / "finish").touch()
        self.until(lambda: all(self.processes[pod].poll() is not None for pod in pods), "the end")
        for rank, pod in enumerate(pods):
            self.assertEqual(self.processes[pod].returncode, 0)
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
        (self.folder / "finish").touch()
        self.until(lambda: all(self.processes[pod].poll() == 0 for pod in survivors), "the end")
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
