"""The worker's end of the channel to its agent."""

import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from elasticjob.protocol import channel
from elasticjob.training.exits import Leave
from elasticjob.training.groups.group import Group
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.preparation import Preparation
from elasticjob.training.round import Round

_IDLE_SECONDS = 1


class AgentChannel:
    """Receives the agent's orders and sends it reports.

    A background thread listens and aborts the round when told to, since the script may be stuck in a collective.
    """

    def __init__(self, path: str, replica: Replica, timeout: timedelta | None) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        self._socket.connect(path)
        self._replica, self._timeout = replica, timeout
        self.leave: Leave | None = None
        self._entered: Round | None = None  # the latest round that the worker has entered
        self._offered: Round | None = None  # the latest round received. It is briefly ahead during a switch
        self._preparation: Preparation | None = None  # until it is abandoned, or its round is offered
        self._is_ending = self._is_signalled = False
        self._lock = threading.Lock()
        self._rounds: queue.SimpleQueue[Round | None] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="elasticjob-agent", daemon=True)
        self._listener.start()

    def tell(self, kind: str, **fields: Any) -> None:
        channel.send(self._socket, kind, **fields)

    def next_round(self, fault: channel.Fault | None, when_idle: Callable[[], None]) -> Round | None:
        """Reports that the worker has paused, and waits for its next round. Returns None if it must leave.

        `when_idle` is called once if the round does not arrive within a second.
        """
        for stream in (sys.stdout, sys.stderr):
            stream.flush()  # the next round has other log files
        self.tell("paused", round=self._entered.number if self._entered else 0, fault=fault)
        try:
            coming = self._rounds.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            when_idle()
            coming = self._rounds.get()
        if coming:
            self._entered, self._is_ending = coming, False
            coming.enter()
        return coming

    def may_yet_change(self) -> bool:
        """Tells the agent that training is ending, and returns whether a change of round may still come."""
        with self._lock:
            if not self._is_ending:
                self._is_ending = True
                self.tell("ending", round=self._entered.number if self._entered else 0)
            is_draining = self._entered is not None and self._entered.draining is not None
            return is_draining or self._is_signalled or self._preparation is not None

    def close(self) -> None:
        """Tells the agent that training is done. The agent then treats this worker like any other process."""
        self.tell("done")
        self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()

    def _listen(self) -> None:
        while (message := channel.receive(self._socket)) and message.kind != "leave":
            with self._lock:
                self._obey(message)
        if message:
            fields = message.fields
            self.leave = Leave(time.monotonic() + fields["seconds"], fields["suspended"], fields["unannounced"])
        self._abandon()
        self._abort()
        self._rounds.put(None)

    def _obey(self, message: channel.Message) -> None:
        if message.kind == "join":
            self._join(message.files, **message.fields)
        elif message.kind == "prepare":
            self._prepare(**message.fields)
        elif message.kind == "signalled":
            self._is_signalled = True
        elif message.kind == "abandon":
            self._abandon()
        elif message.kind == "drain" and self._offered and self._offered.group.scope.has_trained:
            self._offered.begin_drain()
        elif message.kind in ("drain", "abort"):
            self._abort()

    def _join(
        self,
        files: list[int],
        env: dict[str, str],
        round: int,
        steps: int,
        preparation: int,
        grace: int,
        **trace: Any,
    ) -> None:
        """Queues the next round for the worker, and drains the current one unless that has been aborted."""
        prepared, present = self._preparation, self._offered
        if prepared and prepared.number == preparation and prepared.is_prepared:
            self._offered = Round(round, steps, prepared.group, self._replica, env, files, **trace)
            self._preparation = None
        else:
            self._abandon()
            self._offered = Round(round, steps, Group(env, preparation), self._replica, env, files, **trace)
        self._rounds.put(self._offered)
        if present and not present.group.scope.is_stopping:
            drain = present.begin_drain()
            drain.is_for_a_switch = True
            drain.limit(grace / 3, present.abort)

    def _prepare(self, number: int, env: dict[str, str]) -> None:
        def answer(is_prepared: bool) -> None:
            self.tell("prepared", number=number, is_prepared=is_prepared)

        latest = self._offered
        if self._is_ending or (latest and latest.group.scope.phase is Phase.FORMING):
            answer(False)
        else:
            self._preparation = Preparation(number, Group(env, number), answer)
            self._preparation.start(latest.group if latest else None, self._timeout)

    def _abandon(self) -> None:
        if preparation := self._preparation:
            self._preparation = None
            preparation.abandon()

    def _abort(self) -> None:
        for each in filter(None, (self._entered, self._offered)):
            each.abort()
