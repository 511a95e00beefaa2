"""The rehearsal's store answers as a real etcd does."""

import asyncio
import json
import random
import time
from contextlib import aclosing

import pytest

from elasticjob.controller.etcd.certificates import client_context
from elasticjob.controller.etcd.connection import EtcdConnection
from elasticjob.protocol import etcd_gateway as gateway
from elasticjob.rehearsal.local.store import LocalEtcd
from tests.support import servers

KEYS = ["/job/round", "/job/round/next", "/job/members/a", "/job/members/b", "/job-imports", "/job/roundabout"]


async def transcript(port, tls, seed):
    """All that the agent and the operator could read from these requests. Leases are numbered by their order."""
    dice, leases, seen = random.Random(seed), [0], []

    async def call(path, body):
        try:
            return gateway.parse(await etcd.fetch("POST", f"/v3/{path}", body))
        except gateway.EtcdError:
            return {"refused": True}

    def plain(entries):
        return [(entry.key, entry.value, entry.revision, leases.index(entry.lease)) for entry in entries]

    async def write(number):
        first, second = dice.sample(KEYS, 2)
        writes = [gateway.put(first, b"%d" % number, dice.choice(leases)), gateway.delete(second)]
        now = gateway.listed(await call("kv/range", gateway.select(first)))
        condition = gateway.unchanged_since(first, dice.choice([0, *(entry.revision for entry in now)]))
        answer = await call("kv/txn", {"compare": [condition], "success": writes})
        return answer.get("succeeded", False), "refused" in answer

    async def read(_):
        listing = await call("kv/range", gateway.select(dice.choice([*KEYS, "/job/"]), dice.random() < 0.5))
        found = await call("kv/txn", {"success": [gateway.get(key) for key in dice.sample(KEYS, 2)]})
        return listing["header"]["revision"], plain(gateway.listed(listing)), plain(gateway.found(found))

    async def use_lease(_):
        if len(leases) == 1 or dice.random() < 0.3:
            return leases.append(int((await call("lease/grant", {"TTL": 600}))["ID"]))
        verb = dice.choice(["keepalive", "timetolive", "revoke"])
        answer = await call(f"lease/{verb}", {"ID": str(dice.choice(leases[1:]))})
        return verb, int(answer.get("TTL", 0)) > 500, "TTL" in answer, "refused" in answer

    async with aclosing(EtcdConnection(("127.0.0.1", port), "localhost", tls, gateway.MAX_MESSAGE)) as etcd:
        start = await call("kv/range", gateway.select("/job/"))
        for number in range(200):
            seen.append(await dice.choice([write, write, read, use_lease])(number))
        leases.append(int((await call("lease/grant", {"TTL": 2}))["ID"]))
        await call("kv/txn", {"success": [gateway.put("/job/last", b"", leases[-1])]})
        async with etcd.stream("POST", "/v3/watch", gateway.watch_after("/job/", start)) as lines:
            async for line in lines:
                seen += plain(gateway.changed(gateway.parse(line)))
                if seen[-1] and seen[-1][:2] == ("/job/last", None):  # its lease has expired
                    break
    return seen


@pytest.mark.parametrize("seed", [1, 2])
def test_random_requests_get_etcds_answers(tmp_path, seed):
    tls, port = client_context(servers.write_certificates(tmp_path)), servers.free_port()

    async def both():
        await (store := LocalEtcd()).serve(tmp_path, 0)
        try:
            return await asyncio.gather(transcript(store.port, tls, seed), transcript(port, tls, seed))
        finally:
            await store.close()

    with servers.job_etcd(tmp_path, port):
        own, etcds = asyncio.run(both())
    assert own == etcds


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["a busy machine", "a cancelled pass"])
def test_it_closes_quietly_whenever_a_watch_breaks_off(tmp_path, caplog, is_cancelled):
    tls = client_context(servers.write_certificates(tmp_path))
    body = json.dumps({"create_request": {"key": "YQ==", "start_revision": "1"}}).encode()

    async def close_and_break_off(turns):
        await (store := LocalEtcd()).serve(tmp_path, 0)
        reader, writer = await asyncio.open_connection("127.0.0.1", store.port, ssl=tls, server_hostname="localhost")
        writer.write(b"POST /v3/watch HTTP/1.1\r\nHost: store\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        await reader.readuntil(b"created")
        closing = asyncio.create_task(store.close())
        for turn in range(12):
            if turn == turns[0]:
                writer.transport.abort()
            if turn == turns[1] and is_cancelled:
                closing.cancel()
            elif turn == turns[1]:
                time.sleep(0.02)  # noqa: ASYNC251  (the process does not get a core)
            await asyncio.sleep(0)
        await asyncio.wait([closing])
        await store.close()  # as at the rehearsal's end

    for first in range(4):
        for later in range(first, 8):
            asyncio.run(close_and_break_off((first, later)))
    assert not caplog.text
