"""The four set-ups. In each, a node is a tree of local processes, which a loss kills without notice."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from torch.distributed import TCPStore

from benchmarks.spot.workload import FULL_SIZE
from elasticjob.api.spec import Spec
from elasticjob.controller.planning.snapshot import Phase
from elasticjob.rehearsal.local.backend import LocalBackend
from elasticjob.rehearsal.local.job import running
from elasticjob.rehearsal.local.node import LocalNode

ROOT = Path(__file__).parents[2]
_SCRIPTS, _ADDRESS = Path(__file__).with_name("scripts"), "127.0.0.1"
_HAS_IMPORTED = re.compile("(packages are|Only torch is) imported ahead")  # a fork server, in the background


class SetUp(Protocol):
    def nodes(self) -> list[LocalNode]:
        """Returns the nodes that run, the oldest first."""

    async def resize(self, size: int, lost: Sequence[LocalNode]) -> None:
        """Kills those nodes, and starts as many as are then missing."""

    def is_ready(self) -> bool:
        """Returns whether it has done all that it does once, after its first step."""

    def waits_for_nodes(self) -> bool:
        """Returns whether nothing more will happen until a node arrives."""


class _Managed:
    """An ElasticJob with the default settings, under the operator's own rules."""

    def __init__(self, backend: LocalBackend) -> None:
        self._backend, self._size = backend, 0

    def nodes(self) -> list[LocalNode]:
        return [node for node in self._backend.nodes.values() if node.phase is Phase.RUNNING and not node.is_gone]

    async def resize(self, size: int, lost: Sequence[LocalNode]) -> None:
        self._size = size
        self._backend.make_room_for(size)
        for node in lost:
            node.delete(grace=0)

    def is_ready(self) -> bool:
        return not self._is_held() or all(_HAS_IMPORTED.search(node.log.read_text()) for node in self.nodes())

    def waits_for_nodes(self) -> bool:
        joined = {worker.name for worker in self._backend.job.status.workers if worker.joined}
        have_joined = sum(node.name in joined for node in self.nodes()) == self._size
        return have_joined and self._size < (FULL_SIZE if self._is_held() else 1)

    def _is_held(self) -> bool:
        return self._backend.job.status.resize_mode == "Held"


class _Unmanaged:
    """Nodes that find each other by themselves. Each has the lowest number that was free when it arrived."""

    def __init__(self, folder: Path, variables: dict[str, str], command: Callable[[int], list[str]]) -> None:
        self._folder, self._variables, self._command = folder, variables, command
        self._running: dict[int, LocalNode] = {}
        self._started = 0

    def nodes(self) -> list[LocalNode]:
        return list(self._running.values())

    async def resize(self, size: int, lost: Sequence[LocalNode]) -> None:
        await _kill(lost)
        self._running = {number: node for number, node in self._running.items() if node not in lost}
        while len(self._running) < size:
            number, self._started = min(set(range(size)) - self._running.keys()), self._started + 1
            log = self._folder / f"node-{self._started}.log"
            self._running[number] = await _start(log, self._command(number), self._variables)

    def is_ready(self) -> bool:
        return True

    def waits_for_nodes(self) -> bool:
        return not self._running


@asynccontextmanager
async def _elasticjob(folder: Path, arguments: Sequence[str] = ()) -> AsyncIterator[SetUp]:
    trainer = {
        "name": "trainer",
        "image": "trainer",
        "command": ["torchrun", str(_SCRIPTS / "with_trainer.py"), str(folder), *arguments],
        "env": [{"name": name, "value": value} for name, value in _variables("recipes").items()],
    }
    spec = Spec.model_validate({"minNodes": 1, "maxNodes": FULL_SIZE, "template": {"spec": {"containers": [trainer]}}})
    async with running("job", spec, folder, folder) as backend:
        yield _Managed(backend)


@asynccontextmanager
async def _torchrun(folder: Path) -> AsyncIterator[SetUp]:
    """Its store is on no node, so that it can lose any, and its waits are far shorter than by default."""
    store = TCPStore(_ADDRESS, 0, is_master=True, wait_for_workers=False)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nnodes=1:{FULL_SIZE}", f"--local-addr={_ADDRESS}"),
        *("--max-restarts=1000000", "--monitor-interval=0.1", "--rdzv-backend=c10d", "--rdzv-id=job"),
        f"--rdzv-endpoint={_ADDRESS}:{store.port}",
        "--rdzv-conf=is_host=false,last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5",
        *(str(_SCRIPTS / "with_trainer.py"), str(folder)),
    ]
    # With a shared store, agents keep the first round's, and no node can join later.
    variables = _variables("recipes") | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    setup = _Unmanaged(folder, variables, lambda _: command)
    try:
        yield setup
    finally:
        await _kill(setup.nodes())


@asynccontextmanager
async def _torchft(folder: Path) -> AsyncIterator[SetUp]:
    """Its lighthouse is on no node either. That waits over a step for a late member, or newcomers could train alone."""
    with socket.create_server((_ADDRESS, 0)) as listener:
        address = f"{_ADDRESS}:{listener.getsockname()[1]}"
    variables = _variables("torchft") | {"TORCHFT_LIGHTHOUSE": f"http://{address}"}
    command = [sys.executable, f"{_installed('torchft')}/bin/torchft_lighthouse", f"--bind={address}"]
    flags = ["--min_replicas=1", "--quorum_tick_ms=10", "--join_timeout_ms=3000"]
    script = [sys.executable, str(_SCRIPTS / "with_torchft.py"), str(folder)]
    setup = _Unmanaged(folder, variables, lambda number: [*script, str(number)])
    lighthouse = await _start(folder / "lighthouse.log", [*command, *flags], variables)
    try:
        yield setup
    finally:
        await _kill([*setup.nodes(), lighthouse])


def _installed(packages: str) -> str:
    return subprocess.check_output([ROOT / "hack/setup", packages], text=True).strip()


def _variables(packages: str) -> dict[str, str]:
    return {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}:{_installed(packages)}",
        "PYTHONDONTWRITEBYTECODE": "",  # or every start would compile torch anew
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


async def _start(log: Path, command: list[str], variables: dict[str, str]) -> LocalNode:
    node = LocalNode(log.stem, log, grace=0, on_change=lambda _: None)
    await node.start(command, os.environ | variables, folder=None)
    return node


async def _kill(nodes: Sequence[LocalNode]) -> None:
    for node in nodes:
        node.kill()
    await asyncio.gather(*(node.wait() for node in nodes))


OURS, HELD = "elasticjob", "A held job"
SET_UPS: dict[str, Callable[[Path], AbstractAsyncContextManager[SetUp]]] = {
    OURS: _elasticjob,
    HELD: partial(_elasticjob, arguments=["held"]),
    "Stock torchrun": _torchrun,
    "torchft": _torchft,
}
