"""Stand-ins for PyTorch's `_RendezvousState` and `_NodeDesc`, and the edits that the operator makes.

Both keep whatever attributes they were unpickled with, so an edit preserves fields that a later torch adds.
"""

from collections.abc import Collection
from datetime import datetime

from elasticjob.controller.planning.decision import Edit


class Node:
    """One torchrun agent.

    Callers compare its `id`. It hashes by identity, so that no untrusted field is ever hashed.
    """

    addr: str
    pid: int
    local_id: int

    @property
    def id(self) -> str:
        return f"{self.addr}_{self.pid}_{self.local_id}"


class State:
    """The rendezvous state, which is one etcd value that all of a run's agents share."""

    round: int
    complete: bool
    deadline: datetime | None
    closed: bool
    participants: dict[Node, int]
    wait_list: set[Node]
    redundancy_list: set[Node]  # missing before torch 2.3
    last_heartbeats: dict[Node, datetime]

    @property
    def spares(self) -> set[Node]:
        return vars(self).get("redundancy_list", set())  # type: ignore[no-any-return]


def apply(edit: Edit, state: State) -> bool:
    """Applies the edit to the state in place, and returns whether the state needs to be written."""
    if state.round != edit.round or state.closed:
        return False
    changed = _remove(state, edit.dismiss)
    if state.complete:
        if changed or edit.reopen:
            _open_next_round(state)
            return True
    elif len(state.participants) < edit.min_nodes:
        state.deadline = None
    elif edit.end_last_call and state.deadline and state.deadline.year > 2000:
        # This is in the past on any worker's clock. It keeps the tzinfo, which depends on the workers' torch.
        state.deadline = datetime(2000, 1, 1, tzinfo=state.deadline.tzinfo)
        return True
    return changed


def _remove(state: State, ids: Collection[str]) -> bool:
    removed = False
    for mapping in (state.participants, state.last_heartbeats):
        for node in [node for node in mapping if node.id in ids]:
            del mapping[node]
            removed = True
    for nodes in (state.wait_list, state.spares):
        for node in [node for node in nodes if node.id in ids]:
            nodes.remove(node)
            removed = True
    return removed


def _open_next_round(state: State) -> None:
    # Agents restart their workers only when they see someone waiting. Without this, the survivors of
    # a silent node sit in their collective until it times out.
    state.wait_list.update(state.participants)
    state.participants.clear()
    state.complete = False
    state.deadline = None
    state.round += 1
