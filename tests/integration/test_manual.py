"""Every manifest in the docs and the examples is one that the API server accepts, and every link leads somewhere."""

import os
import re
import subprocess
import sys

import pytest
import torch
import yaml

from tests.support.api import ROOT, manifest

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
}
# Not for this API server: a patch of Argo CD's own ConfigMap, and the inputs of `convert`, which test_plugin.py tries.
# The sweep is a program, which test_client.py runs.
EXAMPLES = sorted({folder.name for folder in (ROOT / "examples").iterdir()} - {"argocd", "migration", "sweep"})


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_is_accepted(api, namespace, example):
    folder = ROOT / "examples" / example
    flag = "-k" if (folder / "kustomization.yaml").exists() else "-f"
    assert (
        "elasticjob.elasticjob.dev/" in api.kubectl("apply", "-n", namespace, "--dry-run=server", flag, folder).stdout
    )


@pytest.mark.parametrize("block", sorted(BLOCKS))
def test_each_block_of_yaml_is_a_valid_manifest_part_of_a_spec_or_set_of_values(api, namespace, block, tmp_path):
    text, body = BLOCKS[block], yaml.safe_load(BLOCKS[block])
    if text.startswith("# values.yaml"):
        (tmp_path / "values.yaml").write_text(text)
        assert api.helm("template", ROOT / "charts/elasticjob", "--values", tmp_path / "values.yaml").stdout
        return
    whole = text if "kind" in body else yaml.safe_dump(manifest(**body["spec"]))
    assert "created" in api.kubectl("apply", "-n", namespace, "--dry-run=server", "-f", "-", stdin=whole).stdout


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for file, heading in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_librarys_page_has_scripts_that_train(tmp_path):
    """Both sides of its diff, and the second with the page's evaluation and logging put in. Then the one for FSDP."""
    page = (ROOT / "docs/library.md").read_text()
    diff, evaluating = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("diff", "python"))
    plain, converted = ("\n".join(line[1:] for line in diff.split("\n") if line[:1] != other) for other in "+-")
    sharded = re.search(r"```python\n(.*?)```", page.partition("\n## Sharded models\n")[2], re.DOTALL)[1]
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for number, script in enumerate(
        [plain, converted, converted.partition("@elasticjob.run")[0] + evaluating, sharded]
    ):
        (folder := tmp_path / str(number)).mkdir()
        subprocess.run([sys.executable, "-c", script, folder], env=os.environ | alone, check=True)
        torch.testing.assert_close(torch.load(folder / "final.pt")["weight"], torch.ones(1, 8), rtol=0, atol=0.01)
