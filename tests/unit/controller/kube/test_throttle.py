import asyncio

import pytest

from elasticjob.controller.kube.client import ApiError
from elasticjob.controller.kube.throttle import JobThrottle, SharedThrottle
from elasticjob.controller.launchers.etcd_link import EtcdLink
from elasticjob.controller.settings import ApiLimit
from elasticjob.protocol.records import Round


def test_a_job_that_trains_overtakes_those_that_start():
    async def scenario():
        shared, served = SharedThrottle(ApiLimit(writes_per_second=2000, burst=1), lambda: True), []

        async def write(urgent):
            throttle = JobThrottle(shared)
            throttle.urgent = urgent
            async with throttle.permit("POST"):
                served.append(urgent)

        await asyncio.gather(*(write(False) for _ in range(100)), write(True))
        return served

    assert asyncio.run(scenario()).index(True) < 20


def test_a_replica_that_no_longer_leads_writes_no_round():
    link = EtcdLink(None, JobThrottle(SharedThrottle(ApiLimit(), lambda: False)), False, lambda: None)
    with pytest.raises(ApiError, match="no longer leads"):
        asyncio.run(link.apply(Round(2)))
