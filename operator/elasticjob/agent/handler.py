"""A torchelastic `RendezvousHandler` whose rounds are formed by the operator."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, HashStore, Store, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousHandler
from torch.distributed.elastic.rendezvous.api import RendezvousInfo, RendezvousStoreInfo

from elasticjob.agent.alarm import Alarm
from elasticjob.agent.peers.prober import Prober
from elasticjob.agent.session import Endpoint, EtcdSession
from elasticjob.agent.stores import STORE_TIMEOUT, start_store
from elasticjob.protocol import causes
from elasticjob.protocol.channel import StateReport
from elasticjob.protocol.records import (
    PROTOCOL,
    OfAMember,
    Outcome,
    Registration,
    Round,
    Stop,
)

BACKEND = "elasticjob"
_CONNECT_TIMEOUT = timedelta(seconds=60)
_PROBE_TIMEOUT = 3


class Handler(RendezvousHandler):
    """This member's side of the rendezvous: it registers, waits for the operator's rounds, and reports on them.

    It has torchelastic's interface, so that PyTorch's agent can start workers from it.
    """

    def __init__(
        self, endpoint: Endpoint, run_id: str, pod: str, host: str, procs: int, role: str, heartbeat_timeout: int
    ) -> None:
        self.alarm = Alarm()  # rung at each new order
        self.round = Round(0)  # the one that this member runs, or ran last
        self._run_id, self._pod = run_id, pod
        self._session = EtcdSession(endpoint, pod, heartbeat_timeout, self._on_news)
        self._lock = threading.Lock()  # the prober's thread also changes the registration
        self._prober = Prober(pod, host, heartbeat_timeout, self._session, lambda lost: self._update(unreachable=lost))
        self._registration = Registration(
            host, port=0, procs=procs, role=role, protocol=PROTOCOL, probe_port=self._prober.port
        )
        self._steps = 0
        self.wait_while_idle: Callable[[], None] = self.alarm.wait  # the agent replaces it, to hear its workers too
        # The previous round's store, which slower peers may still use; the current or advertised one; and the next.
        self._stores: deque[TCPStore] = deque(maxlen=3)
        self._has_switched = False
        self._closed = False

    def get_backend(self) -> str:
        return BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    @property
    def use_agent_store(self) -> bool:
        return True

    def order_to_load_ahead(self) -> Round | None:
        """Returns the order whose mode the script can be started in before its round, or None if it can't be.

        That needs a script that resizes in place. This call does not register the member.
        """
        self._wait_for_etcd()
        session, coming = self._session, self.next_round
        order = coming if coming and coming.preparation else session.round if session.in_place else None
        if order and order.mode == "Auto" and session.framework:  # detected after the order was written
            order = replace(order, mode="SameRun")
        # If the full size is one node, the script would have to load as rank 0.
        return None if not order or order.mode == "Held" or (order.mode, order.full_nodes) == ("SameRun", 1) else order

    def scripts_imports(self) -> bytes:
        """Returns the encoded imports that another node has published for the script, or b""."""
        self._wait_for_etcd()
        return self._session.imports

    @property
    def scripts_exchanges(self) -> bytes:
        """The record that another node has published of the script's collectives while it loaded, or b""."""
        return self._session.exchanges

    def next_rendezvous(self) -> RendezvousInfo:
        """Waits for a round that has this member, and connects to that round's store."""
        if not self._stores and not self._closed:
            self._wait_for_probes()
            self._next_stores()
            self._update(**self._next_stores())
            self._session.start()
        if self._has_switched:
            self._has_switched = False
            return self._info(HashStore())  # torchelastic asks for a store, and has no use for it
        if self._registration.running:
            self.report(Outcome(self.round.number, "stopped"))
        while not self.is_closed():
            if not self._take_part():
                self.wait_while_idle()
            elif store := self._connect():
                return self._info(store)
            elif self._registration.running and not self._closed:
                self.report(Outcome(self.round.number, "stopped"))
        raise RendezvousClosedError

    def num_nodes_waiting(self) -> int:
        """Returns 1 if the round is to end for any reason, and else 0. Agents don't see each other, so can't count."""
        return int(self.stop_order() is not None)

    def is_closed(self) -> bool:
        return self._closed or (not self._registration.running and self.stop_order() == "exit")

    def set_closed(self) -> None:
        """Closes the rendezvous for this member alone; only the operator ends the job. Safe in a signal handler."""
        self._closed = True
        self.alarm.ring()

    def shutdown(self) -> bool:
        self.set_closed()
        self._session.close()
        self._prober.close()  # after the last report, or peers would take this member for lost
        self._stores.clear()
        return True

    def stop_order(self) -> Stop | None:
        """Returns how the operator wants this member's round to stop, or None if it is to go on."""
        order = self._session.round
        if order is None or order.number < self.round.number:
            return None
        if order.number == self.round.number:
            return order.stop
        return "drain" if order.preparation else "abort"  # the others train on to the commit at which they switch

    @property
    def is_left_behind(self) -> bool:
        """Whether the operator has ordered a later round than this member's."""
        return (self._session.round or self.round).number > self.round.number

    @property
    def next_round(self) -> Round | None:
        """The round that is being prepared, until it is called off or this member has answered the order to run it."""
        coming, order = self._session.next_round, self._session.round
        if coming is None or order is None or order.stop or coming.number <= self._registration.round:
            return None
        return coming if order.number < coming.number or order.preparation == coming.preparation else None

    def place_in(self, order: Round) -> int | None:
        """Returns this member's node rank in that round, if it has one."""
        return next((rank for rank, (pod, _, _) in enumerate(order.members) if pod == self._pod), None)

    def switch(self) -> bool:
        """Joins the round that this member has prepared, if the operator has ordered it. Returns whether it did."""
        order = self._session.round
        if order and order.preparation and order.preparation == self._registration.prepared and not self._closed:
            self._has_switched = self._take_part()
        return self._has_switched

    @property
    def grace(self) -> int:
        """The seconds that workers get for a checkpoint, by the latest order."""
        return (self._session.round or self.round).grace

    @property
    def is_suspended(self) -> bool:
        return (self._session.round or self.round).suspended

    def report(self, outcome: Outcome) -> None:
        """Publishes the round's outcome, and marks this member as idle and available for the next round."""
        self._prober.note_step(in_round=False)
        self._update(outcome, running=False, finishing=False, **self._next_stores())

    def report_check(self, device: str, speed: int, check_problem: str) -> None:
        """Adds the node check's result to the registration. Call it before the first round is waited for."""
        self._update(device=device, speed=speed, check_problem=check_problem)

    def report_finishing(self, finishing: bool) -> None:
        """Publishes whether a worker has finished training, so that the operator does not interrupt the others."""
        self._update(finishing=finishing)

    def report_preparation(self, number: int, is_prepared: bool | None) -> None:
        """Publishes whether the preparation with that number has succeeded. None means that it is under way."""
        self._update(prepared=number if is_prepared else 0, declined=number if is_prepared is False else 0)

    def report_state(self, state: StateReport) -> None:
        """Publishes which state the workers have. The saved step is not updated during a round, as it changes often."""
        held_round, held_step = state.held or (0, None)
        self._update(
            state_round=held_round,
            state_step=held_step,
            saved_step=self._registration.saved_step if self._registration.running else state.saved_step,
            state_is_sharded=state.is_sharded,
            storage_problem=state.storage_problem,
            differing_parts=state.differing_parts,
            same_run=state.same_run,
        )

    def note_steps(self, steps: int) -> None:
        """Tells the prober if the workers' step count has changed. If it stands still, a link may have broken."""
        if steps != self._steps:
            self._steps = steps
            self._prober.note_step()

    def probe_now(self) -> None:
        self._prober.probe_now()

    def report_leaving(self) -> None:
        """Publishes that the pod has been told to stop, so that the operator ends the round for all."""
        self._update(leaving=True)

    def publish(self, record: OfAMember) -> None:
        self._session.publish(record)

    def report_imports(self, imports: bytes) -> None:
        self._session.publish_imports(imports)

    def report_exchanges(self, exchanges: bytes) -> None:
        self._session.publish_exchanges(exchanges)

    def _wait_for_etcd(self) -> None:
        self._session.start()
        while self._session.in_place is None and not self._closed:
            self.alarm.wait()

    def _on_news(self) -> None:
        self.alarm.ring()
        self._prober.probe_now()

    def _wait_for_probes(self) -> None:
        """Waits for the first probes, so that the registration says whether this pod can reach the members.

        The operator needs to know that before it interrupts them.
        """
        deadline = time.monotonic() + _PROBE_TIMEOUT
        while not (self._prober.has_tried_the_members or self._closed) and time.monotonic() < deadline:
            self.alarm.wait(0.005)

    def _take_part(self) -> bool:
        """Acknowledges the latest order if it is new. Returns whether that has put this member in a round."""
        order = self._session.round
        if order is None or order.number <= self._registration.round:
            return False
        if order.stop:
            # The round ended without us. If we were its first member, our store has been used.
            self._update(round=order.number, **self._next_stores())
        elif (place := self.place_in(order)) is not None:
            self.round, self._session.is_spare = order, False
            uses_next_store = place == 0 and order.port == self._registration.next_port
            self._update(round=order.number, running=True, **(self._next_stores() if uses_next_store else {}))
            self._prober.note_step()
        else:
            self._session.is_spare = True
            self._update(round=order.number)  # which shows that a member that was set aside is back
        return self._registration.running

    def _info(self, store: Store) -> RendezvousInfo:
        order = self.round
        master = RendezvousStoreInfo(order.host, order.port)
        return RendezvousInfo(store, self.place_in(order) or 0, len(order.members), master)

    def _connect(self) -> TCPStore | None:
        """Connects to the round's store, or returns None if the round ends first.

        A thread does it, because connecting to a frozen member blocks.
        """
        results: list[TCPStore | None] = []
        order, alarm = self.round, self.alarm

        def connect() -> None:
            store = None
            with suppress(DistError, RuntimeError):
                store = TCPStore(order.host, order.port, is_master=False, timeout=_CONNECT_TIMEOUT)
                store.set_timeout(STORE_TIMEOUT)
            results.append(store)
            alarm.ring()

        threading.Thread(target=connect, name="elasticjob-connect", daemon=True).start()
        while not (results or self._closed or self.stop_order()):
            alarm.wait()
        if results == [None] and not (self._closed or self.stop_order()):
            message = f"ConnectionError: cannot reach the first node's store at {order.host}:{order.port}"
            self.report(Outcome(order.number, "failed", traceback=message, cause=causes.PEER))
        return results[0] if results else None

    def _next_stores(self) -> dict[str, Any]:
        """Starts another store, and returns the registration's new `port` and `next_port`.

        Each store listens before its port is published, because a client that connects too early backs off.
        """
        self._stores.append(start_store(self._registration.host))
        return dict(zip(("next_port", "port"), (store.port for store in reversed(self._stores)), strict=False))

    def _update(self, *also: Outcome, **changes: Any) -> None:
        with self._lock:
            if not also and all(getattr(self._registration, name) == value for name, value in changes.items()):
                return
            self._registration = replace(self._registration, **changes)
            if self._registration.port:  # a member does not register until it has a store
                self._session.publish(self._registration, *also)
