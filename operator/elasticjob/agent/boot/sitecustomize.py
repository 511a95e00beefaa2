"""Python imports this as it starts, in every process of the trainer's container.

It has to parse on any Python 3, so that it can say when one is too old.
"""

import os
import sys
from importlib import machinery, util


def _run_the_images_own() -> None:
    here = os.path.dirname(__file__)
    spec = machinery.PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_images_own()
finally:
    from elasticjob.agent.boot import startup

    startup.run()
