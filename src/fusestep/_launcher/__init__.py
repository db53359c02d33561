"""`python -m fusestep run`: replaces this process with a plain `python script.py`, which patches itself.

Python then sets up `__main__`, `sys.argv` and `sys.path`, and ends the script, as it always does. Only the folder
`startup` is added to PYTHONPATH. Nothing here imports torch: a script may set OMP_NUM_THREADS before that happens, and
loading OpenMP can pin this process to one core.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

HELP = "run an unchanged script under patch()"


def launch_if_asked() -> None:
    """Launches the script if fusestep is being imported for `python [options] -m fusestep run`."""
    if sys.argv[:2] != ["-m", "run"]:  # `sys.argv[0]` is "-m" while Python looks for the module
        return
    *options, module = sys.orig_argv[1 : 1 - len(sys.argv)]
    # The "m" ends a word of options, as in `-m fusestep`, `-um fusestep` or `-mfusestep`.
    word = options.pop() + module if module == "fusestep" else module
    if word.startswith("-") and word.endswith("mfusestep"):
        rest = word.removesuffix("mfusestep")
        launch(sys.argv[2:], options if rest == "-" else [*options, rest])


def launch(arguments: list[str], interpreter_options: list[str]) -> NoReturn:
    """Runs `python *interpreter_options *arguments`, with fusestep's `sitecustomize` first on its path."""
    parser = argparse.ArgumentParser(prog="python -m fusestep run", description=HELP)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args(arguments)
    if not (args.is_module or args.script == "-" or os.path.exists(args.script)):
        parser.error(f"there is no file {args.script}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        print(
            "fusestep: with -E, -I or -S the script cannot be patched, and runs as it is", file=sys.stderr, flush=True
        )

    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "FUSESTEP_RUN_MAIN": "1"}
    command = [sys.executable, *interpreter_options, *arguments]
    if os.name == "nt":  # where `exec` would return to the shell at once
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
