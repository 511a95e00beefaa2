"""Copies the agent into a pod's volume. An init container runs this: `python -m elasticjob.agent.install DIR`."""

import shutil
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_INJECTED = ("protocol", "agent", "training")


def install(home: Path) -> None:
    """Lays out the agent under `home`. A newer operator runs this in older images, so those paths must not change."""

    def copy(source: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)  # bytecode is valid only for a source with the same modification time
        target.chmod(0o755)

    # The bytecode spares each process from compiling, if the image has the operator's release of Python.
    kinds = "*.py", f"*.{sys.implementation.cache_tag}.pyc"
    modules = [file for name in _INJECTED for kind in kinds for file in (_PACKAGE / name).rglob(kind)]
    for source in (_PACKAGE / "__init__.py", *modules):
        copy(source, home / "lib/elasticjob" / source.relative_to(_PACKAGE))
    copy(_PACKAGE / "agent/boot/sitecustomize.py", home / "lib/sitecustomize.py")
    copy(_PACKAGE / "agent/bin/launch", home / "launch")
    copy(_PACKAGE / "agent/bin/torchrun", home / "bin/torchrun")
    (home / "run").mkdir(exist_ok=True)
    (home / "run").chmod(0o777)  # the trainer may run as any user


if __name__ == "__main__":
    install(Path(sys.argv[1]))
