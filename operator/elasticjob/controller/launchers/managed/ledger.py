"""Builds a `ManagedView` from the events of the watch on etcd."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from elasticjob.api.terms import Reason
from elasticjob.controller.planning.view import ManagedView, Outage, Suspicion
from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Activity, Checkpoint, Notice, Outcome, Progress, Registration, Round, Saved

# After an outage, or in a new etcd, members need this long to find it again and register.
RECONNECT_SECONDS = 5
MAX_KEYS = 10_000
_MAX_REPORT = 16 * 1024
_MAX_KEY = 100
_LEAST_PROBE_SILENCE = 0.25  # a peer had been silent for longer than this when it was reported


@dataclass
class _Loss:
    reported_at: float
    peer_heard_at: float | None = None  # when the peer first proved to be alive after that


@dataclass
class _KnownMember:
    registration: Registration
    lease: int
    since: float  # when it last started or stopped running, or else registered
    heard_at: float  # the latest time at which it is known to have been alive
    losses: dict[str, _Loss]  # by each peer that it can't reach
    expired_at: float | None = None


class Ledger:
    """The latest records of one etcd, with the times at which they changed. It is given the time, and does no I/O."""

    def __init__(self, heartbeat_timeout: float) -> None:
        self._timeout = heartbeat_timeout
        self._healthy_since = self._answered_at = -float("inf")
        self.peers_silent_for = 0.0  # seconds since the latest heartbeat of any member that still has its lease
        self.reset([], 0)

    def reset(self, entries: Iterable[etcd_gateway.Entry], now: float) -> None:
        """Replaces all records with those of a full listing."""
        self._members: dict[str, _KnownMember] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._activities: dict[str, Activity] = {}
        self._round: Round | None = None
        self._next_round: Round | None = None
        self.progress: Progress | None = None
        self._saved: Saved | None = None
        self._checkpoint: Checkpoint | None = None
        self._notice: Notice | None = None
        self._bad_records: dict[str, str] = {}
        self.round_revision = 0
        self._healthy_since = self._answered_at = self._moved_at = self._reported_at = self.stepped_at = now
        self.apply(sorted(entries, key=lambda entry: entry.revision), now)
        for member in self._members.values():
            member.heard_at = -float("inf")  # a listing does not say when its records were written

    def answered(self, now: float) -> None:
        """Notes that etcd has answered. A gap restarts its healthy time, as it may have let live leases expire."""
        if now - self._answered_at > self._longest_gap:
            self._healthy_since = now
        self._answered_at = now

    def apply(self, entries: Iterable[etcd_gateway.Entry], now: float) -> None:
        """Applies changed keys. A key that can't be parsed is remembered as bad until it changes again."""
        for entry in entries:
            key = entry.key[:_MAX_KEY]
            self._bad_records.pop(key, None)
            try:
                self._apply(entry, now)
            except records.FormatError as error:
                if key == records.ROUND or not self._is_overfull:
                    self._bad_records[key] = f"{key!r} {error}"

    def live_leases(self, but: Collection[str]) -> list[int]:
        """Returns the unexpired leases of all members, except those whose keys are in `but`."""
        return [member.lease for pod, member in self._live_members().items() if records.MEMBERS + pod not in but]

    def suspected_leases(self) -> dict[str, int]:
        """Returns the leases of the pods that a peer can't reach, by pod. Their renewal shows who is alive."""
        live = self._live_members()
        return {peer: live[peer].lease for member in live.values() for peer in member.losses if peer in live}

    def heard(self, pod: str, moment: float) -> None:
        """Notes that the pod's lease was renewed at that moment, or later."""
        if member := self._members.get(pod):
            member.heard_at = max(member.heard_at, moment)

    @property
    def silences_are_growing(self) -> bool:
        """Whether some member's time without a heartbeat is growing, so that the view changes with time alone."""
        now = self._answered_at
        recent = (s for s in self._members.values() if s.expired_at is not None and not self._expired_long_ago(s, now))
        return (
            now - self._healthy_since < RECONNECT_SECONDS + 2 * self._timeout + 15
            or any(recent)
            or any(member.losses for member in self._live_members().values())
        )

    def view(self, now: float) -> ManagedView | Outage:
        if garbage := self._bad_records.get(records.ROUND):
            return Outage(Reason.STATE_UNREADABLE, garbage)
        if self._is_overfull:
            return Outage(Reason.STATE_UNREADABLE, "etcd has more records than the limit")
        # Stop the clock while etcd is late to answer, so that its delay makes no member look silent.
        true_now, now = now, min(now, self._answered_at + self._longest_gap)
        healthy_for = now - self._healthy_since
        longest_silence = max(0.0, healthy_for - RECONNECT_SECONDS)
        live = self._live_members()

        def silence(member: _KnownMember) -> float:
            known = self.peers_silent_for if member.expired_at is None else self._timeout + now - member.expired_at
            return min(known, longest_silence)

        return ManagedView(
            healthy_for=healthy_for,
            joined=frozenset(live),
            silences={pod: silence(member) for pod, member in self._members.items()},
            unknown_silence=longest_silence,
            order=self._round,
            next_order=self._next_round,
            registrations={pod: member.registration for pod, member in live.items()},
            unchanged_for={pod: now - member.since for pod, member in live.items()},
            expired={pod: member.registration for pod, member in self._members.items() if pod not in live},
            outcomes=dict(self._outcomes),
            reported_for=now - self._reported_at,
            progress=self.progress,
            saved=self._saved,
            checkpoint=self._checkpoint,
            notice=self._notice,
            activities=dict(self._activities),
            stepped_for=max(0.0, true_now - self.stepped_at),
            still_for=min(healthy_for, now - self._moved_at),
            suspicions=tuple(_suspicions(live, now)),
            bad_records={key.rpartition("/")[2]: problem for key, problem in self._bad_records.items()},
        )

    def _live_members(self) -> dict[str, _KnownMember]:
        return {pod: member for pod, member in self._members.items() if member.expired_at is None}

    @property
    def _is_overfull(self) -> bool:
        return len(self._members) + len(self._outcomes) + len(self._bad_records) > MAX_KEYS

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
                self._members = {
                    pod: member for pod, member in self._members.items() if not self._expired_long_ago(member, now)
                }
            return
        if key == records.NEXT_ROUND:
            self._next_round = None
            with suppress(records.FormatError):  # it is then written again when it is needed
                self._next_round = records.decode(Round, value or b"")
            return
        if key.startswith(records.ACTIVITY):
            self._apply_activity(key[len(records.ACTIVITY) : _MAX_KEY], value)
            return
        if value is not None and (self._is_overfull or len(value) > _MAX_REPORT or len(key) > _MAX_KEY):
            raise records.FormatError("is larger than the limit")

        pod = key.rpartition("/")[2]
        if key == records.PROGRESS and value is not None:
            self.progress, self._moved_at, self.stepped_at = records.decode(Progress, value), now, now
        elif key == records.SAVED and value is not None:
            self._saved = records.decode(Saved, value)
        elif key == records.CHECKPOINT and value is not None:
            new, old = records.decode(Checkpoint, value), self._checkpoint
            self._checkpoint = old if old and old.round > new.round else new  # a node that leaves may be late
        elif key == records.NOTICE and value is not None:
            self._notice = records.decode(Notice, value)
        elif key.startswith(records.MEMBERS):
            self._apply_member(pod, entry, now)
        elif key.startswith(records.OUTCOMES):
            self._outcomes.pop(pod, None)  # they stay in the order of their arrival
            if value is not None:
                self._outcomes[pod], self._reported_at = records.decode(Outcome, value), now

    def _apply_activity(self, pod: str, value: bytes | None) -> None:
        """Stores a pod's activity record. It is only informational, so a bad one is ignored and drops no member."""
        self._activities.pop(pod, None)
        if value is not None and len(value) <= _MAX_REPORT and len(self._activities) < records.MAX_MEMBERS:
            with suppress(records.FormatError):
                self._activities[pod] = records.decode(Activity, value)

    def _apply_member(self, pod: str, entry: etcd_gateway.Entry, now: float) -> None:
        old = self._members.get(pod)
        if entry.value is not None:
            registration = records.decode(Registration, entry.value)
            since = old.since if old and old.registration.running == registration.running else now
            known = old.losses if old else {}
            losses = {peer: known.get(peer, _Loss(now)) for peer in registration.unreachable}
            self._members[pod] = _KnownMember(registration, entry.lease, since, now, losses)
        elif old:
            old.expired_at = now

    def _expired_long_ago(self, member: _KnownMember, now: float) -> bool:
        return member.expired_at is not None and now - member.expired_at > 2 * self._timeout + 60


def _suspicions(live: Mapping[str, _KnownMember], now: float) -> Iterator[Suspicion]:
    for pod, member in live.items():
        for peer, loss in member.losses.items():
            is_heard = peer in live and live[peer].heard_at > loss.reported_at - _LEAST_PROBE_SILENCE
            loss.peer_heard_at = (loss.peer_heard_at or now) if is_heard else None
            broken_for = None if loss.peer_heard_at is None else now - loss.peer_heard_at
            yield Suspicion(pod, peer, now - loss.reported_at, broken_for)
