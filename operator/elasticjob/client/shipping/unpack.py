"""Runs in a pod's init container, with the image's own Python: unpack.py TARGET [REQUIREMENTS]

It lies beside the archive's parts, and needs only the standard library of Python 3.10.
"""

import io
import os
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path


def unpack(target: Path) -> None:
    parts = sorted(Path(__file__).parent.glob("part-*"))
    with tarfile.open(fileobj=io.BytesIO(b"".join(map(Path.read_bytes, parts))), encoding="utf-8") as archive:
        archive.extraction_filter = lambda entry, _: entry  # the job's own author has made it
        archive.extractall(target)


def install(requirements: Path, target: Path) -> None:
    """Installs the requirements in a virtual environment on top of the image's packages, and exits with pip's code.

    That needs no root, and does not download what the image already has.
    """
    home = target / "packages"
    venv.create(home, symlinks=True)
    own = sysconfig.get_path("purelib", vars={"base": str(home)}, scheme="posix_prefix")
    folders = [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    Path(own, "image.pth").write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders))
    # The image's torchrun has the image's Python in its shebang.
    (home / "bin/torchrun").write_text(f"#!{home}/bin/python\nfrom torch.distributed.run import main\nmain()\n")
    (home / "bin/torchrun").chmod(0o755)
    (temporary := target / "tmp").mkdir(exist_ok=True)  # the root file system may be read-only
    pip = [home / "bin/python", "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
    folder, variables = target / "project", {"TMPDIR": str(temporary), **os.environ}
    sys.exit(subprocess.call([*map(str, pip), "--requirement", requirements], cwd=folder, env=variables))


if __name__ == "__main__":
    unpack(Path(sys.argv[1]))
    if sys.argv[2:]:
        install(Path(sys.argv[2]), Path(sys.argv[1]))
