import pytest
import torch

from elasticjob.agent import counting


@pytest.mark.parametrize(
    ("flags", "default", "script", "expected"),
    [
        ("--nproc-per-node=auto", "1", "train.py", 3),
        ("--standalone --nproc_per_node cpu -m", "1", "train --lr 1", 3),
        ("", "auto", "train.py", 3),
        ("--nproc-per-node=64", "auto", "train.py", 64),
        ("", "64", "train.py --nproc-per-node auto", 64),
    ],
)
def test_only_a_count_of_the_machines_cpus_is_cut_to_the_limit(monkeypatch, flags, default, script, expected):
    monkeypatch.setenv("ELASTICJOB_CPU_LIMIT", "3")
    monkeypatch.setenv("PET_NPROC_PER_NODE", default)
    assert counting.within_limit(64, f"{flags} {script}".split(), ["-u", *script.split()]) == expected


def test_a_pod_with_more_devices_than_processes_says_so(monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(counting.log.parent, "propagate", True)
    for procs in (8, 1):
        counting.warn_of_idle_devices(procs)
    assert caplog.messages == ["This pod sees 8 devices, but trains with 1. Set procsPerNode to use more."]
