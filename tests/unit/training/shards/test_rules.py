"""Who copies which piece, which version a round goes on from, and which blocks a rank reads."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest
import torch

from elasticjob.training.model_state import pieces
from elasticjob.training.model_state.pieces import COMMON, Builder, Version
from elasticjob.training.shards import layout, survey
from elasticjob.training.shards.lag import Lag
from elasticjob.training.shards.layout import RankLayout
from elasticjob.training.shards.store import Inventory


def members(shards, machines, nodes=None):
    return list(map(RankLayout, shards, machines, nodes or machines))


@pytest.mark.parametrize(
    ("ranks", "copiers"),
    [
        pytest.param(members("abc", "xyz"), {0: 1, 1: 2, 2: 0}, id="a ring"),
        pytest.param(members("abcd", "xxyy"), {0: 2, 1: 3, 2: 0, 3: 1}, id="past its own machine"),
        pytest.param(members("abcd", "xyxy", "pqrs"), {0: 1, 2: 3, 1: 0, 3: 2}, id="two nodes on each machine"),
        pytest.param(members("abab", "xxyy"), {}, id="replicas on two machines"),
        pytest.param(members("abab", "xyxy"), {0: 1, 1: 0}, id="replicas on one"),
        pytest.param(members("abcd", "xxxx", "ppqq"), {0: 2, 1: 3, 2: 0, 3: 1}, id="one machine"),
        pytest.param(members("ab", "xx"), {0: 1, 1: 0}, id="one node"),
        pytest.param(members("a", "x"), {}, id="one rank"),
    ],
)
def test_who_copies_which_piece(ranks, copiers):
    assert layout.copiers(ranks) == copiers


@pytest.mark.parametrize("seed", range(50))
def test_no_piece_is_lost_with_one_machine_and_no_rank_copies_more_than_it_must(seed):
    chance = random.Random(seed)
    machines = ["x", "y", *chance.choices("xyz"[: chance.randint(1, 3)], k=chance.randint(0, 10))]
    ranks = members([str(rank % chance.choice([3, 99])) for rank in range(len(machines))], machines)
    numbers, copiers = layout.piece_numbers(ranks), layout.copiers(ranks)
    for lost in set(machines):
        kept = {number for number, machine in zip(numbers, machines, strict=True) if machine != lost}
        assert kept | {number for number, rank in copiers.items() if machines[rank] != lost} == set(numbers)
    if 2 * max(Counter(machines).values()) <= len(machines):
        assert len(set(copiers.values())) == len(copiers)


COPIED, LAST, LATER_ROUND = (Version(r, step, "", (COMMON, 0, 1)) for r, step in [(1, 10), (1, 17), (2, 10)])
ALL, FIRST, SECOND = {COMMON, 0, 1}, {COMMON, 0}, {COMMON, 1}


@pytest.mark.parametrize(
    ("inventories", "newest", "asks_outsiders"),
    [
        pytest.param([Inventory({COPIED: ALL, LAST: FIRST}), Inventory({LAST: SECOND})], LAST, False, id="a growth"),
        pytest.param([Inventory({COPIED: ALL, LAST: FIRST})], COPIED, False, id="a loss"),
        pytest.param([Inventory({COPIED: ALL, LAST: FIRST}, planned=LAST)], COPIED, True, id="a shrink"),
        pytest.param([Inventory({COPIED: FIRST, LAST: FIRST})], None, True, id="a loss of both holders"),
        pytest.param([Inventory({LAST: ALL}), Inventory({LATER_ROUND: ALL})], LATER_ROUND, False, id="old history"),
    ],
)
def test_which_version_a_round_goes_on_from(inventories, newest, asks_outsiders):
    assert next(iter(survey.whole_versions(inventories)), None) == newest
    assert survey.needs_outsiders(inventories) == asks_outsiders


def blocks(chance, shape):
    cuts = [[0, *sorted(chance.choices(range(size + 1), k=chance.randint(0, 3))), size] for size in shape]
    rows, columns = (list(pairwise(at)) for at in cuts)
    return [((top, left), (bottom - top, right - left)) for top, bottom in rows for left, right in columns]


@pytest.mark.parametrize("seed", range(30))
def test_any_block_can_be_read_from_any_blocks_and_a_gap_is_never_passed_over(seed):
    chance = random.Random(seed)
    whole, held = torch.rand(chance.randint(1, 7), chance.randint(1, 7)), []
    for offsets, sizes in 2 * blocks(chance, whole.shape):
        (builder := Builder()).add(("weight",), offsets, pieces.block(whole, offsets, sizes))
        held.append(builder.build(COPIED, len(held), {}))
    contents = {piece.number: piece.contents for piece in held}
    for offsets, sizes in blocks(chance, whole.shape):
        for number, read in pieces.reads_for(contents, ("weight",), offsets, target := torch.empty(sizes)):
            read.take_from(held[number].tensors[read.slot])
        assert torch.equal(target, pieces.block(whole, offsets, sizes))
    with_a_gap = {n: c for n, c in contents.items() if c.chunks and c.chunks[("weight",)].offsets != (0, 0)}
    with pytest.raises(RuntimeError, match="leave gaps"):
        pieces.reads_for(with_a_gap, ("weight",), (0, 0), torch.empty_like(whole))


def lags(copy_seconds, evaluates_at=(), interval=math.inf):
    """Returns the lag after each of eight copies, in a job whose steps take a second."""
    lag, now, found = Lag(interval), 60.0, []
    for number in range(8):
        for step in range(lag.steps):
            now += 1 + (step == 0) * (copy_seconds + 100 * (number in evaluates_at))
            lag.note_commit(now)
        lag.note_copy(now)
        found.append(lag.steps)
    return found


@pytest.mark.parametrize(("seconds", "steps"), [(0, 10), (0.25, 10), (4, 80), (30, 600)])
def test_the_lag_keeps_the_copies_to_a_twentieth_of_the_time(seconds, steps):
    assert lags(seconds)[-2:] == [steps] * 2


def test_it_does_not_outlast_the_interval_of_checkpoints():
    assert max(lags(30, interval=300)) == 300


def test_a_long_step_that_happens_to_have_a_copy_doubles_the_lag_at_most_once():
    assert lags(0, evaluates_at=(0, 1, 4)) == [10, 20, *[10] * 6]
