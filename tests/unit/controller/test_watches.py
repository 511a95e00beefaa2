"""A watch whose connection a new login has closed must not stop the operator."""

import asyncio

import aiohttp
import pytest
from aiohttp.base_protocol import BaseProtocol

from elasticjob.controller import watches


def test_a_closed_connection_ends_a_watch_with_an_error_that_kopf_retries():
    async def read():
        loop = asyncio.get_running_loop()
        return [line async for line in watches.read_lines(aiohttp.StreamReader(BaseProtocol(loop), 1024, loop=loop))]

    with pytest.raises(aiohttp.ClientConnectionError):
        asyncio.run(read())
