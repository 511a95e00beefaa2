"""The operator's client and PyTorch's own, on a real etcd that runs as a job's pod runs it."""

import asyncio
import base64
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import etcd
import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import create_handler
from torch.distributed.elastic.rendezvous.etcd_rendezvous_backend import create_backend

from elasticjob.api.terms import Reason
from elasticjob.controller.etcd.certificates import client_context
from elasticjob.controller.launchers.torchrun import codec
from elasticjob.controller.launchers.torchrun.client import EtcdV2Client
from elasticjob.controller.launchers.torchrun.feed import Feed
from elasticjob.controller.planning.decision import Edit
from elasticjob.controller.planning.view import UnreachableError, UnreadableError, View
from tests.support import servers
from tests.support.scene import make_node, make_state
from tests.support.waiting import until

KEY = "/torch/elastic/rendezvous/run"


class Etcd:
    def __init__(self, folder):
        self.folder, self.port = folder, servers.free_port()
        self.files = servers.write_certificates(folder)

    def client(self, tls=None):
        return EtcdV2Client(("127.0.0.1", self.port), "localhost", tls or client_context(self.files), "run")

    def feed(self, on_change, tls=None):
        return Feed(("127.0.0.1", self.port), "localhost", tls or client_context(self.files), "run", 10, on_change)

    def first_view(self, tls=None):
        async def follow():
            changed = asyncio.Event()
            with closing(self.feed(lambda _: changed.set(), tls)) as feed:
                await changed.wait()
                return feed.view({})

        return asyncio.run(follow())

    def parameters(self, address="a"):
        tls = {"ca_cert": "ca.crt", "ssl_cert": "client.crt", "ssl_cert_key": "client.key"}
        options = {name: str(self.folder / file) for name, file in tls.items()}
        return RendezvousParameters(
            "etcd-v2",
            f"localhost:{self.port}",
            "run",
            2,
            3,
            address,
            protocol="https",
            keep_alive_interval=1,
            **options,
        )

    def raw(self):
        certificate = str(self.folder / "client.crt"), str(self.folder / "client.key")
        return etcd.Client("localhost", self.port, protocol="https", cert=certificate, ca_cert=self.folder / "ca.crt")


@pytest.fixture
def server(tmp_path):
    server = Etcd(tmp_path)
    with servers.job_etcd(tmp_path, server.port, with_v2=True) as server.process:
        yield server


def test_survivors_of_an_eviction_see_a_change_and_form_the_next_round(server, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    client = server.client()
    client.prepare()
    handlers = []
    for address in ("127.0.0.1", "127.0.0.2", "127.0.0.3"):
        backend, store = create_backend(server.parameters(address))
        handlers.append(create_handler(store, backend, server.parameters(address)))

    with ThreadPoolExecutor() as pool:
        assert [info.world_size for info in pool.map(lambda h: h.next_rendezvous(), handlers)] == [3] * 3
        lost, *survivors = handlers
        (node,) = (node for node in client.read()[0].participants if node.addr == "127.0.0.1")
        assert client.edit(Edit(0, 2, dismiss=frozenset({node.id})))
        until(lambda: all(handler.num_nodes_waiting() for handler in survivors), "the survivors to notice")

        rejoined = [pool.submit(handler.next_rendezvous) for handler in survivors]
        until(lambda: client.edit(Edit(1, 2, end_last_call=True)), "both to gather")
        assert [(f.result(15).rank, f.result().world_size) for f in rejoined] == [(0, 2), (1, 2)]
    for handler in (*survivors, lost):
        handler.shutdown()


@pytest.mark.parametrize("prepared", [True, False])
def test_a_prepared_store_never_misses_a_write_between_its_read_and_its_watch(server, prepared):
    if prepared:
        server.client().prepare()
        server.client().prepare()
    (_, reader), (_, writer) = create_backend(server.parameters()), create_backend(server.parameters())
    reader.set_timeout(timedelta(seconds=2))
    watch = reader.client.watch

    def write_then_watch(*args, **kwargs):
        writer.set("key", "value")
        reader.client.watch = watch
        return watch(*args, **kwargs)

    reader.client.watch = write_then_watch
    if prepared:
        assert reader.get("key") == b"value"
    else:  # the race is real, or the other half of this test shows nothing
        with pytest.raises(LookupError):
            reader.get("key")


def test_only_this_jobs_certificate_is_let_in(server, tmp_path):
    stranger = servers.write_certificates(tmp_path / "other") | {"ca.crt": server.files["ca.crt"]}
    assert server.client().read() == (None, 0)
    assert server.first_view().members == ()
    for tls in (client_context(stranger), ssl.create_default_context(cadata=server.files["ca.crt"])):
        with pytest.raises(UnreachableError):
            server.client(tls).read()
        assert server.first_view(tls).reason == Reason.UNREACHABLE


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        (KEY, "garbage", "not a pickled rendezvous"),
        (KEY, base64.b64encode(b"cos\nsystem\n.").decode(), "not allowed"),
        (KEY, "A" * (codec.MAX_BYTES + 4), "larger than the limit"),
        (KEY, "A" * (3 * codec.MAX_BYTES), "larger than the limit"),
        (f"{KEY}/child", "x", "not a pickled rendezvous"),
        ("/torch", "x", "etcd answered"),
    ],
    ids=["garbage", "other classes", "oversized", "far oversized", "a directory", "under a file"],
)
def test_a_state_that_is_not_one_is_refused(server, key, value, complaint):
    server.raw().write(key, value)
    with pytest.raises(UnreadableError, match=complaint):
        server.client().read()
    outage = server.first_view()
    assert outage.reason == Reason.STATE_UNREADABLE
    assert complaint in outage.message


@pytest.mark.parametrize("members", [2, 2000])
def test_the_feed_reads_small_and_large_states(server, members):
    state = make_state()
    state.participants = {make_node(f"10.0.{rank // 250}.{rank % 250}"): rank for rank in range(members)}
    server.raw().write(KEY, codec.encode(state))
    assert len(server.first_view().members) == members


def test_the_feed_follows_etcd_through_garbage_and_an_outage(server):
    async def scenario():
        changed = asyncio.Event()
        feed = server.feed(lambda _: changed.set())

        async def becomes(matches):
            async with asyncio.timeout(20):
                while not matches(feed.view({})):
                    await changed.wait()
                    changed.clear()

        assert feed.view({}) is None
        await becomes(lambda view: isinstance(view, View) and view.healthy_for > 0.5)
        server.raw().write(KEY, "garbage")
        await becomes(lambda view: getattr(view, "reason", None) == Reason.STATE_UNREADABLE)
        server.raw().delete(KEY)
        await becomes(lambda view: isinstance(view, View))
        assert feed.view({}).healthy_for == 0
        server.process.kill()
        await becomes(lambda view: getattr(view, "reason", None) == Reason.UNREACHABLE)
        feed.close()

    asyncio.run(scenario())
