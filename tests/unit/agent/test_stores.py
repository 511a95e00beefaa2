import socket

import pytest

from elasticjob.agent.stores import start_store


@pytest.mark.parametrize(("host", "elsewhere"), [("10.0.0.1", True), ("127.0.0.1", False)])
def test_only_a_store_for_loopback_listens_on_its_own_address_alone(host, elsewhere):
    store = start_store(host)
    store.set("key", "value")
    assert store.get("key") == b"value"
    with socket.socket() as client:
        assert (client.connect_ex(("127.0.0.2", store.port)) == 0) == elsewhere
