"""Gives the simulated GPUs to each Python that has this folder on its path, once it imports torch."""

import sys
from importlib import import_module, machinery, util
from pathlib import Path


class AroundTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or not (spec := machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_with_gpus(module):
            import_module("simulated_gpus.counters")  # first, because torch looks for CUDA only once
            execute(module)
            for part in ("cuda", "nccl"):
                import_module(f"simulated_gpus.{part}").install()

        spec.loader.exec_module = execute_with_gpus
        return spec


sys.meta_path.insert(0, AroundTorch())
later = sys.path[sys.path.index(str(Path(__file__).parent)) + 1 :]
if hidden := machinery.PathFinder.find_spec("sitecustomize", later):
    hidden.loader.exec_module(util.module_from_spec(hidden))
