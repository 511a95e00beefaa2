"""The restricted unpickler, against PyTorch's own classes and against hostile input."""

import base64
import pickle
import pickletools
import random
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState

from elasticjob.api.spec import MAX_NODES
from elasticjob.controller.launchers.torchrun import codec
from elasticjob.controller.launchers.torchrun.ledger import Ledger
from elasticjob.controller.launchers.torchrun.state import State, apply
from elasticjob.controller.planning.decision import Edit
from elasticjob.controller.planning.view import UnreadableError

A, B, C = (_NodeDesc(f"10.0.0.{i}", 1, 0) for i in range(3))
TORCH = b"ctorch.distributed.elastic.rendezvous.dynamic_rendezvous\n"


def torch_state(nodes=(A, B, C), zone=UTC, **fields):
    state = _RendezvousState()
    state.round, state.complete = 4, True
    state.participants = {node: rank for rank, node in enumerate(nodes)}
    state.last_heartbeats = {node: datetime(2030, 1, 1, tzinfo=zone) for node in nodes}
    vars(state).update(fields)
    return state


def encoded(value, protocol=4):
    return base64.b64encode(value if isinstance(value, bytes) else pickle.dumps(value, protocol)).decode()


def edited(state, edit):
    ours = codec.decode(encoded(state))
    assert apply(edit, ours)
    return pickle.loads(base64.b64decode(codec.encode(ours)))


def test_an_eviction_opens_the_next_round_and_keeps_unknown_fields():
    before = torch_state(future={"of": ("torch", 2**70), "at": [1.5, b"x"]})
    after = edited(before, Edit(round=4, min_nodes=2, dismiss=frozenset({"10.0.0.1_1_0"})))
    assert type(after) is _RendezvousState
    assert vars(after) == vars(before) | {
        "round": 5,
        "complete": False,
        "participants": {},
        "wait_list": {A, C},
        "last_heartbeats": {node: before.last_heartbeats[node] for node in (A, C)},
    }


@pytest.mark.parametrize("zone", [UTC, None])
def test_the_last_call_ends_with_a_datetime_of_the_kind_that_this_torch_uses(zone):
    deadline = datetime(2030, 1, 1, tzinfo=zone)
    state = torch_state(zone=zone, complete=False, deadline=deadline)
    assert edited(state, Edit(4, 2, end_last_call=True)).deadline < deadline


def test_falling_below_the_minimum_cancels_the_last_call():
    state = torch_state(complete=False, deadline=datetime(2030, 1, 1, tzinfo=UTC))
    assert edited(state, Edit(4, 3, frozenset({"10.0.0.0_1_0"}))).deadline is None


@pytest.mark.parametrize("fields", [{"round": 5}, {"closed": True}])
def test_an_edit_lapses_once_the_state_has_moved_on(fields):
    assert not apply(Edit(4, 2, reopen=True), codec.decode(encoded(torch_state(**fields))))


@pytest.mark.parametrize("protocol", [4, 5])
def test_an_old_torchs_state_without_spares_is_read(protocol):
    state = torch_state(zone=None)
    del state.redundancy_list
    assert codec.decode(encoded(state, protocol)).spares == set()


def test_the_largest_job_fits():
    nodes = [_NodeDesc(f"fd00:1234:5678:9abc:def0:1234:5678:{i:x}", 1, 0) for i in range(MAX_NODES)]
    assert len(codec.decode(encoded(torch_state(nodes))).participants) == MAX_NODES


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("", "not a pickled rendezvous"),
        ("not base64!", "not a pickled rendezvous"),
        ("A" * (codec.MAX_BYTES + 4), "larger than the limit"),
        (encoded(b"cos\nsystem\n(S'exit 1'\ntR."), "'os' 'system', which is not allowed"),
        (encoded(TORCH + b"pickle.loads\n."), "not allowed"),
        (encoded({"round": 1}), "does not have the fields"),
        (encoded(torch_state(round="1")), "does not have the fields"),
        (encoded(torch_state(participants={"a": 0})), "does not have the fields"),
        (encoded(torch_state(wait_list=[A])), "does not have the fields"),
        (encoded(b"\x80\x04}N" + b"\x85" * 200_000 + b"Ns."), "nested"),
        (encoded(b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b"."), "not a pickled rendezvous"),
        (encoded(b"\x80\x04Nr\xff\xff\xff\x7f."), "does not have the fields"),
        (encoded(TORCH + b"_RendezvousState\nN}S'closed'\n\x88s\x86b."), "sets attributes"),
    ],
    ids=lambda value: value[:24],
)
def test_hostile_input_is_refused_with_the_reason(value, complaint):
    with pytest.raises(UnreadableError, match=complaint):
        codec.decode(value)
    assert "closed" not in vars(State)


def test_a_damaged_state_is_either_refused_or_usable():
    whole, chance = pickletools.optimize(pickle.dumps(torch_state(wait_list={A}))), random.Random(0)
    usable = 0
    for _ in range(3000):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        with suppress(UnreadableError):
            state, ledger = codec.decode(encoded(bytes(damaged))), Ledger()
            ledger.record(state, 0)
            ledger.view({})
            apply(Edit(state.round, 1, reopen=True), state)
            codec.decode(codec.encode(state))
            usable += 1
    assert 0 < usable < 3000


def test_the_operator_never_imports_torch():
    script = f"""
import sys, elasticjob.controller.main
from elasticjob.controller.launchers.torchrun import codec
codec.encode(codec.decode({encoded(torch_state())!r}))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
