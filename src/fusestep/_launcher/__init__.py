"""`python -m fusestep run`: replaces this process with a plain `python script.py`, which patches itself.

Python then sets up `__main__`, `sys.argv` and `sys.path`, and ends the script, as it always does. Only the folder
`startup` is added to PYTHONPATH. Nothing here imports torch: a script may set OMP_NUM_THREADS before that happens, and
loading OpenMP can pin this process to one core.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

HELP = "run an unchanged script under patch()"

_OPTIONS: dict[str, dict[str, Any]] = {  # the keywords of `patch`
    "state_bits": {"type": int, "choices": (8, 16), "help": "keep the optimizers' state in so many bits"},
    "precision": {"choices": ("auto", "full", "stochastic"), "help": "train 16-bit weights as float32 ones train"},
    "nonfinite": {"choices": ("propagate", "skip", "raise"), "help": "what a NaN or infinite gradient does"},
    "offload": {"action": "store_true", "help": "keep the optimizers' state in host memory, and step on the CPU"},
}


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
    """Runs the script in `arguments` under plain `python`, with fusestep's `sitecustomize` first on its path."""
    parser = argparse.ArgumentParser(prog="python -m fusestep run", description=HELP, allow_abbrev=False)
    for name, settings in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    # All that follows the script's name is the script's, whatever it looks like.
    end = next((at + 1 for at in range(len(arguments)) if _is_script(arguments, at)), len(arguments))
    args = parser.parse_args(arguments[:end])
    if not (args.is_module or args.script == "-" or os.path.exists(args.script)):
        parser.error(f"there is no file {args.script}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        print(
            "fusestep: with -E, -I or -S the script cannot be patched, and runs as it is", file=sys.stderr, flush=True
        )

    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "FUSESTEP_RUN_MAIN": "1"}
    environment["FUSESTEP_RUN_OPTIONS"] = json.dumps({name: vars(args)[name] for name in _OPTIONS if name in args})
    command = [sys.executable, *interpreter_options, *["-m"] * args.is_module, *arguments[end - 1 :]]
    if os.name == "nt":  # where `exec` would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C too, and decides what follows
        code = subprocess.call(command, env=environment)
        sys.exit(code - (code >> 31 << 32))  # Python passes only a signed code on
    os.execve(sys.executable, command, environment)


def _is_script(arguments: list[str], position: int) -> bool:
    """Returns whether a word is neither one of `run`'s options nor the value of one."""
    word, before = arguments[position], arguments[position - 1] if position else ""
    is_value = before.startswith("--") and "choices" in _OPTIONS.get(before[2:].replace("-", "_"), {})
    return not is_value and (word == "-" or not word.startswith("-"))
