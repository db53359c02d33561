"""Two simulated CUDA devices, for a CPU build of PyTorch. docs/architecture.md says what they can and cannot show.

Importing this package starts them if SIMULATED_GPU names a chip, such as sm_90. That must come before `import torch`.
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
