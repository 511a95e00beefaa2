"""A script that picks its data by its rank is recognized in its source, for a job that begins on a single process."""

import pytest

from elasticjob.training.frameworks.virtual import cuts

CUTTING = [
    'rows = rows[int(os.environ["RANK"]) :: size]',
    "data = data.shard(args.world_size, args.process_index)",
    "rank, size = dist.get_rank(), dist.get_world_size()\nstart = rank * count\nrows = rows[start : start + count]",
    'def load():\n    return load_dataset("json", data_files=f"part-{me}.json")\nme = int(os.getenv("RANK", 0))',
    "rows = [row for number, row in enumerate(rows) if number % size == trainer.global_rank]",
    "def setup(self, stage):\n    self.rows = Corpus_dataset(path, rank=self.trainer.global_rank)",
    "files = np.array_split(files, size)[dist.get_rank()]",
]
OTHERS = [
    'rank = int(os.environ["RANK"])\nif rank == 0:\n    load_dataset("json")',
    "config = LoraConfig(r=rank)\nweights = load(path)[:rank]",
    "loader = DataLoader(rows, sampler=DistributedSampler(rows, rank=dist.get_rank()))",
    "rank, size = dist.get_rank(), dist.get_world_size()\nrows = rows[: len(rows) // size * size]",
    'is_main = args.process_index == 0\nload_dataset("json", verbose=is_main)',
    'logger.info(f"Process {args.process_index}")\nset_seed(args.process_index)',
    "def training_step(self, batch):\n    return self.all_gather(batch)[self.global_rank]",
    'device = devices[int(os.environ["LOCAL_RANK"])]',
]


@pytest.mark.parametrize("source", [*CUTTING, *OTHERS])
def test_a_source(source):
    assert bool(cuts.line_in(source)) == (source in CUTTING)
