"""A checksum of a dataset's samples is the same in any start, and taking it leaves a held job's dataset as it was."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from elasticjob.training.errors import UnsupportedScript
from elasticjob.training.frameworks.script_state.state import ScriptState
from elasticjob.training.frameworks.virtual import samples


class Numbers:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index + getattr(get_worker_info(), "seed", 0)


class Lines(Numbers):
    def __init__(self, file):
        self.file = file

    def __getitem__(self, _):
        return self.file.readline()


class Counting(Numbers):
    def __init__(self):
        self.count = multiprocessing.Value("i")

    def __getitem__(self, index):
        self.count.value += 1
        return index


def test_a_fork_gives_the_checksum_that_the_scripts_own_loader_would():
    for workers in (0, 1):
        found = {samples.of_dataset(DataLoader(Numbers(), num_workers=workers), isolated) for isolated in (False, True)}
        torch.rand(1)
        assert found == {samples.of_dataset(DataLoader(Numbers(), num_workers=workers), True)} - {None}


def test_reading_in_a_fork_moves_no_open_file(tmp_path):
    (path := tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(20)))
    with path.open("rb", buffering=0) as file:
        assert (samples.of_dataset(DataLoader(Lines(file)), isolated=True), file.readline()) == (None, b"0\n")


def test_a_dataset_with_shared_memory_is_not_read():
    dataset = Counting()
    assert (samples.of_dataset(DataLoader(dataset), isolated=True), dataset.count.value) == (None, 0)
    with pytest.raises(UnsupportedScript, match="shared memory"):
        samples.of_dataset(DataLoader(dataset))
    assert dataset.count.value == 0


def test_a_held_ranks_record_has_its_own_buffers_but_no_sparse_one():
    model = torch.nn.BatchNorm1d(2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    state = ScriptState([], [model])
    model(torch.ones(3, 2))
    saved = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state.export())
    model.reset_running_stats()
    state.restore_buffers(saved)
    assert (model.running_mean.tolist(), int(model.num_batches_tracked)) == (torch.full([2], 0.1).tolist(), 1)
