"""Between a job's processes, nothing is unpickled and no state is sent until both ends have shown the job's key."""

import os
import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from elasticjob.protocol import authentication
from elasticjob.training.connection import Connection, listen
from elasticjob.training.shards import survey
from elasticjob.training.shards.peers import Peer, Server
from elasticjob.training.shards.store import Address, Inventory, PieceStore
from tests.support.keys import use_key

unpickled = []


def note_unpickling():
    unpickled.append(True)


class Canary:
    def __reduce__(self):
        return note_unpickling, ()


@pytest.fixture(autouse=True)
def in_a_job(monkeypatch, tmp_path):
    use_key(tmp_path, "ours", monkeypatch.setenv)
    unpickled.clear()
    yield
    assert not unpickled


@contextmanager
def other_server(serve):
    """Gives the port of a server on loopback, and the future of what `serve` returns for its first connection."""

    def accept():
        with listener.accept()[0] as end:
            return serve(end)

    with listen("127.0.0.1") as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30)
        yield listener.getsockname()[1], pool.submit(accept)


def read_all(end):
    data = b""
    with suppress(ConnectionError):
        while more := end.recv(1 << 16):
            data += more
    return data


def answer_with_a_pickle(end):
    data = pickle.dumps(Canary())
    end.sendall((struct.pack("!Q", len(data)) + data).ljust(200))
    return read_all(end)


def test_a_peer_of_the_job_is_answered():
    with closing(Server(PieceStore(), "127.0.0.1")) as server:
        assert Peer(server.address).inventory() == Inventory()


def test_the_answer_of_a_stranger_at_a_lost_peers_address_is_not_unpickled():
    with other_server(answer_with_a_pickle) as (port, heard):
        assert survey.ask([Peer(Address("127.0.0.1", port, "lost"))]) == {}
    assert len(heard.result()) == 16  # only a nonce


def test_another_jobs_server_is_not_trusted_even_at_the_right_address(monkeypatch, tmp_path):
    ours, client = authentication.job_key, threading.current_thread()
    theirs = lambda purpose: ours(purpose) if threading.current_thread() is client else b"another job's"  # noqa: E731
    monkeypatch.setattr(authentication, "job_key", theirs)
    with closing(Server(PieceStore(), "127.0.0.1")) as server, pytest.raises(PermissionError):
        Peer(server.address).inventory()


def test_a_live_peer_cannot_be_passed_off_as_a_lost_one():
    with closing(Server(PieceStore(), "127.0.0.1")) as server, pytest.raises(PermissionError):
        Peer(Address(*server.address[:2], "lost")).inventory()


def test_a_client_that_knows_the_address_but_not_the_key_gets_no_answer():
    data = pickle.dumps(Canary())
    with closing(Server(PieceStore(), "127.0.0.1")) as server, socket.create_connection(server.address[:2]) as end:
        end.sendall((server.address[2].encode() + struct.pack("!Q", len(data)) + data).ljust(200))
        assert len(read_all(end)) <= 48  # a nonce, and a proof that is of no use elsewhere


def test_a_message_that_is_slipped_into_an_authenticated_connection_is_not_unpickled():
    def serve(end):
        Connection(end, 30).authenticate_client(["address"])
        data = pickle.dumps(Canary())
        end.sendall(struct.pack("!Q", len(data)) + os.urandom(32) + data)

    with (
        other_server(serve) as (port, _),
        closing(Connection(socket.create_connection(("127.0.0.1", port)), 30)) as own,
    ):
        own.authenticate_server(["address"])
        with pytest.raises(PermissionError):
            own.receive()
