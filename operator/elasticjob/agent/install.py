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
        shutil.copyfile(source, target)
        target.chmod(0o755)

    modules = [module for name in _INJECTED for module in (_PACKAGE / name).rglob("*.py")]
    for source in (_PACKAGE / "__init__.py", *modules):
        copy(source, home / "lib/elasticjob" / source.relative_to(_PACKAGE))
    copy(_PACKAGE / "agent/boot/sitecustomize.py", home / "lib/sitecustomize.py")
    copy(_PACKAGE / "agent/bin/launch", home / "launch")
    copy(_PACKAGE / "agent/bin/torchrun", home / "bin/torchrun")
    (home / "run").mkdir(exist_ok=True)
    (home / "run").chmod(0o777)  # the trainer may run as any user


if __name__ == "__main__":
    install(Path(sys.argv[1]))
