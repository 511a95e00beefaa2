"""A `checkpoint_dir` whose name looks like a pattern."""

import fsspec
import pytest

from elasticjob.training.storage.backends import Mounted, Remote
from elasticjob.training.storage.folder import Folder
from elasticjob.training.storage.record import Record

FILES = [
    "step-000000001.sharded/.metadata",
    "step-000000001.sharded/0.distcp",
    *(f"step-00000000{n}.pt" for n in "234"),
]


@pytest.mark.parametrize("protocol", ["memory", "file"])
@pytest.mark.parametrize("name", ["width=[64]", "width=?", "width=*"])
def test_pruning_and_putting_aside_touch_this_runs_files_and_no_others(tmp_path, protocol, name):
    files = fsspec.filesystem(protocol)
    own, other = (Remote(f"{protocol}://{tmp_path}/{run}") for run in (name, "width=6"))
    for backend in (own, other):
        for file_name in FILES:
            with backend.writing(file_name) as file:
                file.write(file_name.encode())
    folder = Folder(own, "job")
    folder.add(Record(3, FILES[-2], "job"))
    folder.put_aside(Record(4, FILES[-1], None))
    folder.prune(saved=3, keep=1)
    assert sorted(own.listing()) == ["step-000000003.job.record", "step-000000003.pt", "step-000000004.torn"]
    assert files.cat_file(f"{tmp_path}/{name}/step-000000004.torn") == FILES[-1].encode()
    assert files.find(f"{tmp_path}/width=6") == sorted(f"{tmp_path}/width=6/{file_name}" for file_name in FILES)


def test_a_file_that_cannot_be_looked_up_is_not_taken_for_missing(tmp_path):
    """Pruning would take its checkpoint for an unfinished one."""
    (tmp_path / "step-000000001.sharded").mkdir()
    (tmp_path / FILES[0]).symlink_to(tmp_path / FILES[0])
    (folder := Folder(Mounted(tmp_path), "job")).add(Record(1, "step-000000001.sharded", "job"))
    with pytest.raises(OSError, match="symbolic links"):
        folder.prune(saved=1, keep=1)
    assert (tmp_path / FILES[0]).is_symlink()
