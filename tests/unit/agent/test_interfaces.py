import os
import socket

import pytest

from elasticjob.agent import interfaces


@pytest.mark.parametrize(
    ("host_name", "chosen", "expected"),
    [("127.0.1.1", None, "lo"), ("192.0.2.1", None, None), ("127.0.1.1", "theirs", "theirs")],
    ids=["as under hostNetwork", "as in an ordinary pod", "the user's own"],
)
def test_gloo_is_given_the_pods_interface_only_where_it_would_pick_loopback(monkeypatch, host_name, chosen, expected):
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": chosen} if chosen else {})
    monkeypatch.setattr(socket, "gethostname", lambda: host_name)  # an address resolves to itself
    interfaces.choose_gloos_interface("127.0.0.1")
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_an_address_that_no_interface_has_gives_none():
    assert interfaces.interface_with("192.0.2.1") is None
