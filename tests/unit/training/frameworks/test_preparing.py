"""A script whose ranks share out work while they load is told apart from one in which rank 0 does it all."""

import numpy
import pytest
import torch
import torch.distributed as dist

from elasticjob.agent.in_worker import reports
from elasticjob.training.errors import NeedsFullSize
from elasticjob.training.frameworks.preparing import refusing_shared_work

SHARING = {
    "a barrier": lambda folder: dist.barrier(),
    "a text": lambda folder: (folder / "part-00001.jsonl").write_text(""),
    "a tensor": lambda folder: torch.save(1, folder / "features_rank1.pt"),
    "an array": lambda folder: numpy.save(folder / "1.npy", [1]),
}


@pytest.mark.parametrize("work", SHARING.values(), ids=SHARING)
def test_it_needs_the_full_size_before_it_has_written_anything(tmp_path, work):
    with pytest.raises(NeedsFullSize), refusing_shared_work(rank=1):
        work(tmp_path)
    assert not list(tmp_path.iterdir())


def test_other_files_and_a_ranks_log_are_written(tmp_path):
    names = ["config.json", "gpt-1.5b.txt", "part-11.txt", "rank1.log"]
    (folder := tmp_path / "out").mkdir()
    with refusing_shared_work(rank=1):
        for name in names:
            (folder / name).write_text("")
    assert sorted(path.name for path in folder.iterdir()) == names


def test_the_report_to_the_agent_is_not_the_scripts_file(tmp_path):
    with refusing_shared_work(rank=0):
        reports._write_error(str(tmp_path / "worker0"), ValueError("Why."))
    assert "Why." in (tmp_path / "worker0.error").read_text()
