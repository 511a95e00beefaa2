"""A loopback proxy in front of a real API server, which records writes and injects faults."""

import asyncio
import json
import ssl
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import yaml
from aiohttp import web

from tests.support import servers
from tests.support.waiting import until

_EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


class Proxy:
    """`fault(request)` returns None to let it through, a status to answer with, "drop" or "hold"."""

    def __init__(self, api, folder):
        self.fault = lambda request: None
        self.after_write = lambda: None
        self.writes, self.held = [], 0
        self.losing_events = False  # when it is cleared, the watches that lost some are told that they have expired
        self.port = servers.free_port()
        self.kubeconfig = folder / f"proxy-{self.port}.conf"
        self._config = yaml.safe_load(Path(api.kubeconfig).read_text())
        cluster = self._config["clusters"][0]
        self._server = cluster["cluster"]["server"]
        self._tls = ssl.create_default_context(cafile=cluster["cluster"]["certificate-authority"])
        cluster["cluster"] = {"server": f"http://127.0.0.1:{self.port}"}
        self._watches_dropped = 0
        self.use_token(self._config["users"][0]["user"]["token"])

    def use_token(self, token):
        self._config["users"][0]["user"]["token"] = token
        self.kubeconfig.write_text(yaml.safe_dump(self._config))

    def drop_watches(self):
        self._watches_dropped += 1

    async def serve(self, stop):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), auto_decompress=False) as self._session:
            runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            await asyncio.to_thread(stop.wait)
            await runner.cleanup()

    async def _handle(self, request):
        is_write = request.method != "GET" and "/leases" not in request.path
        body = await request.read()
        if is_write:
            self.writes.append((request.method, request.path))
        fault = self.fault(request)
        if isinstance(fault, int):
            return web.json_response({"kind": "Status", "code": fault, "message": "injected"}, status=fault)
        if fault == "hold":
            self.held += 1
            while self.fault(request):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        if not fault:
            headers = {name: request.headers.get(name, "") for name in ("Authorization", "Content-Type")}
            headers["Accept-Encoding"] = "identity"
            url = self._server + request.raw_path
            async with self._session.request(request.method, url, data=body, headers=headers, ssl=self._tls) as answer:
                if "watch" not in request.query or answer.status != 200:
                    data = await answer.read()
                    if is_write:
                        self.after_write()
                    return web.Response(status=answer.status, body=data, content_type="application/json")
                await self._stream(request, answer)
        request.transport.close()
        return web.Response()

    async def _stream(self, request, answer):
        response, dropped, lost = web.StreamResponse(), self._watches_dropped, False
        await response.prepare(request)
        while dropped == self._watches_dropped and not answer.content.at_eof():
            if lost and not self.losing_events:
                await response.write(json.dumps(_EXPIRED).encode() + b"\n")
                return
            with suppress(TimeoutError):
                data = await asyncio.wait_for(answer.content.readany(), 0.05)
                lost |= self.losing_events
                if not lost:
                    await response.write(data)


@contextmanager
def proxy_to(api, folder):
    proxy, stop = Proxy(api, folder), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(proxy.serve(stop),))
    thread.start()
    try:
        until(lambda: servers.is_listening(proxy.port), "the proxy")
        yield proxy
    finally:
        stop.set()
        thread.join()
