"""A seed that depends on the rank is recognized in a script's source, on a single process."""

import runpy
import sys
from traceback import walk_stack

import pytest

from elasticjob.training.frameworks.virtual import by_rank

SEEDS = {
    "set_seed(42)": False,
    "set_seed(42)  # on every rank": False,
    "sampler = dict(seed=0, rank=rank)\nset_seed(42)": False,
    "def main(rank):\n    set_seed(42)\nmain(rank)": False,
    "trainer = rank\nfit(trainer)": False,
    "set_seed(42 + rank)": True,
    "set_seed(\n    42 + rank\n)": True,
    "seed: int = 42 + rank\nset_seed(seed)": True,
    "offset = rank\nseed = 42\nseed += offset\nset_seed(seed)": True,
    "def fix(number):\n    set_seed(number)\nfix(42 + rank)": True,
    "set_seed(42, device_specific=True)": True,
}
INITS = {
    "init = lambda worker: worker": False,
    "own = rank\ninit = lambda worker: 100 * own + worker": True,
    "def init(worker):\n    return get_rank() + worker": False,
    "import functools\ninit = functools.partial(lambda worker, rank: worker + rank, rank=rank)": False,
}


def run(folder, source, **names):
    (script := folder / "train.py").write_text(source + "\n")
    return runpy.run_path(str(script), names | {"rank": 0}, "__main__")


@pytest.mark.parametrize(("source", "depends"), SEEDS.items())
def test_a_seed(tmp_path, source, depends):
    places = []

    def set_seed(*_, **__):
        frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
        places.append(by_rank.place_of_seed(frame for frame in frames if frame.f_code.co_filename.endswith("train.py")))

    run(tmp_path, source, set_seed=set_seed, fit=set_seed)
    assert [bool(place) for place in places] == [depends]


@pytest.mark.parametrize(("source", "depends"), INITS.items())
def test_a_worker_init_fn(tmp_path, source, depends):
    assert by_rank.keeps_its_rank(run(tmp_path, source)["init"]) == depends
