from unittest import mock

import pytest
import torch
import torch.distributed as dist

from elasticjob.training.groups import messages
from tests.support.keys import use_key
from tests.support.ranks import on_ranks


def gather(group, values):
    return messages.gather(values[group.rank])


@pytest.mark.parametrize("values", [[None, {"a": 1}, "#9"], ["x" * 254, "é" * 1000, ["x"] * 60]], ids=["short", "long"])
def test_every_rank_gets_every_value_whatever_its_length(values):
    assert on_ranks(3, gather, values) == [values] * 3


def gather_ranks(group):
    """Returns the rows, and how many hops this rank has waited for."""
    with mock.patch.object(messages.threads, "wait", wraps=messages.threads.wait) as wait:
        return messages.gather_rows(torch.tensor([group.rank, -group.rank])).tolist(), wait.call_count // 2


@pytest.mark.parametrize(("size", "hops"), [(1, 0), (2, 1), (5, 3), (8, 3)])
def test_rows_come_in_rank_order_after_log_n_hops(size, hops):
    assert on_ranks(size, gather_ranks) == [([[rank, -rank] for rank in range(size)], hops)] * size


def test_a_value_that_is_too_long_is_refused_before_any_rank_waits_for_it():
    with pytest.raises(ValueError, match="may have 65536"):
        messages.gather("x" * 65536)


def hear_from_another_job(group, folder):
    use_key(folder, f"job-{group.rank}")
    for own in (b"short", b"long" * 100):
        with pytest.raises(dist.DistNetworkError, match="not authentic"):
            messages.gather_bytes(own)
    try:
        return messages.broadcast(b"a pickle", 1)
    except dist.DistNetworkError:
        return None


def test_bytes_from_a_rank_that_lacks_the_jobs_key_are_not_returned(tmp_path):
    assert on_ranks(2, hear_from_another_job, tmp_path) == [None, b"a pickle"]
