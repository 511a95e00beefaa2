import pytest

from elasticjob.protocol.records import Place
from elasticjob.protocol.stacks import Frame, Stack, from_json, odd_ones, place_of, to_json

TORCH = "/opt/conda/lib/python3.11/site-packages/torch"
LOOP = Frame("/app/train.py", 30, "train")
METER = Frame("/elasticjob/lib/elasticjob/agent/in_worker/meter.py", 1, "wait")
LOADING = (Frame(f"{TORCH}/utils/data/dataloader.py", 9, "_get_data"), LOOP)
FETCHING = Stack(0, 8, (Frame("/app/data.py", 5, "__getitem__"), Frame(f"{TORCH}/fetch.py", 1, "fetch")))


@pytest.mark.parametrize(
    ("stack", "doing", "where"),
    [
        (Stack(0, 1, (LOOP,)), "stuck", "/app/train.py:30 in train"),
        (Stack(0, 1, is_frozen=True), "frozen", ""),
        (
            Stack(0, 1, (METER, Frame(f"{TORCH}/distributed/c10d.py", 2, "barrier"), LOOP)),
            "waiting",
            "/app/train.py:30 in train (inside barrier, distributed/c10d.py)",
        ),
        (
            Stack(0, 1, LOADING, loaders=(FETCHING,)),
            "stuck",
            "/app/data.py:5 in __getitem__, in a DataLoader's process",
        ),
        (Stack(0, 1, (LOOP,), loaders=(FETCHING,)), "stuck", "/app/train.py:30 in train"),
    ],
)
def test_a_place_is_the_innermost_line_of_the_users_code(stack, doing, where):
    assert place_of(stack) == Place(0, doing, 0, where)
    assert from_json(to_json([stack]).encode()) == [stack]


@pytest.mark.parametrize(
    ("ranks", "odd"),
    [
        ("waiting 5 a, stuck 4 b, waiting 5 a", [1]),
        ("waiting 5 a, stuck 4 b, frozen 0 -", [2]),
        ("stuck 5 a, stuck 5 a, waiting 5 b", [0, 1]),
        ("stuck 5 item, stuck 4 read", [1]),  # as on GPUs
        ("stuck 5 item, waiting 6 a, stuck 4 read", [2]),
        ("waiting 5 a, waiting 4 b", [1]),
        ("stuck 5 a, stuck 5 b, stuck 5 a", [1]),
        ("stuck 5 a, stuck 5 b", []),
        ("waiting 5 a, waiting 5 a", []),
        ("stuck 5 a", []),
    ],
)
def test_the_odd_one_is_frozen_or_elsewhere_or_behind(ranks, odd):
    rows = map(str.split, ranks.split(", "))
    places = [Place(rank, doing, int(count), where) for rank, (doing, count, where) in enumerate(rows)]
    assert [place.rank for place in odd_ones(places)] == odd
