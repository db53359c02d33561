"""`python -m fusestep run` puts this folder on PYTHONPATH, for ranks that the script starts by running itself again.

Were only the first rank patched, replicas would round differently and drift apart.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")  # the environment's own
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if "LOCAL_RANK" in os.environ and importlib.util.find_spec("fusestep"):
        import fusestep

        fusestep.patch()


_start()
