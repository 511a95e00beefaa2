"""Ranks that hear of a planned change at different steps all stop at one commit."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import elasticjob
from elasticjob.training.groups import drain
from elasticjob.training.groups.scope import Phase
from elasticjob.training.model_state.replica import Replica
from elasticjob.training.round import Round
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks


def train_until_drained(group, hears_after):
    """As the library does. A rank that hears late is in the next step's collective by then, which can't finish."""
    replica, own = Replica(), hears_after[group.rank]
    drain._STRAGGLER_TIMEOUT = 600  # they must agree, and not merely give up
    while True:
        if replica.step == min(hears_after) and own > replica.step:
            next_step = dist.all_reduce(torch.ones(1), async_op=True)
            drain.Drain(group, replica, lambda: -1)
            with pytest.raises(RuntimeError):
                next_step.wait()
            group.scope.wait(Phase.ABORTED)
            return replica.step
        agreement = drain.Drain(group, replica, lambda: -1) if replica.step + 1 == own == min(hears_after) else None
        dist.all_reduce(torch.ones(1))
        replica.step += 1
        if agreement:
            agreement.stop_here()
            return replica.step


@pytest.mark.parametrize("hears_after", [[3], [3, 3], [3, 4], [4, 4, 3]])
def test_all_stop_at_the_step_of_the_first_to_hear(hears_after):
    assert on_ranks(len(hears_after), train_until_drained, hears_after) == [3] * len(hears_after)


def wait_for_a_slow_rank(group):
    """Rank 1 has its gradients, but commits only once it has seen rank 0 stop."""
    replica, store = Replica(), group.store("drain")
    drain._STRAGGLER_TIMEOUT = 600
    agreement = drain.Drain(group, replica, lambda: 1)
    if group.rank == 1:
        store.wait(["step"])
        assert not store.check(["all"])
        assert not group.scope.is_stopping
    replica.step += 1
    agreement.stop_here()
    return replica.step, group.scope.is_stopping


def test_the_group_stays_whole_until_the_last_rank_has_committed():
    assert on_ranks(2, wait_for_a_slow_rank) == [(1, True)] * 2


def meet_a_closed_connection_in_a_drain(group):
    state = elasticjob.State()
    current = Round(1, 0, group, state._replica, {}, [])

    def train():
        current.begin_drain()
        raise dist.DistNetworkError("Connection closed by peer")

    agent = mock.Mock(leave=None, **{"next_round.side_effect": [current, None]})
    channel = mock.patch("elasticjob.training.session.AgentChannel", return_value=agent)
    with channel, mock.patch.object(group, "form"), pytest.raises(SystemExit):
        Session(state._replica, None, None).with_agent("", train)
    return agent.next_round.call_args.args[0]


def test_a_peer_that_stops_first_is_no_failure():
    assert on_ranks(1, meet_a_closed_connection_in_a_drain) == [None]


def stop_without_rank_1(group):
    drain._STRAGGLER_TIMEOUT = 0.1
    if group.rank == 0:
        drain.Drain(group, Replica(), lambda: 1).stop_here()
    return group.scope.is_stopping


def test_a_rank_that_never_hears_of_it_holds_the_others_only_for_a_while():
    assert on_ranks(2, stop_without_rank_1) == [False, False]


@pytest.mark.parametrize(
    ("since_commit", "step_seconds", "ahead"), [(0, 0, 0), (0, 10, 1), (9.95, 10, 2), (500, 10, 2), (0.01, 0.06, 2)]
)
def test_the_commit_to_stop_at_is_the_first_that_gives_notice(since_commit, step_seconds, ahead):
    assert drain.commits_ahead(since_commit, step_seconds) == ahead


def train_on_until_due(group):
    replica = Replica()
    agreement = drain.Drain(group, replica, lambda: 500)
    while not agreement.is_due:
        dist.all_reduce(torch.ones(1))
        replica.step += 1
    agreement.stop_here()
    return replica.step


def test_ranks_train_on_to_the_commit_that_was_named():
    first, second = on_ranks(2, train_on_until_due)
    assert first == second >= 500
