"""One node of a local job: a tree of processes, which the operator's rules see as a pod."""

import asyncio
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from elasticjob.controller.planning.snapshot import Exit, Phase, Pod
from elasticjob.rehearsal.local import store, supervisor

_LOG_TAIL_BYTES = 4096


class LocalNode:
    """A local stand-in for a pod. It is unscheduled until `start` is called."""

    def __init__(self, name: str, log: Path, grace: int, on_change: Callable[[str], None]) -> None:
        self.name, self.log, self.phase = name, log, Phase.UNSCHEDULED
        self._grace, self._on_change = grace, on_change
        self._created_at = self._phase_since = time.monotonic()
        self._process: asyncio.subprocess.Process | None = None
        self._ending: asyncio.Task[None] | None = None
        self._exit: Exit | None = None
        self._deletion: tuple[float, int] | None = None  # when, and with what grace
        self._is_halted = False

    @property
    def is_gone(self) -> bool:
        return self._deletion is not None and (self.phase is not Phase.RUNNING or not self._deletion[1])

    async def start(self, command: Sequence[str], variables: Mapping[str, str], folder: str | None) -> None:
        with self.log.open("wb") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", supervisor.__file__, *command),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=variables,
                cwd=folder,
                start_new_session=True,  # Ctrl-C is for the rehearsal alone
            )
        self._ending = asyncio.create_task(self._follow(self._process))
        self._enter(Phase.RUNNING)

    def delete(self, grace: int | None = None) -> None:
        """Sends SIGTERM, and SIGKILL after the grace period.

        With `grace=0` it vanishes at once, like a lost machine.
        """
        self._deletion = time.monotonic(), self._grace if grace is None else grace
        self._stop(self._deletion[1])
        self._on_change(f"{self.name} was deleted")

    def halt(self) -> None:
        """Stops the node's processes without deleting the node."""
        self._is_halted = True
        self._stop(self._grace)

    def kill(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    async def wait(self) -> None:
        """Returns when none of its processes is left."""
        if self._ending:
            await self._ending

    def log_tail(self) -> str:
        return self.log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace") if self._process else ""

    def facts(self) -> Pod:
        now = time.monotonic()
        return Pod(
            self.name,
            uid=self.name,
            phase=self.phase,
            node=self.name if self._process else None,
            address=store.ADDRESS if self._process else None,
            age=now - self._created_at,
            phase_age=now - self._phase_since,
            exit=self._exit,
            disruption=self._deletion and "it was deleted",
            active=self.phase is not Phase.ENDED,
            deleting=self._deletion is not None,
            grace_left=self._deletion and sum(self._deletion) - now,
            deletion_grace=self._deletion[1] if self._deletion else 0,
            grace_seconds=self._grace,
            halted=self._is_halted,
        )

    def _stop(self, grace: int) -> None:
        if grace and self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(b"\n")
            asyncio.get_running_loop().call_later(grace, self.kill)
        else:
            self.kill()

    async def _follow(self, process: asyncio.subprocess.Process) -> None:
        code = await process.wait()
        self._exit = Exit(code, message=self.log_tail() if code else "")
        self._enter(Phase.ENDED)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._phase_since = phase, time.monotonic()
        self._on_change(f"{self.name} is {phase.name.lower()}")
