"""A name that a user has chosen can't lead a request of the operator's to another path."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import Configuration

from elasticjob.controller.kube.client import Kube, RefusedError, path
from elasticjob.controller.queueing.kueue import requests
from elasticjob.controller.settings import Settings
from tests.support.scene import make_job


def requests_for_priority_class(name):
    """What a server that has no objects is asked, as the path that it unquotes and the query."""
    seen = []

    async def answer(request):
        seen.append((request.path, request.query_string))
        return web.json_response({"message": f"{name} not found"}, status=404)

    async def ask():
        async with RawTestServer(answer, host="127.0.0.1") as server:
            api = Kube(Configuration(host=f"http://127.0.0.1:{server.port}"), None)
            try:
                await requests.new_workload(api, make_job(pod={"priorityClassName": name}), "w", Settings())
            finally:
                await api.close()

    with pytest.raises(RefusedError) as refusal:
        asyncio.run(ask())
    assert name in str(refusal.value)
    return seen


@pytest.mark.parametrize("name", ["../../x", "..", ".", "high/status", "%2e%2e"])
def test_a_name_that_is_a_path_is_refused_without_a_request(name):
    assert requests_for_priority_class(name) == []
    with pytest.raises(RefusedError):
        path("pods", name)


@pytest.mark.parametrize("name", ["high", "high?watch=true", "high#low", "très haut"])
def test_any_other_name_arrives_as_a_name(name):
    assert requests_for_priority_class(name) == [(f"/apis/scheduling.k8s.io/v1/priorityclasses/{name}", "")]
