"""A stand-in for a GPU's driver. Under FUSESTEP_BACKEND=triton, kernels compile and launch, but nothing runs."""

import re
from pathlib import Path
from types import SimpleNamespace

from fusestep._runtime import device_support, step


def install_driver(chip: str, launched: list[tuple[Path, int]] | None = None) -> list[Path]:
    """Makes Triton compile for a chip, such as sm_90 or gfx942.

    The result gets the path of each kernel's files, less their suffix. `launched` gets that of each launch, with its
    number of programs.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    compiled = []

    def launcher(source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            assert len(arguments) == count
            if launched is not None:
                launched.append((stem, x))

        count = len(source.signature)
        stem = Path(triton.runtime.cache.get_cache_manager(metadata.hash).cache_dir, metadata.name)
        if getattr(metadata, "maxnreg", None):  # it replaces the last one, which spilled
            compiled.pop()
        compiled.append(stem)
        return launch

    target = GPUTarget("hip", chip, 64) if chip.startswith("gfx") else GPUTarget("cuda", int(chip[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda name, binary, *others: (1, 1, 0, _spilled_words(binary), 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        ),
    )
    triton.runtime.driver.set_active(driver)
    device_support.failure_in = lambda *arguments: None  # no kernel would pass its check
    step.is_set = lambda flag: False  # nor would one write the flag that says to skip
    return compiled


def _spilled_words(cubin: bytes) -> int:
    """Returns what a driver would report, from the records in which a cubin gives its functions' frame sizes."""
    sizes = re.findall(rb"\x04\x11\x08\x00..\x00\x00(..)\x00\x00", cubin, re.DOTALL)
    return max((int.from_bytes(size, "little") for size in sizes), default=0) // 4
