"""What of a folder is shipped, and what comes out in a pod."""

import base64
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from elasticjob.client.errors import ClientError
from elasticjob.client.run import Run, translate
from elasticjob.client.shipping.selection import select


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def shipped(folder, *include):
    return {str(path) for path in select(folder, include).paths if not (folder / path).is_dir()}


@pytest.mark.parametrize("seed", range(40))
def test_it_ignores_what_git_ignores(tmp_path, seed):
    dice, names = random.Random(seed), ["a", "b", "a b", "é"]
    patterns = ["a", "b/", "/a", "*.log", "a/b", "**/é", "a b/*", "a/**/*.log", "*", "*/", "# a", "b.*", "[ab].py"]
    patterns += ["a/**", "b  ", "/*", "a\\ b"]

    def folder():
        return Path(*dice.choices(names, k=dice.randrange(3)))

    files = {"p" / folder() / f"{dice.choice(names)}.{dice.choice(['py', 'log'])}": "" for _ in range(30)}
    for place in ("p", "p" / folder(), "p" / folder()):
        lines = (dice.choice(["", "", "!"]) + pattern for pattern in dice.sample(patterns, 3))
        files[Path(place, ".gitignore")] = dice.choice(["\n", "\r\n"]).join(lines)
    make(tmp_path, files | {".gitignore": "p/é/\nb.py"})
    git = ["git", "-c", "core.excludesFile=/dev/null", "-C", tmp_path]
    subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output([*git, "-C", "p", "ls-files", "-z", "--others", "--exclude-standard"], text=True)
    assert shipped(tmp_path / "p") == set(listed.split("\0")[:-1])


def test_secrets_environments_and_outside_links_stay_unless_asked_for(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----"
    secrets = {".env": "", "conf/.env.local": "", "tls.key": "", "tls.pem": key, "account.json": key, "id_rsa": ""}
    others = {".env.example": "", "ca.pem": "a certificate", "keys.py": key, ".gitignore": "data/"}
    unneeded = {"env/pyvenv.cfg": "", "__pycache__/a.pyc": "", ".git/HEAD": "", "data/a": "", "data/.env": ""}
    folder = make(tmp_path / "project", secrets | others | unneeded)
    (folder / "passwords").symlink_to("/etc/passwd")
    os.mkfifo(folder / "pipe")

    assert shipped(folder) == others.keys()
    assert shipped(folder, "/.env", "data/a") == others.keys() | {".env", "data/a"}
    assert shipped(folder, "./data/") == others.keys() | {"data/a"}
    warnings = []
    translate("job", Run(image="i", nodes=1, dir=folder, args=["keys.py"]), b"", warnings.append)
    assert all(name in warnings[0] for name in secrets)
    assert "passwords" in warnings[1]


def test_a_pod_gets_the_same_files_modes_and_links(tmp_path):
    files = {"été 1/ü.py": b"1", "run.sh": b"2", "x" * 200 + "/" + "y" * 200: random.Random(0).randbytes(1_500_000)}
    folder, pod = make(tmp_path / "project", files), tmp_path / "pod"
    (folder / "run.sh").chmod(0o700)
    (folder / "empty").mkdir()
    (folder / "empty/../link").symlink_to(folder / "été 1")
    run = Run(image="i", nodes=1, dir=folder, args=["./run.sh"])
    spec, config_maps = translate("job", run, b"", pytest.fail)
    assert (spec, config_maps) == translate("job", run, b"", pytest.fail)
    for content in config_maps.values():
        make(pod, content.get("data", {}) | {name: base64.b64decode(v) for name, v in content["binaryData"].items()})

    subprocess.run([sys.executable, pod / "unpack.py", pod], env={"LC_ALL": "C"}, check=True)
    project = pod / "project"
    assert {name: (project / name).read_bytes() for name in files} == files
    assert [(project / name).stat().st_mode & 0o777 for name in ("run.sh", "été 1/ü.py", "empty")] == [
        0o755,
        0o644,
        0o755,
    ]
    assert (project / "link").readlink() == Path("été 1")


@pytest.mark.parametrize("is_compressible", [False, True])
def test_too_much_is_refused_with_the_largest_files(tmp_path, is_compressible):
    make(tmp_path, {"train.py": "", "data/small.bin": b"1" * 1_000_000})
    with (tmp_path / "model.pt").open("wb") as file:
        file.truncate(10**11) if is_compressible else file.write(random.Random(0).randbytes(26_000_000))
    with pytest.raises(ClientError, match=r"limit is 25 MB(?s:.*)MB  model.pt\n +1.0 MB  data/small.bin"):
        translate("job", Run(image="i", nodes=1, dir=tmp_path, args=["train.py"]), b"", pytest.fail)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"args": ["absent.py"]}, "absent.py in .* does not exist"),
        ({"args": ["ignored.py"]}, "is left out; name it with --include"),
        ({"script": __file__}, "is not in"),
        ({"args": ["train.py"], "include": ["absent"]}, "--include absent matches no file"),
        ({"args": ["train.py"], "include": ["[z-a]"]}, "pattern that can't be read"),
        ({"args": "train.py"}, "are lists"),
        ({"args": ["train.py"], "requirements": "absent.txt"}, "cannot read .*absent.txt"),
    ],
)
def test_a_job_that_could_not_start_is_refused(tmp_path, fields, complaint):
    make(tmp_path, {".gitignore": "ignored.py", "ignored.py": "", "train.py": ""})
    with pytest.raises(ClientError, match=complaint):
        translate("job", Run(image="i", nodes=1, dir=tmp_path, **fields), b"", pytest.fail)
