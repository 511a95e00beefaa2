"""Runs scripts that use the library on CUDA and NCCL, with all ranks on one GPU.

It needs only Python and torch, so that it runs on a bare machine: it uses unittest, and plays the agents itself.
"""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
import torch.distributed as dist

from elasticjob.agent.processes.worker_channel import WorkerChannel
from elasticjob.protocol.environment import CHANNEL_VARIABLE
from tests.support.waiting import until

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Nodes(unittest.TestCase):
    def setUp(self):
        self.assertTrue(DEVICE == "cpu" or torch.cuda.is_available(), "this torch finds no GPU")
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder, self.processes, self.channels, self.stores = Path(folder.name), {}, {}, []
        (self.folder / "steps").mkdir()

    def launch(self, pod, *command):
        channel = self.channels[pod] = WorkerChannel(self.folder / f"{pod}.socket")
        env = {CHANNEL_VARIABLE: str(channel.path), "ELASTICJOB_POD_NAME": pod} | LOOPBACK
        process = self.processes[pod] = subprocess.Popen([sys.executable, *command], env=os.environ | env)
        for step in (channel.close, process.wait, process.kill):
            self.addCleanup(step)

    def until(self, condition, what):
        def poll_and_check():
            for channel in self.channels.values():
                channel.poll()
            return condition()

        until(poll_and_check, what, timeout=120, interval=0.02)

    def begin(self, pods, is_prepared=False):
        """Begins a round, and returns its port."""
        self.stores.append(store := dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
        number, channels = len(self.stores), [self.channels[pod] for pod in pods]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(len(pods))}
        envs = {channel: shared | {"RANK": str(rank)} for rank, channel in enumerate(channels)}
        for channel in channels if is_prepared else ():
            channel.prepare(number, envs[channel])
        self.until(lambda: all(c.is_prepared if is_prepared else c.paused for c in channels), f"{pods} to be ready")
        for channel, env in envs.items():
            channel.offer_round(files=[], env=env, round=number, steps=0, preparation=number * is_prepared, grace=60)
        return str(store.port)

    def train(self, pods, is_prepared=False, leavers=""):
        """Begins a round, and waits for each of these to commit twice in it."""
        port = self.begin(pods, is_prepared)
        self.stop(leavers, "drain")
        logs = [self.folder / "steps" / pod for pod in pods]
        self.until(lambda: all(log.exists() and log.read_text().split().count(port) > 1 for log in logs), "steps")

    def stop(self, pods, order):
        for pod in pods:
            self.channels[pod].tell(order)

    def arm(self, victim, point, fault):
        (self.folder / "next").write_text(f"{point} {fault.name}")
        return (self.folder / "next").rename(self.folder / f"fault-{victim}")

    def lose(self, victim, point, fault, pods):
        """The victim freezes or dies at that point of a step. Returns the others, which have been told to abort."""
        armed = self.arm(victim, point, fault)
        self.until(lambda: not armed.exists(), f"the fault on {victim}")
        self.stop(survivors := pods.replace(victim, ""), "abort")
        return survivors

    def until_all_exit(self, pods):
        (self.folder / "finish").touch()
        self.until(lambda: all(self.processes[pod].poll() is not None for pod in pods), "the end")
        self.assertEqual({self.processes[pod].returncode for pod in pods}, {0})
