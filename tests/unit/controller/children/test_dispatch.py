"""Orders go out at once, whatever becomes of the slow work."""

import asyncio
from unittest import mock

import pytest

from elasticjob.controller.children.dispatch import Dispatcher
from elasticjob.controller.kube.client import ApiError
from elasticjob.controller.planning.children import Child, Kind
from elasticjob.controller.planning.decision import Create, Decision, Delete, Event, Update
from elasticjob.protocol.records import Round
from tests.support.scene import make_job


async def hang(*_):
    await asyncio.Future()


async def fail(*_):
    raise ApiError(500, "injected")


@pytest.mark.parametrize("slow_work", [hang, fail])
def test_each_order_and_route_is_written_in_its_own_pass_and_slow_work_is_not_piled_up(slow_work):
    tried, job, route = [], make_job(), Update(Child(Kind.ENDPOINT_SLICE, "etcd", "10.0.1.2"))
    slow = Delete(Child(Kind.POD, "old")), Create(Child(Kind.POD, "new"))

    async def act(_, actions):
        tried.extend(actions)
        if any(action in slow for action in actions):
            await slow_work()

    async def scenario():
        dispatcher = Dispatcher(mock.Mock(act=act), mock.Mock(post=hang), mock.Mock(), mock.Mock())
        for urgent in (Round(1), Round(2), route, Round(3)):
            await dispatcher.dispatch(job, Decision(job.status, (urgent, *slow), (Event("Any", "thing"),)))
            await asyncio.sleep(0)
        dispatcher.close()

    asyncio.run(scenario())
    assert tried == [Round(1), *slow, Round(2), route, Round(3)]
