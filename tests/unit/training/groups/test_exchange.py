"""How often the ranks wait for each other in a step."""

from unittest import mock

import pytest
import torch

import elasticjob
from elasticjob.training.groups import messages
from elasticjob.training.session import Session
from elasticjob.training.sync import comparison
from tests.support.ranks import on_ranks


def exchanges_a_step(_, framework, habits):
    optimizer, counts = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), []
    state = elasticjob.State(optimizer=optimizer, best=9.0)
    files = [range(start, start + 100) for start in (0, 100)]
    batches = elasticjob.Stream(state, files, iter, global_batch_size=4, max_steps=12) if "a stream" in habits else None

    def loop():
        for _ in batches or range(12):
            comparison._LEAST_SECONDS_BETWEEN, comparison._MOST_SHARE_OF_TIME = (0 if state.step < 2 else 3600), 1e9
            torch.rand(1) if "dropout" in habits else None
            optimizer.step()
            state.commit()
            counts.append(gather.call_count)

    with mock.patch.object(messages, "gather_rows", wraps=messages.gather_rows) as gather:
        Session(state._replica, None, None, framework).run(loop)
    return (counts[-1] - counts[-6]) / 5


@pytest.mark.parametrize(
    ("framework", "habits", "count"),
    [
        ("", [], 1),
        ("", ["a stream"], 1),
        ("", ["a stream", "dropout"], 2),
        ("transformers", [], 1),
        ("transformers", ["dropout"], 1),
    ],
)
def test_a_step_has_one_exchange_unless_the_library_needs_one_before_its_optimizer_too(framework, habits, count):
    assert on_ranks(2, exchanges_a_step, framework, habits) == [count] * 2
