"""One member's standing connection to etcd: it keeps a lease, publishes records and follows the orders.

No call here waits for the network. What has been published is kept, and is published again whenever the
lease or etcd itself turns out to be new, so an outage costs the caller nothing.
"""

import http.client
import itertools
import json
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Activity, Outcome, Progress, Registration, Round, Saved

log = logging.getLogger(__name__)

_FAILURES = (OSError, http.client.HTTPException)
_RETRY_SECONDS = 0.25
_LEASED = (records.MEMBERS, records.ACTIVITY)


@dataclass(frozen=True)
class Endpoint:
    """Where the job's etcd is, and the credentials for it."""

    addresses: Sequence[str]  # tried in turn
    port: int
    server_name: str
    tls: ssl.SSLContext


class _Connection(http.client.HTTPConnection):
    def __init__(self, endpoint: Endpoint, address: str, timeout: float) -> None:
        super().__init__(address, endpoint.port, timeout)
        self._endpoint = endpoint

    def connect(self) -> None:
        super().connect()
        # A watch is silent for hours. Without these, a firewall could forget it and nobody would know.
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 5)):
            self.sock.setsockopt(socket.IPPROTO_TCP, option, value)
        self.sock = self._endpoint.tls.wrap_socket(self.sock, server_hostname=self._endpoint.server_name)

    def open(self, path: str, body: etcd_gateway.Message) -> http.client.HTTPResponse:
        self.request("POST", f"/v3/{path}", json.dumps(body).encode())
        return self.getresponse()

    def call(self, path: str, body: etcd_gateway.Message) -> etcd_gateway.Message:
        return etcd_gateway.parse(self.open(path, body).read())


class EtcdSession:
    """Keeps one member's lease, records and view of the orders up to date, from threads of its own."""

    def __init__(self, endpoint: Endpoint, pod: str, heartbeat_timeout: int, on_change: Callable[[], None]) -> None:
        """Sets up the session. Another thread calls `on_change` when an order or a lookup's result arrives."""
        self.round: Round | None = None
        self.next_round: Round | None = None
        self.members: tuple[str, ...] = ()  # of the latest round that it has seen start
        self.in_place: bool | None = None  # from the job's progress record; None until etcd has answered
        self.framework = ""  # likewise
        self.imports = self.exchanges = b""
        self.is_spare = False  # a spare rereads `in_place` and `imports` until one of them is set
        self._endpoint, self._pod, self._ttl, self._on_change = endpoint, pod, heartbeat_timeout, on_change
        self._interval = max(0.5, heartbeat_timeout / 10)
        self._timeout = max(2.0, heartbeat_timeout / 5)
        self._lease = 0

        self._lock = threading.Lock()
        self._records: dict[str, bytes] = {}
        self._unsent: set[str] = set()
        self._addresses: dict[str, tuple[str, int] | None] = {}
        self._to_locate: list[str] = []
        self._locate_at = 0.0
        self._work = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="elasticjob-heartbeat", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def publish(self, *written: records.OfAMember) -> None:
        """Queues these records to be written in one transaction."""
        keys = {
            Registration: records.MEMBERS + self._pod,
            Outcome: records.OUTCOMES + self._pod,
            Progress: records.PROGRESS,
            Saved: records.SAVED,
            records.Checkpoint: records.CHECKPOINT,
            records.Notice: records.NOTICE,
            Activity: records.ACTIVITY + self._pod,
        }
        self._put({keys[type(record)]: records.encode(record) for record in written})

    def publish_imports(self, imports: bytes) -> None:
        """Queues the script's imports to be written, for nodes that join later. Too large a list is dropped."""
        if len(imports) <= records.MAX_IMPORTS_BYTES:
            self._put({records.IMPORTS: imports})

    def publish_exchanges(self, exchanges: bytes) -> None:
        """Queues the record of the script's collectives while it loaded, for nodes that join later."""
        self._put({records.EXCHANGES: exchanges})

    def locate(self, pods: Sequence[str]) -> Mapping[str, tuple[str, int] | None]:
        """Returns the known probe addresses by pod, with None for a pod that has no registration.

        Missing ones among `pods` are looked up in the background. A pod's address never changes, so that is rare.
        """
        self._to_locate = [pod for pod in pods if pod not in self._addresses]
        if self._to_locate and time.monotonic() >= self._locate_at:
            self._work.set()
        return self._addresses

    def close(self) -> None:
        """Writes the queued records and revokes the lease, if etcd is reachable."""
        self._closing = True
        self._work.set()
        if self._thread.is_alive():
            self._thread.join(3 * self._timeout)

    def _put(self, values: Mapping[str, bytes]) -> None:
        with self._lock:
            if changed := {key: value for key, value in values.items() if self._records.get(key) != value}:
                self._records |= changed
                self._unsent |= changed.keys()
                self._work.set()

    def _run(self) -> None:
        complained_at = -float("inf")
        for address in itertools.cycle(self._endpoint.addresses):
            try:
                with (
                    closing(_Connection(self._endpoint, address, self._timeout)) as calls,
                    closing(_Connection(self._endpoint, address, self._timeout)) as stream,
                ):
                    self._serve(calls, stream)
            except _FAILURES as error:
                if time.monotonic() - complained_at > 60:
                    complained_at = time.monotonic()
                    log.warning("Cannot use etcd at %s, and will keep trying: %r", address, error)
            if self._closing:
                return
            time.sleep(_RETRY_SECONDS)

    def _serve(self, calls: _Connection, stream: _Connection) -> None:
        """Sends records and heartbeats until the session closes or anything fails. The caller then reconnects."""
        if not (self._lease and self._renew(calls)):
            self._lease = int(calls.call("lease/grant", {"TTL": self._ttl})["ID"])
        renew_at = time.monotonic() + self._interval
        with self._lock:
            self._unsent = set(self._records)

        listing = calls.call("kv/range", etcd_gateway.select(records.ROUND, and_below=True))
        self._take([etcd_gateway.Entry(records.NEXT_ROUND, None, 0), *etcd_gateway.listed(listing)])
        if self.in_place is None:
            self._learn_of_the_script(calls)
        changes = stream.open("watch", etcd_gateway.watch_after(records.ROUND, listing, and_below=True))
        watch_socket, watch_ended = stream.sock, threading.Event()
        watch_socket.settimeout(None)
        watcher = threading.Thread(
            target=self._watch, args=(changes, watch_ended), name="elasticjob-watch", daemon=True
        )
        watcher.start()
        try:
            while not watch_ended.is_set():
                self._work.clear()
                last = self._closing
                self._send(calls)
                if last:
                    calls.call("lease/revoke", {"ID": str(self._lease)})
                    return
                self._look_up(calls)
                if time.monotonic() >= renew_at:
                    renew_at = time.monotonic() + self._interval
                    if not self._renew(calls):
                        return
                    if self.is_spare and not (self.in_place or self.imports):
                        self._learn_of_the_script(calls)
                self._work.wait(renew_at - time.monotonic())
        finally:
            with suppress(OSError):
                socket.socket.shutdown(watch_socket, socket.SHUT_RDWR)  # beneath TLS, which the watcher is inside
            watcher.join()

    def _learn_of_the_script(self, calls: _Connection) -> None:
        keys = records.IMPORTS, records.EXCHANGES, records.PROGRESS
        answer = calls.call("kv/txn", {"success": list(map(etcd_gateway.get, keys))})
        found = {entry.key: entry.value or b"" for entry in etcd_gateway.found(answer)}
        progress = _decoded(Progress, found.get(records.PROGRESS))
        self.framework, self.exchanges = progress.framework if progress else "", found.get(records.EXCHANGES, b"")
        self.imports = found.get(records.IMPORTS, b"")
        # A framework's first step may need all ranks to have loaded together, each as itself.
        self.in_place = progress is not None and progress.in_place and bool(progress.steps or not progress.framework)
        self._on_change()

    def _renew(self, calls: _Connection) -> bool:
        """Renews the lease. Returns False if it has expired, which etcd shows by a missing TTL and not by an error."""
        return "TTL" in calls.call("lease/keepalive", {"ID": str(self._lease)})

    def _send(self, calls: _Connection) -> None:
        with self._lock:
            unsent, self._unsent = {key: self._records[key] for key in self._unsent}, set()
        puts = [etcd_gateway.put(k, v, self._lease if k.startswith(_LEASED) else 0) for k, v in unsent.items()]
        if puts:
            calls.call("kv/txn", {"success": puts})

    def _look_up(self, calls: _Connection) -> None:
        """Reads the registrations that `locate` lacks. It makes no more requests than the heartbeats do."""
        pods = [pod for pod in self._to_locate if pod not in self._addresses]
        if not pods or time.monotonic() < self._locate_at:
            return
        self._locate_at = time.monotonic() + self._interval
        answer = calls.call("kv/txn", {"success": [etcd_gateway.get(records.MEMBERS + pod) for pod in pods]})
        addresses: dict[str, tuple[str, int] | None] = dict.fromkeys(pods)
        for entry in etcd_gateway.found(answer):
            with suppress(records.FormatError):
                peer = records.decode(Registration, entry.value or b"")
                addresses[entry.key.removeprefix(records.MEMBERS)] = peer.host, peer.probe_port
        self._addresses = self._addresses | addresses
        self._on_change()

    def _watch(self, changes: http.client.HTTPResponse, ended: threading.Event) -> None:
        try:
            with suppress(*_FAILURES):
                while line := changes.readline(etcd_gateway.MAX_MESSAGE):
                    self._take(etcd_gateway.changed(etcd_gateway.parse(line)))
        finally:
            ended.set()
            self._work.set()

    def _take(self, entries: list[etcd_gateway.Entry]) -> None:
        """Updates `round` and `next_round` from the latest of these etcd entries."""
        latest = {entry.key: entry.value for entry in entries}
        if order := _decoded(Round, latest.get(records.ROUND)):
            self._take_order(order)
        if records.NEXT_ROUND in latest:
            self.next_round = _decoded(Round, latest[records.NEXT_ROUND])
        if latest:
            self._on_change()

    def _take_order(self, new: Round) -> None:
        """Accepts an order, unless it is for an earlier round or would start the current one again."""
        old = self.round
        if old is None or new.number > old.number or (new.number == old.number and new.stop):
            if new.members:
                self.members, self._locate_at = tuple(pod for pod, _, _ in new.members), 0.0
                self._addresses = {
                    pod: found for pod, found in self._addresses.items() if found and pod in self.members
                }
            self.round = new


def _decoded(kind: type[records.Record], value: bytes | None) -> records.Record | None:
    try:
        return None if value is None else records.decode(kind, value)
    except records.FormatError as error:
        log.warning("Ignoring the %s in etcd, which %s", kind.__name__.lower(), error)
        return None
