"""The node check on GPUs."""

import torch

from elasticjob.agent.node_check import devices, running


def test_healthy_gpus_pass_in_a_process_of_their_own(monkeypatch, tmp_path):
    monkeypatch.delenv("ELASTICJOB_NODE_CHECK", raising=False)
    result = running.begin(2, tmp_path)()
    assert (result.device, result.speed > 0, result.check_problem) == (torch.cuda.get_device_name(0), True, "")


def test_a_wrong_sum_within_the_node_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda.nccl, "all_reduce", lambda tensors: [tensors[0].fill_(3), tensors[1].fill_(2)])
    assert "a wrong sum" in devices.check([torch.device("cuda", 0)] * 2).check_problem
