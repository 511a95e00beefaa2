import json
import random
from contextlib import suppress

import pytest

from elasticjob.api.spec import MAX_NODES
from elasticjob.protocol import records
from elasticjob.protocol.records import FormatError, Outcome, Progress, Registration, Round
from tests.support.scene import make_job

# Running jobs keep the agent that they started with, so these very bytes must always be understood.
VERSION_1 = {
    b'{"version":1,"host":"10.0.0.1","port":4,"procs":8,"role":"r","round":2,"running":true,"finishing":true,'
    b'"leaving":true}': Registration("10.0.0.1", 4, 8, "r", 2, True, True, True),
    b'{"version":1,"round":2,"result":"failed","rank":0,"exit_code":1,"traceback":"t"}': Outcome(
        2, "failed", 0, 1, "t"
    ),
    b'{"version":1,"number":2,"stop":"drain","grace":90}': Round(2, "drain", 90),
    b'{"version":1,"number":3,"members":[["w-","7 2",8,"r"],["","x",1,"r"]],"host":"h","port":4,"cause":"c",'
    b'"restarts":1,"max_restarts":6,"steps":7}': Round(
        3, None, 0, (("w-7", 8, "r"), ("w-2", 8, "r"), ("x", 1, "r")), "h", 4, "c", 1, 6, 7
    ),
    b'{"version":1,"round":2,"steps":9}': Progress(2, 9),
    b'{"version":1,"round":2,"steps":9,"in_place":true,"total":20,"lost":1,"stall_ms":80}': Progress(
        2, 9, True, 20, 1, 80
    ),
    b'{"version":1,"round":2,"result":"failed","cause":"peer"}': Outcome(2, "failed", cause="peer"),
}


@pytest.mark.parametrize(("data", "record"), VERSION_1.items())
def test_version_1_is_read_and_written_unchanged(data, record):
    assert records.decode(type(record), data) == record
    assert records.encode(record) == data
    assert records.decode(type(record), data[:-1] + b',"added_later":[1]}') == record


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\xff", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "version 1"),
        (b'{"version":2,"number":1}', "version 1"),
        (b'{"version":1}', "number"),
        (b'{"version":1,"number":true}', "number"),
        (b'{"version":1,"number":-1}', "number"),
        (b'{"version":1,"number":1,"stop":"explode"}', "stop"),
        (b'{"version":1,"number":1,"members":[["w",1]]}', "members"),
        (b'{"version":1,"number":1,"members":[["","w",true,"r"]]}', "members"),
        (b'{"version":1,"number":1,"members":["abcd"]}', "members"),
        (b'{"version":1,"number":1,"members":[["w","' + b" " * 20_000 + b'",1,"r"]]}', "members"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_record_is_refused_by_field(data, complaint):
    with pytest.raises(FormatError, match=complaint):
        records.decode(Round, data)


def test_any_value_in_any_field_is_refused_or_survives_a_round_trip():
    chance, accepted = random.Random(0), 0
    oddities = [None, True, -1, 0, 1.5, 2**80, "", "drain", "x" * 9999, [], [[]], [["w", 1, "r"]], {}, {"a": 1}]
    for _ in range(2000):
        data, record = chance.choice(list(VERSION_1.items()))
        values = json.loads(data)
        values[chance.choice(list(values))] = chance.choice(oddities)
        with suppress(FormatError):
            decoded = records.decode(type(record), json.dumps(values).encode())
            assert records.decode(type(record), records.encode(decoded)) == decoded
            accepted += 1
    assert 0 < accepted < 1000


def test_a_member_takes_under_160_bytes_of_the_round_even_with_the_longest_name():
    job = make_job(name="x" * 63)
    members = tuple((job.child_name(f"worker-{10**6 + n}"), 8, "default") for n in range(MAX_NODES))
    assert len(records.encode(Round(1, members=members))) < 160 * MAX_NODES


@pytest.mark.parametrize("names", ["a", [1], ["a"] * 17, [["a"]]])
def test_a_list_of_names_is_bounded_and_holds_only_text(names):
    fields = {"version": 1, "host": "h", "port": 1, "procs": 1}
    assert records.decode(Registration, json.dumps(fields | {"unreachable": ["a"] * 16})).unreachable == ("a",) * 16
    with pytest.raises(FormatError, match="unreachable"):
        records.decode(Registration, json.dumps(fields | {"unreachable": names}))
