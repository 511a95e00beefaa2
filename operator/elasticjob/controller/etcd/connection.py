"""The operator's HTTPS connection to one job's etcd, whose answers may be late or oversized."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.http_exceptions import LineTooLong

from elasticjob.controller.planning.view import UnreachableError, UnreadableError

TIMEOUT = 3


class EtcdConnection:
    """Makes requests to one etcd, with a limit on each answer's time and size, because the job controls its content."""

    def __init__(self, address: tuple[str, int], server_name: str, tls: ssl.SSLContext, limit: int) -> None:
        """Sets up the HTTP session. `limit` is the most bytes in a response, or in one line of a stream."""
        host, port = address
        self._origin = f"https://{f'[{host}]' if ':' in host else host}:{port}"
        self._server_name, self._limit = server_name, limit
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls), read_bufsize=limit // 2, cookie_jar=aiohttp.DummyCookieJar()
        )

    async def fetch(self, method: str, path: str, body: object = None) -> bytes:
        """Returns the response's body, whatever its HTTP status, because etcd explains its errors there."""
        async with self.stream(method, path, body, TIMEOUT) as content:
            data = bytearray()
            async for chunk in content.iter_any():
                data += chunk
                if len(data) > self._limit:
                    raise self._too_large()
            return bytes(data)

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, body: object, seconds: float | None = None
    ) -> AsyncIterator[aiohttp.StreamReader]:
        """Yields the response's body as a stream, as a watch needs."""
        try:
            async with self._http.request(
                method,
                self._origin + path,
                json=body,
                timeout=aiohttp.ClientTimeout(total=seconds, connect=TIMEOUT),
                server_hostname=self._server_name,
                allow_redirects=False,
            ) as response:
                yield response.content
        except LineTooLong as error:
            raise self._too_large() from error
        except (aiohttp.ClientError, OSError) as error:
            raise UnreachableError.from_cause(error) from error

    async def aclose(self) -> None:
        await self._http.close()

    def _too_large(self) -> UnreadableError:
        return UnreadableError(f"etcd's answer is larger than the limit of {self._limit} bytes")
