"""One release into a registry on loopback, and each of its parts used as a user would."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import urllib3
import yaml

from tests.support import servers
from tests.support.api import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1200)

TOOLS = Path(os.environ["RELEASE_TOOLS"])
VERSION, AS_PIP_HAS_IT = "7.8.9-rc.1", "7.8.9rc1"
PYTHON = "docker.io/library/python:3.11-slim"
# Unlike in other tests, pip has to find its index.
VARIABLES = {"CONTAINERS_STORAGE_CONF": str(TOOLS.with_name("images") / "storage.conf"), "RES_OPTIONS": ""}


def run(*words, **variables):
    result = subprocess.run(
        list(map(str, words)), env=os.environ | VARIABLES | variables, capture_output=True, text=True
    )
    assert not result.returncode, result.stderr
    return result.stdout.strip()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("registry"), servers.free_port()
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    config = {"version": 0.1, "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    command = [str(TOOLS / "tools/usr/bin/docker-registry"), "serve", folder / "config.yaml"]
    with servers.running(command, folder / "log"):
        until(lambda: servers.is_listening(port), "the registry")
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="module")
def base_image(registry):
    """The stand-in for the public one, for both architectures."""
    container = run("buildah", "from", "--arch=arm64", "scratch")
    run("buildah", "add", container, TOOLS / "arm64", "/")
    arm = run("buildah", "commit", "--rm", container)
    both = run("buildah", "manifest", "create", f"python-{os.getpid()}")
    for image in (arm, run("buildah", "images", "--quiet", "--no-trunc", PYTHON).removeprefix("sha256:")):
        run("buildah", "manifest", "add", both, f"containers-storage:{image}")
    run("buildah", "manifest", "push", "--all", "--rm", "--tls-verify=false", both, f"docker://{registry}/python:3")
    return f"{registry}/python:3"


@pytest.fixture(scope="module")
def files(registry, base_image, tmp_path_factory):
    """The build has no network, so this machine's pip fetches for it."""
    folder, wheels = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("wheels")
    download = [sys.executable, "-m", "pip", "download", "--dest", wheels, "--no-deps"]
    for machine in ("x86_64", "aarch64"):
        platforms = [f"--platform=manylinux{kind}_{machine}" for kind in ("2014", "_2_28", "_2_34")]
        run(*download, *platforms, "--python-version=3.11", "-r", ROOT / "requirements/operator.txt")
    run(*download[:-1], "setuptools", "wheel")
    (wheels / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    options = f"-v {wheels}:/wheels:ro -v {wheels}/pip.conf:/etc/pip.conf:ro"
    run(
        ROOT / "hack/release/publish",
        f"v{VERSION}",
        registry,
        "https://example.com/v",
        folder,
        BUILD_OPTIONS=options,
        PYTHON_IMAGE=base_image,
    )
    return folder


def test_a_tag_that_is_no_version_is_refused_before_anything_is_built(tmp_path):
    result = subprocess.run([ROOT / "hack/release/publish", "v1.2", "", "", tmp_path], capture_output=True, text=True)
    assert (result.returncode, "v1.2 is not of the form" in result.stderr) == (1, True)


def test_the_chart_names_the_image_of_its_own_version(registry, files):
    rendered = run("helm", "template", f"oci://{registry}/charts/elasticjob", "--version", VERSION, "--plain-http")
    assert rendered.count(f"{registry}/elasticjob:{VERSION}") == 2  # the operator's and the agent's


@pytest.mark.parametrize(("architecture", "machine"), [("amd64", "x86_64"), ("arm64", "aarch64")])
def test_the_image_installs_the_agent_and_starts_the_operator_as_any_user(registry, files, architecture, machine):
    accept = {"Accept": "application/vnd.oci.image.index.v1+json"}
    index = urllib3.request("GET", f"http://{registry}/v2/elasticjob/manifests/{VERSION}", headers=accept).json()
    (digest,) = (entry["digest"] for entry in index["manifests"] if entry["platform"]["architecture"] == architecture)
    container = run("buildah", "from", "--tls-verify=false", f"{registry}/elasticjob@{digest}")
    try:
        root, config = Path(run("buildah", "mount", container)), json.loads(run("buildah", "inspect", container))
        shutil.copy(TOOLS / f"tools/usr/bin/qemu-{machine}-static", root / "emulator")
        (root / "elasticjob").mkdir()
        (root / "elasticjob").chmod(0o777)
        variables = dict(entry.split("=", 1) for entry in config["OCIv1"]["config"]["Env"] if "PYTHON" in entry)
        python = ["chroot", "--userspec=1000720000:0", root, "/emulator", "/usr/bin/python"]
        assert run(*python, "-c", "import platform; print(platform.machine())") == machine
        run(*python, "-m", "elasticjob.agent.install", "/elasticjob", **variables)
        assert (root / "elasticjob/launch").exists()
        assert "--kubeconfig" in run(*python, "-m", "elasticjob.controller", "--help", **variables)
    finally:
        run("buildah", "rm", container)


def test_the_krew_manifest_describes_an_archive_that_installs_the_wheel_and_runs(files, tmp_path):
    spec = yaml.safe_load((files / "elasticjob.yaml").read_text())["spec"]
    (platform,) = spec["platforms"]
    archive = files / platform["uri"].removeprefix("https://example.com/v/")
    assert (spec["version"], platform["sha256"]) == (f"v{VERSION}", hashlib.sha256(archive.read_bytes()).hexdigest())
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path / "store", filter="data")
    (link := tmp_path / "kubectl-elasticjob").symlink_to(tmp_path / "store" / platform["bin"])
    assert run(link, "--version").endswith(VERSION)
    assert (files / f"elasticjob-{AS_PIP_HAS_IT}-py3-none-any.whl").exists()
