"""Compiles the simulator's two libraries into build/simulator, unless they are there already."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent
OUTPUT = SOURCES.parents[1] / "build" / "simulator"


def folder_for(name: str, *inputs: Path | str) -> Path:
    """Returns a folder whose name changes with the inputs."""
    contents = [item.read_bytes() if isinstance(item, Path) else item.encode() for item in inputs]
    folder = OUTPUT / f"{name}-{hashlib.sha256(b''.join(contents)).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def package_folder(name: str) -> Path:
    """Finds a package without importing it."""
    if not (spec := importlib.util.find_spec(name)):
        raise RuntimeError(f"the simulator needs {name}, which is not installed")
    return Path(spec.origin).parent


def compile_library(path: Path, sources: list[Path], *flags: str) -> Path:
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all come here at once
        if not path.exists():
            # As one unit, since reading the headers takes most of the time.
            unit = "".join(f'#include "{source}"\n' for source in sources if source.suffix == ".cpp")
            command = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", "-o", f"{path}.new"]
            subprocess.run([*command, "-xc++", "-", "-xnone", *flags], input=unit, text=True, check=True)
            os.replace(f"{path}.new", path)
    return path


def driver() -> Path:
    """Returns the path of libcuda.so.1."""
    sources = sorted((SOURCES / "driver").iterdir())
    arithmetic = ["-O2", "-fwrapv", "-frounding-math", "-ffp-contract=off"]
    headers = package_folder("triton") / "backends/nvidia/include"
    path = folder_for("driver", *sources) / "libcuda.so.1"
    return compile_library(path, sources, *arithmetic, f"-I{headers}", f"-Wl,-soname,{path.name}")


def backend() -> Path:
    """Returns the path of the library that gives PyTorch its devices. It must be loaded after the driver."""
    torch, version = package_folder("torch"), importlib.metadata.version("torch")
    if any((torch / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip")):
        raise RuntimeError(f"the simulator needs a CPU build of torch, and this {version} is built for GPUs")
    sources = sorted((SOURCES / "backend").iterdir())
    path = folder_for("backend", *sources, SOURCES / "driver/runtime.h", version, str(torch)) / "backend.so"
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    return compile_library(path, sources, f"-isystem{torch}/include", *libraries)


if __name__ == "__main__":
    backend()
    driver()
