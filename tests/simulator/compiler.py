"""Points Triton at the simulated driver. Its compiler runs as for a real chip, all but the last stage."""

from pathlib import Path

import triton
from triton.backends.nvidia.compiler import CUDABackend

from simulator import assembler, build


def install(driver: Path) -> None:
    CUDABackend.make_cubin = lambda backend, ptx, *options: assembler.assemble(ptx)
    # Not through the environment: a child process may compile for real chips, and must not find these kernels.
    triton.knobs.propagate_env = False
    triton.knobs.cache.dir = str(build.folder_for("kernels", Path(assembler.__file__)))
    triton.knobs.nvidia.libcuda_path = str(driver.parent)
    triton.knobs.compilation.disable_line_info = True
    triton.knobs.propagate_env = True
