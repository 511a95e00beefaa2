import pytest

from tests.support.api import ROOT


@pytest.mark.parametrize("top", ["operator", "tests", "benchmarks", "hack"])
def test_no_folder_has_more_than_12_modules(top):
    folders = [module.parent for module in (ROOT / top).rglob("*.py") if module.name != "__init__.py"]
    assert [folder for folder in set(folders) if folders.count(folder) > 12] == []
