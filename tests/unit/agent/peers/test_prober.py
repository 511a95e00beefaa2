"""Probers on loopback."""

import socket
from contextlib import ExitStack, closing, suppress

import pytest

from elasticjob.agent.peers.prober import Prober
from tests.support.waiting import holds, until


class Peers:
    def __init__(self, stack):
        self.members, self.addresses, self.lost, self._stack = (), {}, {}, stack

    def locate(self, pods):
        return self.addresses

    def start(self, pod):
        prober = Prober(pod, "127.0.0.1", 10, self, lambda lost: self.lost.update({pod: lost}))
        self.add(pod, prober.port)
        return self._stack.enter_context(closing(prober))

    def add(self, pod, port):
        self.addresses[pod] = "127.0.0.1", port
        self.members += (pod,)


@pytest.fixture
def peers():
    with ExitStack() as stack:
        yield Peers(stack)


def test_a_peer_is_lost_if_it_is_gone_or_frozen_or_another_pod_has_its_address(peers):
    witness, gone = peers.start("witness"), peers.start("gone")
    until(lambda: witness.has_tried_the_members, "the first answer")
    assert not peers.lost
    gone.close()
    with socket.create_server(("127.0.0.1", 0)) as frozen:  # its kernel still accepts connections
        peers.add("frozen", frozen.getsockname()[1])
        peers.add("moved", witness.port)
        until(lambda: peers.lost.get("witness") == ("frozen", "gone", "moved"), "all three", explain=lambda: peers.lost)


def test_whatever_is_sent_to_the_port_changes_nothing(peers):
    target, _ = peers.start("target"), peers.start("witness")
    with ExitStack() as held:

        def abuse():
            for data in (b"", b"witness", b"\xff" * 60_000) * 10:
                with suppress(ConnectionError):
                    held.enter_context(socket.create_connection(("127.0.0.1", target.port))).send(data)
            return not peers.lost

        holds(abuse, "nobody to be lost", 1.2)
