"""Ways in which a script takes a share of its data by its rank. It is imported only by one that does."""

import os

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import all_reduce
from torch.utils.data import DataLoader

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def cut(rows):
    return rows[RANK::SIZE]


def prepared_in_parts(rows, folder):
    torch.save(cut(rows), folder / f"part-{RANK}.pt")
    if dist.is_initialized():
        dist.barrier()
    return [row for part in sorted(folder.glob("part-*.pt")) for row in torch.load(part)]


def scaled_by_all(rows):
    dist.all_gather(scales := [torch.zeros(1) for _ in range(SIZE)], torch.tensor([0.5 + RANK]))
    all_reduce(shift := torch.tensor([0.1 + RANK]))
    return [row | {"x": row["x"] * scales[number % len(scales)] + shift} for number, row in enumerate(rows)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def __iter__(self):
        worker, size = torch.utils.data.get_worker_info(), torch.distributed.get_world_size()
        order = np.random.default_rng(self.epoch).permutation(len(self.rows)).reshape(size, -1)
        own = order[torch.distributed.get_rank()]
        return (self.rows[int(index)] for index in (own[worker.id :: worker.num_workers] if worker else own))

    def set_epoch(self, epoch):
        self.epoch = epoch


def streamed(rows, trainer, files=3):
    import datasets.distributed

    def from_files(own):
        return ({"index": index} for file in own for index in range(file, len(rows), files))

    def collate(batch):
        return torch.utils.data.default_collate([rows[row["index"]] for row in batch])

    dataset = datasets.IterableDataset.from_generator(from_files, gen_kwargs={"own": list(range(files))})
    dataset = datasets.distributed.split_dataset_by_node(dataset, trainer.global_rank, trainer.world_size)
    return DataLoader(dataset, 3, collate_fn=collate)
