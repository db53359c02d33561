"""DeepSpeed's ZeRO on a CPU. `make test-deepspeed` installs it and runs this file, which pytest does not collect."""

import json
import os
import subprocess
import sys

import pytest
import torch

SCRIPT = """
import json, os, sys
import deepspeed, torch

stage, way = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", "file://" + os.path.abspath(way), world_size=1, rank=0)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
config = {"train_batch_size": 4, "gradient_clipping": 0.1, "zero_optimization": {"stage": stage}}
kind = torch.optim.AdamW
if way == "import":
    import fusestep
    kind, config["zero_allow_untested_optimizer"] = fusestep.optim.AdamW, True
optimizer = kind(model.parameters(), lr=0.1, eps=0.01)
if "Adafactor" in sys.argv:
    optimizer = torch.optim.Adafactor(model.parameters(), lr=0.1)
    config |= {"zero_allow_untested_optimizer": True, "bf16": {"enabled": stage == 0}}
if way == "take_over":
    import accelerate, fusestep
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config | {"train_micro_batch_size_per_gpu": 4})
    accelerator = fusestep.take_over(accelerate.Accelerator(deepspeed_plugin=plugin))
    engine, _ = accelerator.prepare(model, optimizer)
    assert isinstance(optimizer, fusestep.optim.AdamW)
else:
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
losses = []
for batch in torch.randn(5, 4, 4, generator=torch.Generator().manual_seed(1)):
    loss = engine(batch.to(model[0].weight.dtype)).square().mean()
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())
print(json.dumps(losses))
"""


def train(folder, stage, way, *more):
    (folder / "train.py").write_text(SCRIPT)
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"}
    command = [sys.executable, *["-m", "fusestep", "run"] * (way == "run"), "train.py", str(stage), way, *more]
    result = subprocess.run(command, cwd=folder, env=os.environ | alone, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(next(line for line in result.stdout.splitlines() if line.startswith("[0."))), result.stderr


@pytest.mark.parametrize(("stage", "ways"), [(1, ["run"]), (2, ["run", "import", "take_over"]), (3, ["run"])])
def test_zero_trains_as_it_would(stage, ways, tmp_path):
    theirs, _ = train(tmp_path, stage, "stock")
    for way in ways:
        ours, messages = train(tmp_path, stage, way)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
        assert way != "run" or "AdamW: 5 steps, 5 of 5 tensor updates on kernels" in messages
        assert way != "take_over" or "fusestep leaves clipping under DEEPSPEED as it is" in messages


@pytest.mark.parametrize("stage", [0, 2], ids=["bfloat16 without ZeRO", "ZeRO"])
def test_adafactor_takes_kernels_where_shapes_are_kept(stage, tmp_path):
    (theirs, _), (ours, messages) = (train(tmp_path, stage, way, "Adafactor") for way in ("stock", "run"))
    torch.testing.assert_close(ours, theirs, rtol=2**-6 if stage == 0 else 1e-5, atol=0)
    assert ("Adafactor: 6 steps, 24 of 24 tensor updates on kernels" in messages) == (stage == 0)  # DeepSpeed adds one
