"""Runs an unchanged script under `patch()`."""

import os
import runpy
import sys
from pathlib import Path

from fusestep._integrations.patching import patch
from fusestep._runtime import updating


def run(script: str, arguments: list[str], is_module: bool) -> None:
    """Ends with a line on what took kernels, however the script ends."""
    tally = updating.tally = updating.Tally()
    sys.argv = [script, *arguments]
    startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    patch()
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(os.path.abspath(script), run_name="__main__")
    finally:
        sys.stdout.flush()
        counts = f"{tally.kernel_steps:,} of {tally.steps:,} steps and {tally.kernel_tensors:,} of {tally.tensors:,}"
        hint = "" if tally.steps else "; no optimizer that fusestep has was stepped in this process"
        print(f"fusestep: {counts} tensor updates took kernels{hint}", file=sys.stderr)
