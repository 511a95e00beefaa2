"""A `worker_init_fn` that keeps its rank is recognized in a script's source."""

import runpy

import pytest

from elasticjob.training.frameworks.virtual import by_rank

INITS = {
    "init = lambda worker: worker": False,
    "own = rank\ninit = lambda worker: 100 * own + worker": True,
    "def init(worker):\n    return get_rank() + worker": False,
    "import functools\ninit = functools.partial(lambda worker, rank: worker + rank, rank=rank)": False,
}


def run(folder, source):
    (script := folder / "train.py").write_text(source + "\n")
    return runpy.run_path(str(script), {"rank": 0}, "__main__")


@pytest.mark.parametrize(("source", "depends"), INITS.items())
def test_a_worker_init_fn(tmp_path, source, depends):
    assert by_rank.keeps_its_rank(run(tmp_path, source)["init"]) == depends
