"""A Stream over files of any lengths, data that is not what it was, and the places that release 0.1 has stored."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import elasticjob
from elasticjob.training.data import exchanges
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks
from tests.unit.training.data.test_stream import Seekable, files_of, read_steps, samples

UNEVEN = [[400, 8], [0, 30, 0, 1], [3, 3, 50, 3, 0, 17, 2, 9]]


def in_order(steps):
    return [sample for step in steps for sample in samples(step)]


@pytest.mark.parametrize("shuffle", [0, 5])
@pytest.mark.parametrize("lengths", UNEVEN, ids=str)
def test_no_sample_comes_again_before_all_have_come(lengths, shuffle):
    size = sum(lengths)
    found = in_order(read_steps(files_of(lengths), iter, global_batch_size=8, max_steps=size // 2, shuffle=shuffle)[0])
    assert [sorted(found[at * size : (at + 1) * size]) for at in range(3)] == [list(range(size))] * 3


@pytest.mark.parametrize("lengths", UNEVEN, ids=str)
def test_short_and_empty_files_shrink_no_batch(lengths):
    steps, _ = read_steps(files_of(lengths), iter, global_batch_size=8, epochs=2)
    assert {len(samples(step)) for step in steps[:-1]} == {8}
    assert len(in_order(steps)) == 2 * sum(lengths)


def test_the_epoch_is_that_of_all_files():
    state, epochs = elasticjob.State(), []
    stream = elasticjob.Stream(state, files_of([10, 1]), iter, global_batch_size=4, epochs=2)
    state._replica.begin(0)
    for _ in stream:
        state._replica.commit()
        epochs.append(stream.epoch)
    assert epochs == [0, 0, 1, 1, 1, 1]


def shuffled(file):
    return random.SystemRandom().sample(file, len(file))


def partitions(root, days):
    return [f"{root}/day={day}/data_0.csv" for day in days]


def day_of(path):
    return [Path(path).parent.name] * 8


def complaint(*arguments, **options):
    try:
        read_steps(*arguments, global_batch_size=8, **options)
    except (ValueError, TypeError) as error:
        return str(error)
    return ""


def on_four_ranks(group):
    files, days = files_of(UNEVEN[2]), [0, 1, 2, 3][:: 1 - 2 * (group.rank == 1)]
    return {
        "shares": [
            read_steps(files, iter, global_batch_size=8, max_steps=20, tensor_parallel_size=size)[0] for size in (1, 2)
        ],
        "orders": [
            complaint(partitions("/data", days), day_of),
            complaint([(path, 0) for path in partitions("/data", days)], lambda file: day_of(file[0])),
            complaint([files[day] for day in days], iter),
        ],
        "mounts": complaint(partitions(f"/mnt/{group.rank}", range(4)), day_of),
        "shuffled": complaint(files_of([1000]), shuffled, 1),
    }


@pytest.fixture(scope="module")
def by_rank():
    return on_ranks(4, on_four_ranks)


def test_ranks_keep_equal_shares_after_lanes_have_ended(by_rank):
    alone, _ = read_steps(files_of(UNEVEN[2]), iter, global_batch_size=8, max_steps=20)
    for number, step in enumerate(alone):
        plain, paired = ([samples(found["shares"][kind][number]) for found in by_rank] for kind in (0, 1))
        assert (list(map(len, plain)), paired[0], paired[2]) == ([2] * 4, paired[1], paired[3])
        assert sorted(samples(step)) == sorted(paired[0] + paired[2]) == sorted(x for own in plain for x in own)


def test_ranks_with_the_same_names_in_another_order_are_refused_but_not_for_their_mounts(by_rank):
    for found in by_rank:
        assert (["different Streams" in text for text in found["orders"]], found["mounts"]) == ([True] * 3, "")


def test_a_read_that_shuffles_without_a_seed_is_refused_when_two_ranks_read_it(by_rank):
    assert all("Two ranks have read different samples" in found["shuffled"] for found in by_rank)


@pytest.mark.parametrize("shuffle", [0, 7])
@pytest.mark.parametrize("kind", [iter, list, Seekable])
def test_a_read_that_shuffles_without_a_seed_is_refused_at_a_change_and_in_the_next_epoch(kind, shuffle):
    files, read = files_of([500, 500]), lambda file: kind(shuffled(file))
    _, place = read_steps(files, read, 3, global_batch_size=8, shuffle=shuffle)
    assert "give any shuffling a seed" in complaint(files, read, 1, place, shuffle=shuffle)
    assert "begins with other samples" in complaint(files, read, epochs=2, shuffle=shuffle)


@pytest.mark.parametrize(
    ("first", "second", "read"),
    [
        (partitions("/data", [0, 1]), partitions("/data", [1, 0]), lambda _: range(50)),
        (["/train/part-0"], ["/test/part-0"], lambda path: [path] * 50),
        ([range(50), range(50, 99)], [range(50), range(50, 70)], iter),
        (range(50), range(60), None),
        (torch.arange(50), -torch.arange(50), None),
        (Seekable(range(50)), Seekable(range(1, 51)), None),
    ],
    ids=["partitions", "one name", "no paths", "a length", "a tensor", "its own state"],
)
def test_a_resumption_on_other_data_is_refused(first, second, read):
    _, place = read_steps(first, read, 2, global_batch_size=8)
    assert "Samples would be repeated or skipped" in complaint(second, read, 1, place)


def test_a_resumption_on_the_same_files_in_another_place_goes_on():
    _, place = read_steps(partitions("data", [0, 1]), day_of, 1, global_batch_size=8)
    assert len(read_steps(partitions("s3://bucket/copy", [0, 1]), day_of, None, place, global_batch_size=8)[0]) == 1


def test_a_sample_that_is_sent_on_does_not_take_its_whole_file_along():
    assert len(exchanges._pickled([torch.zeros(100_000)[:2]])) < 1000


# What release 0.1 has given out in four steps over files of 14, 3, 9 and 0 samples, and the cursors that it has stored.
RELEASED = [
    (iter, {"epochs": 1}, [0, 1, 14, 15, 2, 3, 16, 4, 5, 6, 7], [(0, 0, 8, None, 0), (1, 0, 0, None, 0)]),
    (
        Seekable,
        {"epochs": 2, "shuffle": 3},
        [14, 15, 2, 1, 16, 19, 0, 4, 18, 17, 3, 5, 20, 22, 7, 6],
        [(1, 1, 3, {"at": 3}, 2), (0, 0, 6, {"at": 6}, 2)],
    ),
    (
        iter,
        {"epochs": 3},
        [0, 1, 14, 15, 2, 3, 16, 14, 4, 5, 15, 16, 6, 7, 14, 15],
        [(0, 0, 8, None, 0), (2, 0, 2, None, 0)],
    ),
]


def resume_released(_, folder):
    counts = []
    for read, options, before, cursors in RELEASED:
        files = dict(zip("abcd", files_of([14, 3, 9, 0]), strict=True))
        settings = {"files": 4, "file_names": 834481546, "global_batch_size": 4, "lanes": 2, "seed": 0}
        tree = {"version": 1, "step": 4, "objects": {}, "values": {}, "cursors": cursors}
        (own := folder / str(options["epochs"])).mkdir()
        torch.save(tree | {"sampling": settings | {"shuffle": options.get("shuffle", 0)}}, own / "step-000000004.pt")
        state, seen = elasticjob.State(checkpoint_dir=own), Counter(before)

        def open_file(name, read=read, files=files):
            return read(files[name])

        stream = elasticjob.Stream(state, files, open_file, global_batch_size=4, lanes=2, collate_fn=list, **options)

        def loop(state=state, stream=stream, seen=seen):
            for batch in stream:
                seen.update(batch)
                state.commit()

        Session(state._replica, state._checkpoints, None).alone(loop)
        counts.append(seen)
    return counts


def test_the_places_of_the_last_release_resume_with_each_sample_once_an_epoch(tmp_path):
    expected = [dict.fromkeys(range(26), options["epochs"]) for _, options, _, _ in RELEASED]
    assert on_ranks(1, resume_released, tmp_path) == [expected]
