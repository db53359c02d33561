"""Says in one sentence what an installation lacks, before an import fails with a traceback or a crash."""

import sysconfig
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path


def check_requirements() -> None:
    """Raises ImportError if fusestep cannot run in this Python."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise ImportError("fusestep does not run on a free-threaded Python: use a standard build, which has the GIL.")
    if find_spec("llvmlite") is None:
        raise ModuleNotFoundError(
            "fusestep compiles its CPU kernels with llvmlite, which is missing: run `pip install llvmlite`.",
            name="llvmlite",
        )
    if PathFinder.find_spec("_C", [str(Path(__file__).with_name("_native"))]) is None:
        raise ImportError("fusestep's C extension is not built: run `pip install -e .` in the clone.")
