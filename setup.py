"""The C extension. It needs CPython's stable ABI alone, so one wheel serves every Python and PyTorch."""

import os
import shlex
import shutil
import sys
import sysconfig
from glob import glob
from pathlib import Path

from setuptools import Extension, setup


def check_toolchain():
    """Exits with one sentence, where the build would fail further on with a long log."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("fusestep does not run on a free-threaded Python: use a standard build, which has the GIL.")
    if sys.platform == "win32":  # where setuptools finds the compiler, and says if there is none
        return
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
    if not shutil.which(compiler):
        sys.exit(
            f"Building fusestep needs a C compiler, and `{compiler}` was not found: install one, or name it in CC."
        )
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        sys.exit("Building fusestep needs Python.h: install Python's headers (python3-dev on Debian and Ubuntu).")


check_toolchain()
native = Extension(
    "fusestep._native._C",
    sources=sorted(glob("src/fusestep/_native/csrc/*.c")),
    depends=glob("src/fusestep/_native/csrc/*.h"),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    extra_compile_args=["/std:c11"]
    if sys.platform == "win32"
    else ["-O2", "-std=c11", "-fvisibility=hidden", "-fno-plt"],
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp310"}})
