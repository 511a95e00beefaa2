import pytest

from elasticjob.agent import cpus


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
    assert cpus.within_limit(64, f"{flags} {script}".split(), ["-u", *script.split()]) == expected
