"""The local backend: a job is an object in memory, and its nodes are processes."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from elasticjob.agent.install import install
from elasticjob.api import command
from elasticjob.api.job import MARKER, RENDEZVOUS, ElasticJob
from elasticjob.api.status import Status
from elasticjob.controller.etcd import certificates
from elasticjob.controller.launchers.managed import pod as managed
from elasticjob.controller.launchers.managed.feed import Feed
from elasticjob.controller.planning import decision
from elasticjob.controller.planning.children import Child
from elasticjob.controller.planning.decision import Action, Create, Decision, Delete, Event, Update
from elasticjob.controller.planning.snapshot import Phase, Pod, Snapshot
from elasticjob.controller.planning.view import UnreachableError
from elasticjob.protocol.environment import MACHINE_VARIABLE
from elasticjob.protocol.records import Round
from elasticjob.protocol.stacks import Stack, from_json
from elasticjob.rehearsal.local.node import LocalNode
from elasticjob.rehearsal.local.store import ADDRESS, LocalEtcd

_HOST = "localhost"


class LocalBackend:
    """Runs a Managed job. It uses only the trainer's command, literal `env` values and working directory."""

    def __init__(self, job: ElasticJob, folder: Path, logs: Path, wake: Callable[[str], None]) -> None:
        """Sets up the job. `folder` is for the nodes' own files, and its path must be short, since it holds sockets."""
        self.job = job
        self.nodes: dict[str, LocalNode] = {}  # including those that are gone
        self.events: list[Event] = []
        self._room: float = math.inf
        self._folder, self._logs, self._wake = folder, logs, wake
        self._observed = job
        self._other_pods: dict[str, Pod] = {}  # etcd's and the markers, which have no process here
        self._store = LocalEtcd()
        self._feed: Feed | None = None
        self._starting: asyncio.Task[None] | None = None
        files = certificates.issue(_HOST, datetime.now(UTC))
        for name, text in files.items():
            (folder / name).write_text(text)
        self._tls = certificates.client_context(files)

    def edit(self, **fields: Any) -> None:
        """Changes these fields of the spec."""
        metadata = self.job.metadata.model_copy(update={"generation": self.job.metadata.generation + 1})
        self.job = self.job.model_copy(update={"spec": self.job.spec.model_copy(update=fields), "metadata": metadata})
        self._wake("the job changed")

    def make_room_for(self, nodes: float) -> None:
        """Limits how many nodes may run. Further ones wait, as pods do in a full cluster."""
        self._room = nodes
        self._wake("the room changed")

    async def lose_all_nodes(self) -> None:
        """Kills all nodes, and expires their leases at once.

        No peer is left to report the loss before they time out.
        """
        room, self._room = self._room, 0
        if self._starting:
            await asyncio.wait([self._starting])
        lost = [node for node in self.nodes.values() if node.phase is Phase.RUNNING]
        for node in lost:
            node.delete(grace=0)
        await asyncio.gather(*(node.wait() for node in lost))
        self._store.expire_leases()
        self.make_room_for(room)

    async def observe(self) -> Snapshot:
        # asyncio kills a process whose start is cancelled, which would leave the supervisor's children behind.
        self._starting = asyncio.create_task(self._start_waiting_nodes())
        await asyncio.shield(self._starting)
        self._observed = self.job
        return Snapshot(
            self.job,
            {name: node.facts() for name, node in self.nodes.items() if not node.is_gone} | self._other_pods,
            service_address=ADDRESS,
            rendezvous=self._feed.view({}) if self._feed else None,
        )

    async def logs(self, job: ElasticJob, pods: Sequence[str]) -> Mapping[str, str]:
        return {pod: self.nodes[pod].log_tail() for pod in pods}

    async def write_status(self, status: Status) -> bool:
        if self.job is not self._observed:
            return False
        if status != self.job.status:
            self.job = self.job.model_copy(update={"status": status})
            self._wake("the job changed")
        return True

    async def act(self, job: ElasticJob, decision: Decision) -> None:
        self.events += decision.events
        for action in decision.actions:
            with suppress(UnreachableError):  # the feed sees that too, and wakes the job
                await self._carry_out(job, action)

    async def stacks(self) -> list[tuple[str, Stack]]:
        """Returns the stack of each worker in the latest round, with its node's name, as the plugin collects them."""
        members, found = {worker.name for worker in self.job.status.ranked_workers}, list[tuple[str, Stack]]()
        for number, name in enumerate(self.nodes):
            if name in members:
                words = "sh", self._folder / str(number) / "run/stacks"
                asking = await asyncio.create_subprocess_exec(*words, stdout=PIPE, stderr=DEVNULL)
                answer, _ = await asking.communicate()
                found += [] if asking.returncode else [(name, stack) for stack in from_json(answer)]
        return found

    async def close(self) -> None:
        """Kills all nodes, and returns when nothing is left of them."""
        if self._starting:
            await asyncio.wait([self._starting])
        for node in self.nodes.values():
            node.kill()
        await asyncio.gather(*(node.wait() for node in self.nodes.values()))
        await self._stop_store()

    async def _carry_out(self, job: ElasticJob, action: Action) -> None:
        match action:
            case Round() if self._feed:
                await self._feed.apply(action)
            case decision.Announce(order=order) if self._feed:
                await self._feed.announce(order)
            case Create(child) if child.role == RENDEZVOUS:
                await self._start_store(job)
            case Create(Child(name=name) as child) if child.role == MARKER:
                self._other_pods[name] = Pod(name, name, MARKER, node=child.node)
            case Create(Child(name=name)):
                self.nodes[name] = LocalNode(name, self._logs / f"{name}.log", job.spec.grace_seconds, self._wake)
            case Delete(child, at_once) if child.name in self.nodes:
                self.nodes[child.name].delete(1 if at_once else None)
            case Update(child) if child.name in self.nodes:
                self.nodes[child.name].halt()
            case Delete(child) | Update(child):
                if self._other_pods.pop(child.name).role == RENDEZVOUS:
                    await self._stop_store()
            case _:
                raise NotImplementedError(f"A local job has no way to {decision.describe(action)}.")
        self._wake("an action was carried out")

    async def _start_store(self, job: ElasticJob) -> None:
        """Starts a new stand-in for etcd. It reuses the previous one's port, which takes the place of the Service."""
        assert job.status.rendezvous
        port, self._store = self._store.port, LocalEtcd()
        await self._store.serve(self._folder, port)
        timeout, name = job.spec.heartbeat_timeout_seconds, job.status.rendezvous.pod_name
        self._feed = Feed((ADDRESS, self._store.port), _HOST, self._tls, timeout, self._wake)
        self._other_pods[name] = Pod(name, name, RENDEZVOUS, address=ADDRESS)

    async def _stop_store(self) -> None:
        if self._feed:
            self._feed.close()
            self._feed = None
        await self._store.close()

    async def _start_waiting_nodes(self) -> None:
        present = [node for node in self.nodes.values() if not node.is_gone]
        for number, node in enumerate(self.nodes.values()):
            has_room = sum(other.phase is Phase.RUNNING for other in present) < self._room
            if node in present and node.phase is Phase.UNSCHEDULED and has_room:
                install(home := self._folder / str(number))
                words = [str(home / "launch"), *command.under_torchrun(self.job.spec)]
                await node.start(words, self._variables(node.name), self.job.spec.trainer.get("workingDir"))

    def _variables(self, pod: str) -> dict[str, str]:
        job, endpoint = self.job, f"{_HOST}:{self._store.port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PET_", "ELASTICJOB_"))}
        template = {variable["name"]: variable["value"] for variable in job.spec.trainer.get("env", ())}
        agent = managed.agent_variables(job, endpoint, ADDRESS, str(self._folder), job.spec.grace_seconds)
        own = {"ELASTICJOB_POD_NAME": pod, "ELASTICJOB_POD_IP": ADDRESS, MACHINE_VARIABLE: pod, "HOSTNAME": pod}
        # NCCL lets two ranks share a GPU only if it takes them for two machines.
        network = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_HOSTID": pod}
        variables = {**inherited, **managed.default_variables(job), **template, **agent, **own, **network}
        return {name: str(value) for name, value in variables.items() if value is not None}
