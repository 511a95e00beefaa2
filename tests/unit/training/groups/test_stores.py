"""A stranger who connects to a round's store learns nothing there, and nothing that it writes is believed."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from elasticjob.training.groups import group, handshake, stores
from elasticjob.training.groups.group import Group
from tests.support.keys import use_key
from tests.support.ranks import on_ranks

SOON = timedelta(milliseconds=50)


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A round's store, as a stranger can use it."""
    use_key(tmp_path, "ours", monkeypatch.setenv)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def member(server, round=1, preparation=0):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.port, "RANK": 0, "WORLD_SIZE": 1}
    return Group(env | {"ELASTICJOB_ROUND": str(round)}, preparation)


def write(server, store, method, *arguments):
    """Calls that method of a member's store, and returns the name under which the server has the new key."""
    before = set(server.list_keys())
    getattr(store, method)(*arguments)
    store.num_keys()  # a write is not acknowledged
    (name,) = set(server.list_keys()) - before
    return name


def overwrite(server, name, value):
    server.set(name, value)
    server.num_keys()


def test_it_behaves_as_torchs_own_store_does(server):
    def use(store):
        yield store.check(["a"]), store.compare_set("a", "x", "y"), store.check(["a"])
        yield store.compare_set("a", "", "1"), store.compare_set("a", "", "2"), store.compare_set("a", "1", "3")
        yield store.add("a", 4), store.add("a", -2), store.add("a", 0), store.get("a"), store.add("new", 0)
        store.multi_set(["empty", "bytes"], ["", "\0é"])
        store.append("bytes", "!")
        store.wait(["new", "empty"])
        yield store.multi_get(["empty", "bytes"]), store.check(["a", "empty"]), store.check(["a", "missing"])
        yield store.delete_key("a"), store.delete_key("a"), store.num_keys() > 0, store.clone().get("new")
        with pytest.raises(dist.DistStoreError):
            store.wait(["a"], SOON)
        store.set_timeout(SOON)
        with pytest.raises(dist.DistStoreError):
            store.get("a")

    ours = member(server).store("any")
    assert list(use(dist.PrefixStore("through C++", ours))) == list(use(dist.PrefixStore("plain", server)))


def test_ranks_that_add_at_once_each_get_another_count(server):
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: member(server).store("drain").add("heard", 1), range(32))
    assert sorted(counts) == list(range(1, 33))


def count_reads(_, port):
    """Returns how many requests for keys one rank of four makes as it prepares a group."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": dist.get_rank(), "WORLD_SIZE": 4}
    read = stores.AuthenticatedStore._read
    with mock.patch.object(stores.AuthenticatedStore, "_read", autospec=True, side_effect=read) as reads:
        Group(env, 1).prepare(None)
    return [len(call.args[1]) for call in reads.call_args_list if not call.args[1][0].endswith("all")]


def test_a_rank_reads_all_peers_addresses_at_once(server):
    assert on_ranks(4, count_reads, server.port) == [[4, 4]] * 4  # gloo's, and ours


def test_a_stranger_reads_no_name_and_no_value_of_a_prepared_group(server):
    prepared = member(server, preparation=1)
    prepared.prepare(None)
    seen = b"".join(name.encode() + server.get(name) for name in server.list_keys())
    assert len(seen) > 200
    for known in (b"127.0.0.1", bytes([127, 0, 0, 1]), b"addresses", b"arrived", b"group"):
        assert known not in seen


@pytest.mark.parametrize("forgery", ["9", "", "a flipped bit", "another key's", "an earlier round's", "another job's"])
def test_a_value_that_a_stranger_has_written_is_never_returned(server, tmp_path, monkeypatch, forgery):
    store = member(server, round=2).store("drain")
    name = write(server, store, "set", "step", "7")
    if forgery == "another job's":
        use_key(tmp_path, "theirs", monkeypatch.setenv)
    other = member(server, round=1 if forgery == "an earlier round's" else 2).store("drain")
    if forgery.endswith("'s"):
        key = "earliest" if forgery == "another key's" else "step"
        forged = server.get(write(server, other, "set", key, "9"))
    else:
        forged = (row := server.get(name))[:-1] + bytes([row[-1] ^ 1]) if forgery == "a flipped bit" else forgery
    overwrite(server, name, forged)
    for read in (store.get, lambda key: store.compare_set(key, "7", "8"), lambda key: store.add(key, 0)):
        with pytest.raises(dist.DistStoreError, match="lacks the job's key"):
            read("step")
    for read in (store.check, store.wait, store.multi_get):
        with pytest.raises(dist.DistStoreError, match="lacks the job's key"):
            read(["step"])


def test_a_stranger_cannot_raise_a_count_by_repeating_what_a_rank_has_added(server):
    store = member(server).store("drain")
    name = write(server, store, "add", "arrived", 1)
    overwrite(server, name, server.get(name) * 2)
    with pytest.raises(dist.DistStoreError, match="lacks the job's key"):
        store.add("arrived", 1)


def test_gloo_does_not_connect_to_an_address_that_a_stranger_has_published(server):
    ours = member(server).store("group")
    name = write(server, ours, "set", "0/1", "")  # where gloo looks for rank 1
    _listening = dist.ProcessGroupGloo(dist.PrefixStore("stranger", server), 0, 1)
    overwrite(server, name, server.get("stranger/0/0"))
    with pytest.raises(dist.DistError, match="lacks the job's key"):
        dist.ProcessGroupGloo(ours, 0, 2, timeout=timedelta(seconds=5))


def join_with_a_stranger(own, folder):
    """gloo's connections are made already, and it turns out that rank 2 is another job's."""
    use_key(folder, "theirs" if own.rank == 2 else "ours")
    with pytest.raises(dist.DistNetworkError, match="lacks the job's key"):
        handshake.authenticate("round-1")


def test_a_stranger_that_has_taken_a_ranks_connections_is_found(tmp_path):
    on_ranks(3, join_with_a_stranger, tmp_path)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_group_is_checked_for_strangers_before_it_is_used(server, monkeypatch, is_prepared):
    def refuse(*_):
        raise dist.DistNetworkError("a stranger")

    monkeypatch.setattr(handshake, "authenticate", refuse)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # forming sets NCCL's variables
    own = member(server)
    with pytest.raises(dist.DistNetworkError, match="a stranger"):
        own.prepare(None) if is_prepared else own.form(None, gpu=None)
    group.destroy_all()


def reduce_in_a_new_group(_):
    dist.all_reduce(total := torch.ones(1), group=dist.new_group())
    return int(total)


def test_a_script_can_make_further_groups():
    assert on_ranks(2, reduce_in_a_new_group) == [2, 2]
