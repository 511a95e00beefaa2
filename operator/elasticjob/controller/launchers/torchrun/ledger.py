"""Builds a `TorchrunView` from successive reads of torchrun's state.

A heartbeat is a timestamp by the worker's clock. Only the fact that it changed is used.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from elasticjob.controller.launchers.torchrun.state import Node, State
from elasticjob.controller.planning.view import Member, MemberState, TorchrunView

# After a longer gap between reads, a missing heartbeat says nothing about a member.
_MAX_GAP = 3.0


@dataclass
class _Entry:
    address: str
    state: MemberState
    state_since: float
    heartbeat: datetime | None
    heard_at: float
    pod: str | None = None  # remembered, because a pod can be gone before its member is


class Ledger:
    """The latest state, with the times at which each member changed. It is given the time, and does no I/O."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._outline: object = None  # the state without its heartbeats
        self._entries: dict[str, _Entry] = {}
        self._pods_heard_at: dict[str, float] = {}
        self._dismissed_pods: set[str] = set()
        self._read_at = self._healthy_since = self._changed_at = -float("inf")
        self._closed_since: float | None = None

    def record(self, state: State | None, now: float) -> None:
        """Records one read of the state."""
        if now - self._read_at > _MAX_GAP:
            self._healthy_since = self._changed_at = now
        self._note_whose_heartbeats()
        self._state, self._read_at = state, now
        if state is None or not state.closed:
            self._closed_since = None
        elif self._closed_since is None:
            self._closed_since = now

        heartbeats = {node.id: beat for node, beat in state.last_heartbeats.items()} if state else {}
        previous, self._entries = self._entries, {}
        for node, member_state in _member_states(state):
            entry = previous.get(node.id) or _Entry(node.addr, member_state, now, None, now)
            if entry.state is not member_state:
                entry.state, entry.state_since = member_state, now
            if entry.heartbeat != heartbeats.get(node.id):
                entry.heartbeat, entry.heard_at = heartbeats.get(node.id), now
            self._entries[node.id] = entry
        outline = state and (state.round, state.complete, {id_: e.state for id_, e in self._entries.items()})
        if outline != self._outline:
            self._outline, self._changed_at = outline, now

    def is_steady(self, since: float, quiet_seconds: float) -> bool:
        """Whether a round has run unchanged since `since`, with no member waiting, or silent for `quiet_seconds`."""
        running = self._state is not None and self._state.complete and not self._state.closed
        unsettled = (
            e.state is MemberState.WAITING or self._since(e.heard_at) >= quiet_seconds for e in self._entries.values()
        )
        return running and self._changed_at <= since and not any(unsettled)

    def until_silent_for(self, seconds: float) -> float:
        """Returns the time from the latest read until the next member will have been silent for `seconds`."""
        remaining = (seconds - self._since(entry.heard_at) for entry in self._entries.values())
        return min((left for left in remaining if left > 0), default=float("inf"))

    def record_outage(self) -> None:
        self._read_at, self._changed_at = -float("inf"), float("inf")

    def record_dismissal(self, ids: Collection[str]) -> None:
        """Remembers the pods that the operator has removed from the state, to recognise them if they rejoin."""
        self._dismissed_pods.update(e.pod for id_, e in self._entries.items() if id_ in ids and e.pod)

    def view(self, pods_by_address: Mapping[str, str]) -> TorchrunView:
        for entry in self._entries.values():
            entry.pod = pods_by_address.get(entry.address, entry.pod)
        self._note_whose_heartbeats()
        known = {*pods_by_address.values(), *(entry.pod for entry in self._entries.values())}
        self._pods_heard_at = {pod: at for pod, at in self._pods_heard_at.items() if pod in known}
        self._dismissed_pods &= known

        state = self._state
        return TorchrunView(
            healthy_for=self._since(self._healthy_since),
            joined=frozenset(entry.pod for entry in self._entries.values() if entry.pod),
            members=tuple(
                Member(
                    id=id_,
                    pod=entry.pod,
                    state=entry.state,
                    in_state_for=self._since(entry.state_since),
                    silent_for=self._since(entry.heard_at),
                    returned=entry.pod in self._dismissed_pods,
                )
                for id_, entry in self._entries.items()
            ),
            round=state.round if state else 0,
            formed=bool(state and state.complete),
            ranks=_ranks(state) if state and state.complete else (),
            closed_for=None if self._closed_since is None else self._since(self._closed_since),
            unknown_silence=self._since(self._healthy_since),
            silences={pod: self._since(at) for pod, at in self._pods_heard_at.items()},
        )

    def _note_whose_heartbeats(self) -> None:
        """Keeps each heartbeat's time by pod, because a member leaves the state between two rounds."""
        for entry in self._entries.values():
            if entry.pod:
                self._pods_heard_at[entry.pod] = max(entry.heard_at, self._pods_heard_at.get(entry.pod, 0.0))

    def _since(self, moment: float) -> float:
        return self._read_at - max(moment, self._healthy_since)


def _member_states(state: State | None) -> list[tuple[Node, MemberState]]:
    if state is None:
        return []
    return [
        *((node, MemberState.SPARE) for node in state.spares),
        *((node, MemberState.WAITING) for node in state.wait_list),
        *((node, MemberState.IN_ROUND) for node in state.participants),
    ]


def _ranks(state: State) -> tuple[str, ...]:
    by_rank = {rank: node.id for node, rank in state.participants.items()}
    if sorted(by_rank) != list(range(len(state.participants))):
        return ()
    return tuple(by_rank[rank] for rank in sorted(by_rank))
