"""The C extension. It needs CPython's stable ABI alone, so one wheel serves every Python and PyTorch."""

import sys
from glob import glob

from setuptools import Extension, setup

native = Extension(
    "fusestep._native._C",
    sources=sorted(glob("src/fusestep/_native/csrc/*.c")),
    depends=glob("src/fusestep/_native/csrc/*.h"),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    extra_compile_args=[] if sys.platform == "win32" else ["-O2", "-std=c11", "-fvisibility=hidden", "-fno-plt"],
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp310"}})
