"""Two simulated CUDA devices, for a CPU build of PyTorch. docs/architecture.md says what they can and cannot show.

Importing this package starts them if SIMULATED_GPU names a chip, such as sm_90. That must come before `import torch`.

- `driver/` is a `libcuda.so.1`: streams, events, graphs, memory, and an interpreter of PTX. It raises an error at the
  host's next wait. `torch.cuda.synchronize()` starts with the stream last used.
- `assembler.py` and `compiler.py` take the place of `ptxas`.
- `backend/` and `cuda.py` are PyTorch's side: its operations become tasks on a stream, and run with their CPU kernels.
- `nccl.py` is a process group over Gloo that refuses what NCCL refuses, such as CPU tensors and int16.

`torch.cuda.max_memory_allocated` counts a device's bytes, and `native` counts pinned bytes, launches and waits.
`test_sabotage.py` and `test_offload_copies.py` take safeguards out of fusestep, and see the simulator notice.
"""

import os
import sys

CHIP = os.environ.get("SIMULATED_GPU", "")

if CHIP:
    if "torch" in sys.modules:
        raise RuntimeError("the simulator must be imported before torch")
    from simulator import native  # noqa: I001
    from simulator import compiler, cuda, nccl

    compiler.install(native.DRIVER)
    cuda.install(capability=divmod(int(CHIP.removeprefix("sm_")), 10))
    nccl.install()
