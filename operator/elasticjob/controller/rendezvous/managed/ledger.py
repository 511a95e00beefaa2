"""Turns what a watch delivers into a view."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from elasticjob.controller.rendezvous.view import UNREADABLE, Member, Orders, Outage, Standing, View
from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Outcome, Progress, Registration, Round

# After an outage, or in a new etcd, members need this long to find it again and register.
RECONNECT_SECONDS = 5
MAX_KEYS = 10_000
_MAX_REPORT = 16 * 1024
_MAX_KEY = 100


@dataclass
class _Seat:
    registration: Registration
    lease: int
    since: float  # in this standing
    expired_at: float | None = None


class Ledger:
    def __init__(self, heartbeat_timeout: float) -> None:
        self._timeout = heartbeat_timeout
        self._healthy_since = self._answered_at = -float("inf")
        self.peers_silent_for = 0.0  # of the freshest member that still has its lease
        self.reset([], 0)

    def reset(self, entries: Iterable[etcd_gateway.Entry], now: float) -> None:
        """Start from a full listing."""
        self._seats: dict[str, _Seat] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._round: Round | None = None
        self.progress: Progress | None = None
        self._complaints: dict[str, str] = {}
        self.round_revision = 0
        self._healthy_since = self._answered_at = self._moved_at = self._reported_at = now
        self.apply(sorted(entries, key=lambda entry: entry.revision), now)

    def answered(self, now: float) -> None:
        """An etcd that stalled may have let good leases expire, so its health starts anew."""
        if now - self._answered_at > self._longest_gap:
            self._healthy_since = now
        self._answered_at = now

    def apply(self, entries: Iterable[etcd_gateway.Entry], now: float) -> None:
        for entry in entries:
            key = entry.key[:_MAX_KEY]
            self._complaints.pop(key, None)
            try:
                self._apply(entry, now)
            except records.FormatError as error:
                if len(self._complaints) < MAX_KEYS:
                    self._complaints[key] = f"{key!r} {error}"

    def live_leases(self, but: Collection[str]) -> list[int]:
        """Of all members but those with the given keys."""
        live = ((pod, seat) for pod, seat in self._seats.items() if seat.expired_at is None)
        return [seat.lease for pod, seat in live if records.MEMBERS + pod not in but]

    @property
    def in_doubt(self) -> bool:
        """Whether somebody's silence is growing, so that the view changes with time alone."""
        now = self._answered_at
        recent = (s for s in self._seats.values() if s.expired_at is not None and not self._is_history(s, now))
        return now - self._healthy_since < RECONNECT_SECONDS + 2 * self._timeout + 15 or any(recent)

    def view(self, now: float) -> View | Outage:
        if self._complaints:
            return Outage(UNREADABLE, min(self._complaints.values()))
        # Time stands still while etcd is late with its answer.
        now = min(now, self._answered_at + self._longest_gap)
        healthy_for = now - self._healthy_since
        longest_silence = max(0.0, healthy_for - RECONNECT_SECONDS)
        live = {pod: seat for pod, seat in self._seats.items() if seat.expired_at is None}

        def silence(seat: _Seat) -> float:
            known = self.peers_silent_for if seat.expired_at is None else self._timeout + now - seat.expired_at
            return min(known, longest_silence)

        return View(
            healthy_for=healthy_for,
            members=tuple(
                Member(pod, pod, Standing.IN_ROUND if s.registration.running else Standing.WAITING, now - s.since)
                for pod, s in live.items()
            ),
            silences={pod: silence(seat) for pod, seat in self._seats.items()},
            unknown_silence=longest_silence,
            orders=Orders(
                round=self._round,
                registrations={pod: seat.registration for pod, seat in live.items()},
                expired={pod: seat.registration for pod, seat in self._seats.items() if pod not in live},
                outcomes=dict(self._outcomes),
                reported_for=now - self._reported_at,
                progress=self.progress,
                still_for=min(healthy_for, now - self._moved_at),
            ),
        )

    @property
    def _longest_gap(self) -> float:
        return max(2.0, self._timeout / 2)

    def _apply(self, entry: etcd_gateway.Entry, now: float) -> None:
        key, value = entry.key, entry.value
        if key == records.ROUND:
            self.round_revision = 0 if value is None else entry.revision
            self._round = None if value is None else records.decode(Round, value)
            self._moved_at = now
            if self._round and self._round.stop is None:
                self._seats = {pod: seat for pod, seat in self._seats.items() if not self._is_history(seat, now)}
            return
        too_many = len(self._seats) + len(self._outcomes) > MAX_KEYS
        if value is not None and (too_many or len(value) > _MAX_REPORT or len(key) > _MAX_KEY):
            raise records.FormatError("is larger, or one of more records, than a job can need")

        pod = key.rpartition("/")[2]
        if key == records.PROGRESS and value is not None:
            self.progress, self._moved_at = records.decode(Progress, value), now
        elif key.startswith(records.MEMBERS):
            self._seat(pod, entry, now)
        elif key.startswith(records.OUTCOMES):
            self._outcomes.pop(pod, None)  # they stay in the order of their arrival
            if value is not None:
                self._outcomes[pod], self._reported_at = records.decode(Outcome, value), now

    def _seat(self, pod: str, entry: etcd_gateway.Entry, now: float) -> None:
        old = self._seats.get(pod)
        if entry.value is not None:
            registration = records.decode(Registration, entry.value)
            since = old.since if old and old.registration.running == registration.running else now
            self._seats[pod] = _Seat(registration, entry.lease, since)
        elif old:
            old.expired_at = now

    def _is_history(self, seat: _Seat, now: float) -> bool:
        return seat.expired_at is not None and now - seat.expired_at > 2 * self._timeout + 60
