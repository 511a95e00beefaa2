"""Lets an operator outside the cluster reach a job's etcd."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Self

import aiohttp

from elasticjob.controller.kube.client import Kube

_BROKEN = (aiohttp.ClientError, OSError)  # the client learns of these from its closed connection
_DATA = b"\x00"  # each frame begins with its channel: this one, or the one for errors


class Tunnel:
    """Forwards a loopback port to a pod through the API server. It carries raw bytes, so TLS still runs end to end."""

    _server: asyncio.Server

    def __init__(self, kube: Kube, namespace: str, pod: str, port: int) -> None:
        self._connect = partial(kube.port_forward, namespace, pod, port)

    async def open(self) -> Self:
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        return self

    @property
    def address(self) -> tuple[str, int]:
        return "127.0.0.1", self._server.sockets[0].getsockname()[1]

    def close(self) -> None:
        self._server.close()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(*_BROKEN):
            async with self._connect() as socket:
                directions = [
                    asyncio.create_task(_send(reader, socket)),
                    asyncio.create_task(_receive(socket, writer)),
                ]
                try:
                    await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for direction in directions:
                        direction.cancel()
                    await asyncio.gather(*directions, return_exceptions=True)
        writer.close()


async def _send(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse[bool]) -> None:
    with suppress(*_BROKEN):
        while data := await reader.read(32 * 1024):
            await socket.send_bytes(_DATA + data)


async def _receive(socket: aiohttp.ClientWebSocketResponse[bool], writer: asyncio.StreamWriter) -> None:
    opened: set[bytes] = set()
    async for frame in socket:
        channel, data = frame.data[:1], frame.data[1:]
        if channel not in opened:
            opened.add(channel)  # its first frame only repeats the port number
        elif channel == _DATA:
            writer.write(data)
            with suppress(*_BROKEN):
                await writer.drain()
        else:
            return
