import multiprocessing
import random

import pytest
import torch
from torch.utils.data import DataLoader

import elasticjob
from elasticjob.training.data import lanes
from tests.support.ranks import on_ranks


class Seekable:
    """A file that can say where it is. It counts what is read from any such."""

    reads = 0

    def __init__(self, items):
        self._items, self._at = items, 0

    def __iter__(self):
        while self._at < len(self._items):
            self._at, Seekable.reads = self._at + 1, Seekable.reads + 1
            yield self._items[self._at - 1]

    def state_dict(self):
        return {"at": self._at}

    def load_state_dict(self, saved):
        self._at = saved["at"]


def files_of(lengths):
    return [range(sum(lengths[:at]), sum(lengths[: at + 1])) for at in range(len(lengths))]


def read_steps(data, read, count=None, place=None, **options):
    """Each step's micro-batches with their weights, from that place on, and the place after them."""
    state, steps = elasticjob.State(), []
    replica, stream = state._replica, elasticjob.Stream(state, data, read, collate_fn=list, **options)
    replica.step, replica.positions = place or (0, {})
    replica.begin(1)
    for batches in stream.steps():
        steps.append([(batch, stream.loss_weight) for batch in batches])
        replica.commit()
        if len(steps) == count:
            break
    return steps, (replica.step, replica.positions)


def samples(step):
    return [sample for batch, weight in step if weight for sample in batch]


def some_stream(chance):
    lengths = [chance.choice([0, 1, 5, 12, 30]) for _ in range(chance.randint(1, 9))] + [3]
    batch = chance.randint(1, 12)
    options = {
        "global_batch_size": batch,
        "lanes": chance.choice([None, chance.randint(1, min(batch, len(lengths)))]),
        "shuffle": chance.choice([0, 1, 4, 50]),
        "epochs": 2,
    }
    return files_of(lengths), chance.choice([iter, list, Seekable]), options


@pytest.mark.parametrize("seed", range(40))
def test_each_sample_comes_once_an_epoch_and_in_the_same_step_wherever_the_stream_is_stopped(seed):
    chance = random.Random(seed)
    files, read, options = some_stream(chance)
    whole, _ = read_steps(files, read, **options)
    assert sorted(sample for step in whole for sample in samples(step)) == sorted(2 * list(range(files[-1].stop)))
    again, place = [], None
    while len(again) < len(whole):
        steps, place = read_steps(files, read, chance.randint(1, 4), place, **options)
        again += steps
    assert (again, read_steps(files, read, None, place, **options)[0]) == (whole, [])
    further, _ = read_steps(files, read, None, place, **options | {"epochs": 3})
    assert sorted(sample for step in further for sample in samples(step)) == list(range(files[-1].stop))


def as_a_rank(group, seeds):
    """From the third step on, which is as a newcomer."""
    multiprocessing.set_start_method("fork", force=True)  # as in a script
    found = []
    for seed, place in seeds.items():
        files, read, options = some_stream(random.Random(seed))
        more = {"micro_batch_size": seed % 3 or None, "num_workers": 2 * (seed == 1)}
        found.append(read_steps(files, read, None, place, **options | more)[0])
    return found


@pytest.mark.parametrize("world", [2, 5])
def test_ranks_share_each_step_out_and_all_end_together(world):
    streams = {seed: some_stream(random.Random(seed)) for seed in range(12)}
    places = {seed: read_steps(files, read, 2, **options)[1] for seed, (files, read, options) in streams.items()}
    for seed, *by_rank in zip(streams, *on_ranks(world, as_a_rank, places), strict=True):
        files, read, options = streams[seed]
        for alone, *shares in zip(read_steps(files, read, None, places[seed], **options)[0], *by_rank, strict=True):
            assert sorted(sample for share in shares for sample in samples(share)) == sorted(samples(alone))
            assert len(set(map(len, shares))) == 1
            for batch, weight in (found for share in shares for found in share):
                assert 1 <= len(batch) <= (seed % 3 or 99)
                assert weight in (0, pytest.approx(len(batch) * world / len(samples(alone))))


@pytest.mark.parametrize(("shuffle", "again", "new"), [(0, 4, 4), (10, 20, 20)])
def test_going_on_reads_a_row_or_a_block_of_each_lane_again_and_gives_none_of_that_out(shuffle, again, new):
    options = {"global_batch_size": 4, "shuffle": shuffle}
    _, place = read_steps(files := files_of([2000] * 2), Seekable, 500, **options)
    Seekable.reads = 0
    steps, _ = read_steps(files, Seekable, 1, place, **options)
    assert Seekable.reads == again + new
    assert steps == read_steps(files, Seekable, 501, **options)[0][500:]


@pytest.mark.parametrize("data", [range(10), Seekable(range(10)), torch.arange(10)])
def test_any_iterable_is_one_lane_and_with_max_steps_it_starts_again(data):
    first, place = read_steps(data, None, 2, global_batch_size=4, max_steps=4)
    rest, _ = read_steps(
        data if not isinstance(data, Seekable) else Seekable(range(10)),
        None,
        None,
        place,
        global_batch_size=4,
        max_steps=4,
    )
    assert [int(sample) for step in first + rest for sample in samples(step)] == [*range(10), *range(6)]


def test_data_with_no_sample_ends():
    assert read_steps([[], []], iter, global_batch_size=2, max_steps=5)[0] == []


@pytest.mark.parametrize(
    ("files", "batch", "expected"), [(1, 48, 1), (4, 48, 4), (5, 48, 1), (6, 8, 2), (100, 48, 12), (1024, 512, 64)]
)
def test_by_default_lanes_are_about_equally_long(files, batch, expected):
    assert lanes.default_count(files, batch) == expected


def in_another_order(group):
    with pytest.raises(ValueError, match="The ranks have different Streams"):
        read_steps(["a", "b"][:: 1 - 2 * group.rank], iter, global_batch_size=2)
    return True


def test_ranks_whose_files_are_in_another_order_are_refused():
    assert all(on_ranks(2, in_another_order))


@pytest.mark.parametrize(
    ("data", "options", "use", "complaint"),
    [
        ("data/*.txt", {"read": open}, None, "takes a list of files or an iterable, not a str"),
        ([], {"read": open}, None, "list of files is empty"),
        (iter([1]), {}, None, "can be read only once"),
        ([[1]], {"read": iter, "lanes": 2}, None, "2 lanes need as many files"),
        ([1], {"shuffle": True}, None, "how many samples are shuffled together"),
        ([1], {"micro_batch_size": 1}, list, r"loop over stream.steps\(\)"),
        ([1, 2, 3], {}, list, r"call state.commit\(\) once"),
        ([1], {}, lambda stream: list(DataLoader(stream, num_workers=1)), "Give it num_workers"),
    ],
)
def test_misuse_is_named(data, options, use, complaint):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        use(elasticjob.Stream(elasticjob.State(), data, global_batch_size=2, **options))
