"""`elasticjob-operator`, where the package may have been installed without its extra `operator`.

The first release's operator ran from a plain install, and that must keep working. So this installs what is missing,
once, into an environment of its own.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata, util
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_EXTRA_MODULES = ("kopf", "kubernetes", "prometheus_client", "etcd", "pythonjsonlogger")


def main() -> None:
    if all(map(util.find_spec, _EXTRA_MODULES)):
        from elasticjob.controller import main as operator

        operator.main()
    else:
        python = str(_python_with_the_extra())
        os.execv(python, [python, "-P", "-m", "elasticjob.controller", *sys.argv[1:]])


def _python_with_the_extra() -> Path:
    declared = (line.partition(";") for line in metadata.requires("elasticjob") or ())
    needed = [requirement for requirement, _, marker in declared if not marker or "operator" in marker]
    key = hashlib.sha256(repr([needed, sys.version, _PACKAGE]).encode()).hexdigest()[:12]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "elasticjob", f"operator-{key}")
    link = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}), "elasticjob")
    if not link.exists():
        print(f"Installing the operator's dependencies into {home}, once.", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        if subprocess.call([home / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *needed]):
            sys.exit("error: they could not be installed; install this package with its extra, as in '.[operator]'")
        link.symlink_to(_PACKAGE)
    return home / "bin/python"
