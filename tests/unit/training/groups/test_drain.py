"""Ranks that hear of a planned change at different steps all stop at one commit."""

import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import elasticjob
from elasticjob.training import round as rounds
from elasticjob.training.groups import drain
from elasticjob.training.groups.scope import Phase
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks
from tests.support.waiting import until


def run(group, state, train, framework=""):
    """Runs one round of `train(round)`, and returns the error that the rank reports to its agent."""
    current = rounds.Round(1, 0, group, state._replica, {}, [])
    agent = mock.Mock(leave=None, **{"next_round.side_effect": [current, None]})
    agent.may_yet_change = lambda: current.draining is not None
    channel = mock.patch("elasticjob.training.session.AgentChannel", return_value=agent)
    with channel, mock.patch.object(group, "form"), pytest.raises(SystemExit):
        Session(state._replica, None, None, framework).with_agent("", lambda: train(current))
    return agent.next_round.call_args.args[0]


def train_until_drained(group, hears_in, framework, patience=600, steps=20):
    drain._HEARING_TIMEOUT, rounds._STRAGGLER_TIMEOUT = patience, timedelta(seconds=600)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    state = elasticjob.State(optimizer=optimizer)

    def train(current):
        while state.step < steps:
            if state.step + 1 == hears_in[group.rank]:
                current.begin_drain()
            dist.all_reduce(torch.rand(1))
            optimizer.step()
            dist.all_reduce(torch.ones(1))  # which a rank that stopped too early would break
            state.commit()
        current.begin_drain()

    error = run(group, state, train, framework)
    return state.step, state._replica.holds, bool(error)


@pytest.mark.parametrize("framework", ["", "transformers"])
@pytest.mark.parametrize("hears_in", [[3], [3, 3], [1, 3], [3, 2, 3]])
def test_all_stop_at_the_commit_of_the_last_to_hear(hears_in, framework):
    assert on_ranks(len(hears_in), train_until_drained, hears_in, framework) == [(3, True, False)] * len(hears_in)


def test_ranks_that_have_ended_their_training_stop_too():
    assert on_ranks(2, train_until_drained, [2, None], "", 600, 4) == [(4, True, False)] * 2


def test_a_rank_that_never_hears_of_it_stops_with_the_others_and_tells_its_agent():
    assert on_ranks(2, train_until_drained, [3, None], "", 0) == [(3, True, False), (3, True, True)]


def meet_a_closed_connection_in_a_drain(group):
    def train(current):
        current.begin_drain()
        raise dist.DistNetworkError("Connection closed by peer")

    return run(group, elasticjob.State(), train)


def test_a_peer_that_stops_first_is_no_failure():
    assert on_ranks(1, meet_a_closed_connection_in_a_drain) == [None]


def stop_without_rank_1(group):
    rounds._STRAGGLER_TIMEOUT = timedelta(seconds=0.1)
    store = group.store("test")
    if group.rank == 1:
        store.wait(["stopped"])
        return group.abort()
    current = rounds.Round(1, 0, group, elasticjob.State()._replica, {}, [])
    current.begin_drain()
    stopping = mock.patch.object(group, "abort", side_effect=lambda: group.scope.enter(Phase.STOPPING))
    with stopping as abort, pytest.raises(rounds.Interrupted):
        current.stop_if_due(is_agreed=True)
    store.set("stopped", "")
    return abort.call_count


def test_a_rank_that_never_commits_holds_the_others_only_for_a_while():
    assert on_ranks(2, stop_without_rank_1)[0] == 1


def gives_up_early(group, hearers):
    drain._HEARING_TIMEOUT, has_given_up = 0.8, threading.Event()
    if group.rank >= hearers:
        return None
    own = drain.Drain(group)
    own.limit(600, has_given_up.set)
    return has_given_up.wait(60) if hearers < group.size else until(lambda: own._have_all_heard, "all to hear")


@pytest.mark.parametrize(("hearers", "results"), [(1, [True, None]), (2, [True, True])])
def test_a_switch_gives_up_early_only_on_a_rank_that_does_not_hear(hearers, results):
    assert on_ranks(2, gives_up_early, hearers) == results
