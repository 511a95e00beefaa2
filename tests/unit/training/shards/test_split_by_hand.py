"""Attached models whose ranks have different things under one name."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import elasticjob
from elasticjob.training.session import Session
from tests.support.ranks import on_ranks


def complaints(group, folder):
    def split(is_among_shards):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2, bias=False))
        if is_among_shards:
            fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
        model[1].weight.data = torch.randn(4, 4).chunk(2)[group.rank]
        return model

    def parallel():
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("model",))
        return parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())

    found = []
    builds = {"whole": lambda: split(False), "mixed": lambda: split(True), "parallel": parallel}
    for name in ("whole", "mixed", "mixed", "parallel"):
        state, build = elasticjob.State(checkpoint_dir=folder / name), builds[name]
        elasticjob.Sampler(state, 8, global_batch_size=4)
        try:
            Session(state._replica, state._checkpoints, None).run(lambda s=state, b=build: s.attach(model=b()))
            found.append("")
        except ValueError as error:
            found.append(str(error))
    return found


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    return on_ranks(2, complaints, tmp_path_factory.mktemp("saved"))


def test_a_model_that_is_split_by_hand_is_refused_at_attach_and_again_at_a_retry(by_rank):
    for found in by_rank:
        assert [text.startswith("model.1.weight differs between ranks") for text in found[:3]] == [True] * 3


def test_tensor_parallelism_needs_shared_samples_whatever_the_mesh_is_named(by_rank):
    assert all("tensor_parallel_size=2" in found[3] for found in by_rank)
