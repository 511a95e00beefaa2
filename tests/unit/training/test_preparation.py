from concurrent.futures import Future, wait

import torch.distributed as dist

from elasticjob.training.groups.group import Group
from elasticjob.training.preparation import Preparation


def test_a_round_that_is_slow_to_close_leaves_the_next_ones_connections_alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.port, "RANK": 0, "WORLD_SIZE": 1}
    ended, answer = Group(env), Future()
    ended.abort()
    preparation = Preparation(1, Group(env, 1), answer.set_result)
    preparation.start(ended, None)
    wait([answer], timeout=0.5)  # it has every chance to connect too early
    ended.close()
    assert answer.result(timeout=60)
    store, _ = preparation.group._prepared
    assert store.check(["addresses/0"])
