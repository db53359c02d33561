"""A stand-in for a GPU's driver. Under FUSESTEP_BACKEND=triton, kernels compile and launch, but nothing runs."""

from pathlib import Path
from types import SimpleNamespace

from fusestep._runtime import device_support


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
        compiled.append(stem)
        return launch

    target = GPUTarget("hip", chip, 64) if chip.startswith("gfx") else GPUTarget("cuda", int(chip[3:]), 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
        ),
    )
    triton.runtime.driver.set_active(driver)
    device_support.failure_in = lambda *arguments: None  # no kernel would pass its check
    return compiled
