"""An in-memory stand-in for etcd, which serves the part of its JSON gateway that the agent and the operator use.

A test sends the same requests to this and to a real etcd, and compares the answers.
"""

import asyncio
import base64
import itertools
import json
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from elasticjob.controller.etcd import certificates
from elasticjob.protocol.etcd_gateway import Message

ADDRESS = "127.0.0.1"
_REVISIONS_KEPT = 1000  # a watch begins just after its listing


class _NoLeaseError(Exception):
    pass


class LocalEtcd:
    """Keys with revisions, leases and watches. Keys and values stay in base64, as the gateway has them."""

    def __init__(self) -> None:
        self.port = 0
        self._revision, self._lease_ids = 1, itertools.count(1)
        self._keys: dict[str, Message] = {}
        self._leases: dict[str, tuple[int, asyncio.TimerHandle]] = {}  # with the seconds that each was granted
        self._history: deque[tuple[int, list[Message]]] = deque(maxlen=_REVISIONS_KEPT)
        self._watches: set[asyncio.Queue[list[Message]]] = set()
        self._runner: web.AppRunner | None = None
        self._closing: asyncio.Task[None] | None = None

    async def serve(self, tls: Path, port: int) -> None:
        """Listens on loopback, for clients that have the certificates in that folder. Port 0 is any free one."""
        authority, certificate, key = (tls / name for name in certificates.SERVER_FILES)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
        context.load_cert_chain(certificate, key)
        context.verify_mode = ssl.CERT_REQUIRED
        application = web.Application()
        application.add_routes([web.post("/v3/watch", self._watch), web.post("/v3/{call:.+}", self._call)])
        application.on_shutdown.append(self._drop_connections)
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=5)
        await self._runner.setup()
        await web.TCPSite(self._runner, ADDRESS, port, ssl_context=context).start()
        self.port = self._runner.addresses[0][1]

    async def close(self) -> None:
        """Stops serving, even if the caller is cancelled. aiohttp logs a traceback if its shutdown is broken off."""
        if self._runner:
            self._closing = self._closing or asyncio.create_task(self._runner.cleanup())
            await asyncio.shield(self._closing)

    def expire_leases(self) -> None:
        for lease in list(self._leases):
            self._revoke(lease)

    async def _drop_connections(self, _: web.Application) -> None:
        """Ends the watches. aiohttp would wait for them, and logs a traceback if one ends just as it gives up."""
        assert self._runner
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
                connection.transport.abort()

    async def _call(self, request: web.Request) -> web.Response:
        calls: dict[str, Callable[[Message], Message]] = {
            "kv/range": self._range,
            "kv/txn": self._transact,
            "lease/grant": lambda body: self._start_lease(str(next(self._lease_ids)), int(body["TTL"])),
            "lease/keepalive": self._renew,
            "lease/timetolive": self._time_left,
            "lease/revoke": lambda body: self._revoke(body["ID"]),
            "maintenance/status": lambda _: {},
        }
        try:
            answer = calls[request.match_info["call"]](json.loads(await request.read()))
        except _NoLeaseError:
            return web.json_response({"code": 5, "message": "etcdserver: requested lease not found"}, status=404)
        return web.json_response({"header": {"revision": str(self._revision)}} | answer)

    async def _watch(self, request: web.Request) -> web.StreamResponse:
        wanted, news = json.loads(await request.read())["create_request"], asyncio.Queue[list[Message]]()
        for revision, events in self._history:
            if revision >= int(wanted["start_revision"]):
                news.put_nowait(events)
        self._watches.add(news)
        response = web.StreamResponse()
        try:
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write(b'{"result": {"created": true}}\n')
                while True:
                    if events := [event for event in await news.get() if _selects(wanted, event["kv"]["key"])]:
                        await response.write(f"{json.dumps({'result': {'events': events}})}\n".encode())
        finally:
            self._watches.remove(news)
        return response

    def _range(self, wanted: Message) -> Message:
        return {"kvs": [item for item in self._in_order() if _selects(wanted, item["key"])]}

    def _in_order(self) -> list[Message]:
        return [self._keys[key] for key in sorted(self._keys, key=base64.b64decode)]

    def _transact(self, body: Message) -> Message:
        for condition in body.get("compare", ()):
            if self._keys.get(condition["key"], {}).get("mod_revision", "0") != condition["mod_revision"]:
                return {}
        for put in filter(None, (request.get("request_put") for request in body["success"])):
            if put["lease"] != "0" and put["lease"] not in self._leases:
                raise _NoLeaseError
        events, responses = [], []
        for request in body["success"]:
            if put := request.get("request_put"):
                self._keys[put["key"]] = item = put | {"mod_revision": str(self._revision + 1)}
                events.append({"kv": item})
            elif wanted := request.get("request_delete_range"):
                events += self._delete(self._range(wanted)["kvs"])
            else:
                responses.append({"response_range": self._range(request["request_range"])})
        self._publish(events)
        return {"succeeded": True, "responses": responses}

    def _delete(self, items: list[Message]) -> list[Message]:
        """Deletes the keys, and returns the watch events for that."""
        for item in items:
            del self._keys[item["key"]]
        return [{"type": "DELETE", "kv": {"key": i["key"], "mod_revision": str(self._revision + 1)}} for i in items]

    def _publish(self, events: list[Message]) -> None:
        if events:
            self._revision += 1
            self._history.append((self._revision, events))
            for news in self._watches:
                news.put_nowait(events)

    def _start_lease(self, lease: str, seconds: int) -> Message:
        self._leases[lease] = seconds, asyncio.get_running_loop().call_later(seconds, self._revoke, lease)
        return {"ID": lease, "TTL": str(seconds)}

    def _renew(self, body: Message) -> Message:
        if body["ID"] not in self._leases:
            return {}
        seconds, expiry = self._leases[body["ID"]]
        expiry.cancel()
        return self._start_lease(body["ID"], seconds)

    def _time_left(self, body: Message) -> Message:
        if body["ID"] not in self._leases:
            return {"TTL": "-1"}
        return {"TTL": str(int(self._leases[body["ID"]][1].when() - asyncio.get_running_loop().time()))}

    def _revoke(self, lease: str) -> Message:
        if lease not in self._leases:
            raise _NoLeaseError
        self._leases.pop(lease)[1].cancel()
        self._publish(self._delete([item for item in self._in_order() if item["lease"] == lease]))
        return {}


def _selects(wanted: Message, key: str) -> bool:
    if "range_end" not in wanted:
        return bool(key == wanted["key"])
    return base64.b64decode(wanted["key"]) <= base64.b64decode(key) < base64.b64decode(wanted["range_end"])
