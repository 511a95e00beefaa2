"""A script that picks its data by its rank is recognized in its source, for a job that begins on a single process."""

import ast
import subprocess
import sys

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
    "rows = Corpus(path, rank=dist.get_rank())",
    "rows = make_synthetic(seed=42 + dist.get_rank())",
    "def part(rows, me, count):\n    return rows[me::count]\nrows = part(rows, dist.get_rank(), size)",
    "with state.split_between_processes(rows) as own:\n    rows = own",
    "rows = Corpus(path, dist.get_rank())",
    'rows = Corpus(f"part-{trainer.global_rank}.txt")',
    "rows = [row for row in rows if row.owner == dist.get_rank()]\nloader = DataLoader(rows)",
    "rows = odd if dist.get_rank() % 2 == 1 else even\nTrainer(train_dataset=rows)",
    "def me():\n    return dist.get_rank()\nrows = rows[me() :: size]",
    "start = 0\nstart += dist.get_rank() * count\nrows = Corpus(start)",
    "random.Random(dist.get_rank()).shuffle(rows)",
    "generator = torch.Generator().manual_seed(dist.get_rank())",
    "if dist.get_rank() > 0:\n    rows = rows[30:]\nTrainer(model, args, collator, rows)",
    "if not state.is_main_process:\n    rows.reverse()\ntrainer.fit(model, DataLoader(rows))",
    'path = "a.json" if dist.get_rank() == 0 else "b.json"\nload_dataset("json", data_files=path)',
    'lines = (root / f"part-{dist.get_rank()}").read_text()',
    'with (root / f"part-{dist.get_rank()}").open() as file:\n    rows = list(file)',
    'for name in [f"a{dist.get_rank()}", "b"]:\n    rows += read(name)',
    "device = dist.get_rank()\nrows = rows[device::size]",
    "own = Rows(first if args.process_index == 0 else rest)",
    "def train_dataloader(self):\n    if self.trainer.is_global_zero:\n        return first\n    return rest",
    "def get_seed():\n    return 42 + dist.get_rank()",
    "sampler = SubsetRandomSampler(range(dist.get_rank(), count, size))",
    "config.data.rank = dist.get_rank()",
    "own = random.Random()\nown.seed(dist.get_rank())",
    "from torch.distributed import get_rank as me\nrows = rows[me() :: size]",
    "def load(me=rank_zero_only.rank):\n    return rows[me::size]",
    "if dist.get_rank():\n    trainer.train_dataset = rest",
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
    'rank = dist.get_rank()\ndist.init_process_group(rank=rank)\ntorch.load(path, map_location=f"cuda:{rank}")',
    'options["device_map"] = {"": state.process_index}\nmodel = Model.from_pretrained(name, **options)',
    "if dist.get_rank() in (-1, 0):\n    trainer.add_callback(writer := Writer())\nTrainer(model, train_dataset=rows)",
    'logging.basicConfig(format=f"[{dist.get_rank()}]")\nwandb.init(name=os.environ["RANK"])',
    'assert dist.get_rank() < size\nos.environ.setdefault("RANK", "0")',
    "def main():\n    rank = dist.get_rank()\ndef adapt(rank):\n    return LoraConfig(r=rank)",
    "name = [now() if dist.get_rank() == 0 else None]\ndist.broadcast_object_list(name)\nargs.run_name = name[0]",
    "device = dist.get_rank() % 8\nmodel.to(device)",
    'print(json.dumps({"rank": dist.get_rank()}))',
]


def place(source, **options):
    return cuts.place_in({"train.py": ast.parse(source)}, **options)


@pytest.mark.parametrize("source", [*CUTTING, *OTHERS])
def test_a_source(source):
    assert bool(place(source)) == (source in CUTTING)


def test_the_processes_of_one_node_can_compare_all_but_what_goes_by_that_node():
    by_rank, by_node = (f'rows = rows[int(os.environ["{name}"]) :: size]' for name in ("RANK", "NODE_RANK"))
    assert [place(source, only_by_node=True) for source in (by_rank, by_node)] == [None, "train.py:1"]
    assert place("node = dist.get_rank() // 8\nrows = rows[node::size]", only_by_node=True) == "train.py:2"


def test_what_comes_after_the_training_does_not_count():
    tree = ast.parse("def main():\n    trainer.fit(model)\n    export(model, trainer.global_rank)\nmain()")
    assert cuts.place_in({"train.py": tree}) == "train.py:3"
    cuts.drop_what_follows(tree, "main", 2)
    assert cuts.place_in({"train.py": tree}) is None


def test_a_stream_may_take_its_share_but_not_be_shuffled_by_the_rank():
    source = "rank = dist.get_rank()\nrows = split_dataset_by_node(rows, rank, size)"
    assert place(source, of_a_stream=True) is None
    assert place(f"{source}\nrows = rows.shuffle(seed=rank)", of_a_stream=True) == "train.py:3"


def test_the_rank_is_followed_through_the_modules_of_an_installed_package_that_runs_the_script(tmp_path):
    (tmp_path / "recipe-1.0.dist-info").mkdir()
    (package := tmp_path / "recipe").mkdir()
    (package / "__init__.py").write_text("import os\nME = int(os.getenv('RANK', 0))")
    (package / "data.py").write_text("from recipe import ME\nrows = range(8)[ME::2]")
    (package / "train.py").write_text(
        f"import recipe.data, {cuts.__name__} as cuts\nprint(cuts.place_in_script(False, False))"
    )
    assert subprocess.check_output([sys.executable, "-m", "recipe.train"], cwd=tmp_path, text=True) == "data.py:2\n"
