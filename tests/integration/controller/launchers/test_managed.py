"""Members' sessions and the operator's feed, on a real etcd."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from torch.distributed.elastic.rendezvous import RendezvousClosedError

from elasticjob.agent.handler import Handler
from elasticjob.agent.session import EtcdSession
from elasticjob.api.terms import Reason
from elasticjob.controller.etcd import manifests as etcd
from elasticjob.controller.launchers.managed import ledger
from elasticjob.controller.launchers.managed.feed import Feed
from elasticjob.controller.membership.eviction import expired
from elasticjob.controller.planning.view import Outage, UnreachableError, View
from elasticjob.protocol import etcd_gateway, records
from elasticjob.protocol.records import Outcome, Registration, Round

TIMEOUT = 3
IDLE = Registration("127.0.0.1", 1, 1)


def member(stage, pod):
    session = EtcdSession(stage.endpoint, pod, TIMEOUT, lambda: None)
    session.publish(IDLE)
    session.start()
    stage.undo.callback(session.close)
    return session


def register_without_heartbeat(stage, pod):
    lease = int(stage.call("lease/grant", {"TTL": TIMEOUT})["ID"])
    stage.call("kv/txn", {"success": [etcd_gateway.put(records.MEMBERS + pod, records.encode(IDLE), lease)]})


@asynccontextmanager
async def following(stage):
    changed = asyncio.Event()
    feed = Feed(("127.0.0.1", stage.port), "localhost", stage.tls, TIMEOUT, lambda _: changed.set())

    async def becomes(kind, matches=lambda view: True):
        async with asyncio.timeout(30):
            while not (isinstance(view := feed.view({}), kind) and matches(view)):
                await changed.wait()
                changed.clear()
        return view

    try:
        yield feed, becomes
    finally:
        feed.close()


def test_heartbeats_write_nothing_and_closing_ends_the_lease_and_the_threads(stage):
    session = member(stage, "a")
    stage.until(lambda: stage.registration("a"), "the registration")
    revision = stage.call("kv/range", etcd_gateway.select(records.ROUND))["header"]["revision"]
    register_without_heartbeat(stage, "clock")
    stage.until(lambda: stage.registration("clock") is None, "a whole lease to pass")
    assert int(stage.call("kv/range", etcd_gateway.select(records.ROUND))["header"]["revision"]) == int(revision) + 2

    session.publish(Outcome(1, "left"))
    session.close()
    assert stage.registration("a") is None
    assert stage.read(Outcome, records.OUTCOMES + "a") == Outcome(1, "left")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("elasticjob")]


def test_a_round_written_between_the_listing_and_the_watch_is_not_missed(stage, monkeypatch):
    watch_after = etcd_gateway.watch_after

    def write_first(key, listing, **options):
        stage.put(records.ROUND, records.encode(Round(1)))
        return watch_after(key, listing, **options)

    monkeypatch.setattr(etcd_gateway, "watch_after", write_first)
    session = member(stage, "a")
    assert stage.until(lambda: session.round, "the round") == Round(1)


def test_a_member_registers_again_in_an_emptied_etcd_and_never_goes_back(stage):
    session = member(stage, "a")
    session.publish(Registration("127.0.0.1", 1, 1, round=5, running=True), Outcome(4, "failed"))
    stage.put(records.ROUND, records.encode(Round(5)))
    stage.until(lambda: session.round, "the round")

    stage.etcd.kill()
    stage.etcd.wait()
    stage.start_etcd()
    stage.put(records.ROUND, records.encode(Round(4, "abort")))
    assert stage.until(lambda: stage.registration("a"), "it to register").round == 5
    assert stage.read(Outcome, records.OUTCOMES + "a") == Outcome(4, "failed")
    assert session.round == Round(5)
    stage.put(records.ROUND, b"garbage")
    stage.put(records.ROUND, records.encode(Round(5, "drain")))
    stage.until(lambda: session.round.stop == "drain", "the watch to work again")


def test_the_handler_gives_ranks_and_a_shared_store_and_says_when_to_restart(stage):
    handlers = {pod: Handler(stage.endpoint, "run", pod, "127.0.0.1", 1, "default", TIMEOUT) for pod in "ab"}
    with ThreadPoolExecutor() as pool:
        try:
            waits = [pool.submit(handler.next_rendezvous) for handler in handlers.values()]
            stage.begin("b", "a")
            a, b = (wait.result(30) for wait in waits)
            assert (a.rank, b.rank, a.world_size) == (1, 0, 2)
            a.store.set("key", "value")
            assert b.store.get("key") == b"value"
            assert handlers["a"].num_nodes_waiting() == 0

            stage.stop("drain")
            stage.until(handlers["a"].num_nodes_waiting, "the order")
            wait = pool.submit(handlers["a"].next_rendezvous)
            assert stage.outcome("a").result == "stopped"
        finally:
            for handler in handlers.values():
                handler.shutdown()
        with pytest.raises(RendezvousClosedError):
            wait.result(30)


@pytest.mark.parametrize(("others_live", "blamed"), [(True, ["a"]), (False, [])])
def test_an_expiry_is_blamed_on_its_member_only_if_the_others_are_still_heard(stage, monkeypatch, others_live, blamed):
    monkeypatch.setattr(ledger, "RECONNECT_SECONDS", -TIMEOUT)

    async def scenario():
        async with following(stage) as (_, becomes):
            await becomes(View)
            register_without_heartbeat(stage, "a")
            (member if others_live else register_without_heartbeat)(stage, "b")
            view = await becomes(View, lambda view: "a" in view.expired)
            assert expired(view.silences, TIMEOUT) == blamed

    asyncio.run(scenario())


def test_leases_that_expire_in_a_frozen_etcd_get_nobody_evicted(stage):
    for pod in "ab":
        member(stage, pod)

    async def scenario():
        async with following(stage) as (_, becomes):
            await becomes(View, lambda view: len(view.joined) == 2)
            stage.etcd.send_signal(signal.SIGSTOP)
            assert (await becomes(Outage)).reason == Reason.UNREACHABLE
            stage.etcd.send_signal(signal.SIGCONT)

            def recovered(view):
                assert expired({pod: view.silence(pod) for pod in "ab"}, TIMEOUT) == []
                return len(view.joined) == 2 and view.healthy_for > TIMEOUT

            await becomes(View, recovered)

    asyncio.run(scenario())


def test_an_operator_that_missed_a_round_cannot_write_one(stage):
    async def scenario():
        async with following(stage) as (feed, becomes):
            await becomes(View)
            stage.put(records.OUTCOMES + "a", records.encode(Outcome(1, "failed")))
            await feed.apply(Round(2))
            assert (await becomes(View, lambda view: view.order)).order == Round(2)
            assert stage.read(Outcome, records.OUTCOMES + "a") is None

            stage.put(records.ROUND, records.encode(Round(3)))
            while feed._ledger.view(0).order != Round(3):  # noqa: ASYNC110
                await asyncio.sleep(0.01)  # the feed has it, but the decision was made before
            await feed.apply(Round(2, "abort"))
            assert stage.read(Round, records.ROUND) == Round(3)

    asyncio.run(scenario())


def test_an_order_that_etcd_refuses_counts_as_unanswered(stage):
    async def scenario():
        async with following(stage) as (feed, becomes):
            await becomes(View)
            with pytest.raises(UnreachableError, match="EtcdError"):
                await feed.apply(Round(1, cause="x" * 1_600_000))  # over etcd's limit for a request

    asyncio.run(scenario())


def test_garbage_in_place_of_the_round_is_an_outage_for_as_long_as_it_is_there(stage):
    async def scenario():
        async with following(stage) as (_, becomes):
            await becomes(View)
            stage.put(records.ROUND, b"\x80\x04cos\nsystem\n.")
            outage = await becomes(Outage)
            assert (outage.reason, "is not JSON" in outage.message) == (Reason.STATE_UNREADABLE, True)
            stage.call("kv/txn", {"success": [etcd_gateway.delete(records.ROUND)]})
            await becomes(View)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        (records.MEMBERS + "a", b'{"version":1,"host":"h","port":"1","procs":1}', "has a bad field: port"),
        (records.OUTCOMES + "a", b" " * 1_000_000, "is larger"),
        (records.MEMBERS + "a" * 100_000, records.encode(IDLE), "is larger"),
    ],
    ids=["a wrong type", "oversized", "a long key"],
)
def test_a_members_bad_record_is_reported_as_its_own_for_as_long_as_it_is_there(stage, key, value, complaint):
    async def scenario():
        async with following(stage) as (_, becomes):
            await becomes(View)
            stage.put(key, value)
            ((pod, problem),) = (await becomes(View, lambda view: view.bad_records)).bad_records.items()
            assert (set(pod), complaint in problem) == ({"a"}, True)
            stage.call("kv/txn", {"success": [etcd_gateway.delete(key)]})
            await becomes(View, lambda view: not view.bad_records)

    asyncio.run(scenario())


def test_a_feed_that_raises_is_logged_and_started_again(stage, monkeypatch, caplog):
    async def scenario():
        async with following(stage) as (_, becomes):
            await becomes(View)
            with monkeypatch.context() as patch:
                patch.setattr(ledger.Ledger, "apply", lambda *_: {}["a bug"])
                member(stage, "a")
                await becomes(Outage)
            await becomes(View, lambda view: view.joined == {"a"})

    asyncio.run(scenario())
    assert "KeyError: 'a bug'" in caplog.text


@pytest.mark.parametrize("peer_lives", [True, False])
def test_a_lost_peer_whose_heartbeats_go_on_shows_a_broken_link(stage, peer_lives):
    async def scenario():
        (member if peer_lives else register_without_heartbeat)(stage, "b")
        stage.until(lambda: stage.registration("b"), "b to register")
        async with following(stage) as (_, becomes):
            await becomes(View)
            await asyncio.sleep(0.5)  # no agent reports a peer sooner after its last heartbeat
            member(stage, "a").publish(replace(IDLE, unreachable=("b",)))

            def is_settled(view):
                return view.suspicions and (view.suspicions[0].link_broken_for is not None or "b" in view.expired)

            return "b" in (await becomes(View, is_settled)).joined

    assert asyncio.run(scenario()) == peer_lives


def restart_etcd_with(stage, monkeypatch, flag):
    command = etcd.command
    monkeypatch.setattr(etcd, "command", lambda *arguments: [*command(*arguments), flag])
    stage.etcd.kill()
    stage.etcd.wait()
    stage.start_etcd()


def test_old_revisions_are_compacted_away(stage, monkeypatch):
    restart_etcd_with(stage, monkeypatch, "--auto-compaction-retention=1s")

    def first_write_is_gone():
        stage.put(records.PROGRESS, b"")
        try:
            stage.call("kv/range", etcd_gateway.select(records.PROGRESS) | {"revision": "2"})
        except etcd_gateway.EtcdError as error:
            return "compacted" in str(error)

    assert stage.until(first_write_is_gone, "a compaction")


def test_an_etcd_that_a_job_has_filled_is_reported(stage, monkeypatch):
    restart_etcd_with(stage, monkeypatch, f"--quota-backend-bytes={2**20}")

    def refused():
        try:
            stage.put("litter", b" " * 500_000)
        except etcd_gateway.EtcdError:
            return True

    async def scenario():
        async with following(stage) as (_, becomes):
            assert await becomes(Outage) == Outage(Reason.STATE_UNREADABLE, "etcd is full")

    stage.until(refused, "etcd to fill up")
    asyncio.run(scenario())


def test_a_stream_of_steps_is_delivered_whole_but_seldom_announced(stage):
    async def scenario():
        announced = []
        feed = Feed(
            ("127.0.0.1", stage.port), "localhost", stage.tls, TIMEOUT, lambda _: announced.append(feed.view({}))
        )

        async def until_step(step):
            while not any(getattr(view.progress, "steps", 0) == step for view in announced):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

        for step in range(1, 101):
            stage.put(records.PROGRESS, records.encode(records.Progress(1, step)))
            await (until_step(1) if step == 1 else asyncio.sleep(0.005))
        await until_step(100)
        feed.close()
        return announced

    assert len(asyncio.run(asyncio.wait_for(scenario(), 30))) < 30
