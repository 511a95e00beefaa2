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


@pytest.fixture(autouse=True)
def _git_settings(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    settings = f"[core]\nexcludesFile = {home}/ignore\n[user]\nname = A\nemail = a@example.com\n"
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(make(home, {"config": settings, "ignore": "*.private"}) / "config"))


def git(folder, *words):
    return subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True, check=True).stdout


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def shipped(folder, *include):
    return {str(path) for path in select(folder, include).paths if not (folder / path).is_dir()}


@pytest.mark.parametrize("seed", range(12))
def test_outside_a_repository_it_ignores_what_git_would(tmp_path, seed):
    dice, names = random.Random(seed), ["a", "b", "a b", "é"]
    patterns = ["a", "b/", "/a", "*.log", "a/b", "**/é", "a b/*", "a/**/*.log", "*", "*/", "# a", "b.*", "[ab].py"]
    patterns += ["a/**", "b  ", "/*", "a\\ b"]

    def folder():
        return Path(*dice.choices(names, k=dice.randrange(3)))

    files = {"p" / folder() / f"{dice.choice(names)}.{dice.choice(['py', 'log'])}": "" for _ in range(30)}
    for place in ("p", "p" / folder(), "p" / folder()):
        lines = (dice.choice(["", "", "!"]) + pattern for pattern in dice.sample(patterns, 3))
        files[Path(place, ".gitignore")] = dice.choice(["\n", "\r\n"]).join(lines)
    found = shipped(project := make(tmp_path, files) / "p")
    git(project, "init")
    listed = git(project, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert found == {name for name in listed if not name.endswith(".gitignore")}


SECRETS = [".docker/config.json", "kaggle.json", ".env-prod", "deploy/secret.yaml"]


def warnings_for(folder, *args, **fields):
    warnings = []
    translate("job", Run(image="i", nodes=1, dir=folder, args=args, **fields), b"", warnings.append)
    return warnings


def test_of_a_repository_only_what_is_tracked_or_named_is_shipped(tmp_path):
    tracked = ["train.py", ".flake8", ":odd[*].py", "lib/été.py", "out/forced.log", "deploy/a.yaml", "removed.py"]
    folder = make(tmp_path / "repository/project", dict.fromkeys([*tracked, *SECRETS], ""))
    git(make(folder.parent, {".gitignore": "*.log\nout/"}), "init")
    git(folder, "add", "--force", ".")
    (folder / "removed.py").unlink()
    make(folder, dict.fromkeys(["api-keys.txt", "lib/new.py", "new/a.py", "out/a.py", "a.log", "mine.private"], ""))
    usual = set(tracked) - {"removed.py"}

    assert shipped(folder) == usual
    assert shipped(folder, "*.py", "!lib/") == usual | {"new/a.py", "out/a.py"}
    assert shipped(folder, "mine.private", "kaggle.json", "deploy/") == usual | {"mine.private", "kaggle.json"}
    secrets, untracked = warnings_for(folder, "train.py")
    assert "as secrets: .docker, .env-prod, deploy/secret.yaml, kaggle.json." in secrets
    assert "as untracked: lib/new.py, new/a.py, api-keys.txt. To ship one" in untracked
    assert "as untracked: lib/new.py. " in warnings_for(folder, "./new/a.py", requirements=folder / "api-keys.txt")[1]


def test_elsewhere_no_hidden_or_globally_ignored_file_is_shipped(tmp_path):
    files = ["train.py", ".hf_login", "conf/.tool/auth", "conf/.tool/settings", "mine.private", *SECRETS]
    folder = make(tmp_path / "project", dict.fromkeys(files, ""))
    assert shipped(folder) == {"train.py"}
    assert shipped(folder, "conf/.tool/settings", ".docker/config.json") == {"train.py", files[3], SECRETS[0]}
    assert "as hidden: .hf_login, conf/.tool. To ship one" in warnings_for(folder, "train.py")[1]


def test_a_repository_within_the_folder_has_its_own_tracked_files(tmp_path):
    folder = make(tmp_path / "project", {"train.py": "", "lib/a.py": ""})
    git(folder / "lib", "init")
    git(folder / "lib", "add", ".")
    git(folder / "lib", "commit", "--message=Add a")
    make(folder, {"lib/notes.txt": ""})
    assert shipped(folder) == {"train.py", "lib/a.py"}

    git(folder, "init")
    git(folder, "add", "train.py")
    assert shipped(folder) == {"train.py"}
    git(folder, "add", "lib")  # as a submodule is
    assert shipped(folder) == {"train.py", "lib/a.py"}


def test_a_folder_that_its_repository_ignores_is_shipped_as_any_other(tmp_path):
    git(make(tmp_path, {".gitignore": "build/", "build/train.py": "", "build/.hidden": ""}), "init")
    assert shipped(tmp_path / "build") == {"train.py"}


def test_a_folder_that_is_too_deep_is_refused(tmp_path):
    subprocess.run(["mkdir", "-p", tmp_path / ("d/" * 1100)], check=True)
    try:
        with pytest.raises(ClientError, match="/d has folders more than 100 deep"):
            shipped(tmp_path)
    finally:
        subprocess.run(["rm", "-r", tmp_path / "d"], check=True)  # pytest's own removal recurses


@pytest.mark.timeout(20)
@pytest.mark.parametrize("is_included", [False, True])
def test_a_pattern_with_many_stars_gives_the_result_or_an_error(tmp_path, monkeypatch, is_included):
    monkeypatch.setattr("elasticjob.client.shipping.git.MATCH_SECONDS", 1)
    pattern, names = "*a" * 20 + "*b", {"a" * 60, "a" * 20 + "b"}
    make(tmp_path, dict.fromkeys(names, "") | {".gitignore": "" if is_included else pattern})
    try:
        outcome = shipped(tmp_path, *[pattern] * is_included)
    except ClientError as error:  # from a git before 2.41
        outcome = "Simplify the one with many stars" in str(error)
    assert outcome in (True, names if is_included else {"a" * 60})


def test_without_git_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClientError, match="needs git on the PATH"):
        shipped(tmp_path)


def test_secrets_environments_and_outside_links_stay_unless_asked_for(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----"
    secrets = {".env": "", "conf/.env.local": "", "tls.key": "", "tls.pem": key, "account.json": key, "id_rsa": ""}
    others = {".env.example": "", "ca.pem": "a certificate", "keys.py": key, ".gitignore": "data/"}
    unneeded = {"env/pyvenv.cfg": "", "__pycache__/a.pyc": "", "data/a": "", "data/.env": ""}
    folder = make(tmp_path / "project", secrets | others | unneeded)
    (folder / "passwords").symlink_to("/etc/passwd")
    os.mkfifo(folder / "pipe")
    git(folder, "init")
    git(folder, "add", ".")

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
    spec, secrets = translate("job", run, b"", pytest.fail)
    assert (spec, secrets) == translate("job", run, b"", pytest.fail)
    for content in secrets.values():
        make(pod, {name: base64.b64decode(data) for name, data in content["data"].items()})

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
        ({"args": ["train.py"], "include": ["[z-a]"]}, "matches no file"),
        ({"args": "train.py"}, "args is a list"),
        ({"args": ["train.py"], "requirements": "absent.txt"}, "cannot read .*absent.txt"),
    ],
)
def test_a_job_that_could_not_start_is_refused(tmp_path, fields, complaint):
    make(tmp_path, {".gitignore": "ignored.py", "ignored.py": "", "train.py": ""})
    with pytest.raises(ClientError, match=complaint):
        translate("job", Run(image="i", nodes=1, dir=tmp_path, **fields), b"", pytest.fail)


def test_a_wildcard_names_no_secret_and_keys_are_found_by_their_contents(tmp_path):
    keys = {"id_rsa.bak": "-----BEGIN RSA PRIVATE KEY-----", "me.asc": "-----BEGIN PGP PRIVATE KEY BLOCK-----"}
    secrets = {".env": "", "credentials.json": "", "admin.conf": "current-context: a", "infra.tfstate": ""} | keys
    folder = make(tmp_path / "project", secrets | {"train.py": "", "config.json": "{}"})
    assert shipped(folder, "*", "*.json") == {"train.py", "config.json"}
    assert shipped(folder, "**/credentials.json") == {"train.py", "config.json", "credentials.json"}
