import re

import pytest
import torch
from support import ADAGRAD, ADAM, parameters, snapshot, with_grad

import fusestep


def rows(optimizer):
    """Each parameter's path and reason, by name."""
    cells = [re.split(r"  +", line.strip()) for line in fusestep.explain(optimizer).splitlines()[1:]]
    return {name: ": ".join(rest) for name, _, *rest in cells}


def test_each_parameter_gets_its_path_and_reason():
    base = torch.ones(9)
    params = {
        "plain": parameters(3)[0],
        "waiting": torch.ones(3, requires_grad=True),
        "frozen": torch.ones(3),
        "rows": with_grad(torch.ones(3).to_sparse()),
        "sparse": with_grad(torch.ones(3, 2).to_sparse()),
        "meta": with_grad(torch.ones(3, device="meta")),
        "transposed": with_grad(torch.ones(2, 3).T),
        "conjugate": with_grad(torch.ones(3, dtype=torch.complex64).conj()),
        "left": base[:5].requires_grad_(),
        "right": base[4:].requires_grad_(),
        "wrong": parameters(3)[0],
    }
    params["alias"] = params["plain"].detach()
    params["wrong"].grad.data = torch.ones(4)
    optimizer = ADAGRAD.ours(params.items())
    optimizer.add_param_group({"params": [("chosen", parameters(3)[0])], "fused": False})
    found = rows(optimizer)
    assert found.pop("left") == found["right"]
    assert found.pop("right").startswith("kernel: once it has a gradient; by itself, as it shares a range of memory")
    assert found == {
        "plain": "kernel",
        "waiting": "kernel: once it has a gradient",
        "frozen": "none: it is frozen",
        "alias": "none: it is frozen",
        "rows": "kernel",
        "sparse": "sparse: its gradient is sparse",
        "meta": "PyTorch's: it is on meta, and kernels run on CPUs, CUDA and ROCm",
        "transposed": "foreach: its gradient has strides (1, 3), but the parameter has (2, 1)",
        "conjugate": "foreach: its gradient is a lazily conjugated view",
        "wrong": "error: its gradient has shape (4,), but the parameter has (3,)",
        "chosen": "foreach: fused=False",
    }
    assert fusestep.explain(optimizer).startswith("Adagrad: 5 of 13 parameters take kernels")


def test_explaining_changes_nothing_and_foretells_the_step(ran):
    optimizer = ADAM.ours([*parameters(3, 4), with_grad(torch.ones(2, 3).T)])
    before = snapshot(optimizer)
    paths = [row.partition(":")[0] for row in rows(optimizer).values()]
    assert snapshot(optimizer) == before
    assert not optimizer.state
    optimizer.step()
    assert sorted(ran.elements()) == sorted(paths)


def test_other_optimizers():
    assert fusestep.explain(torch.optim.SGD(parameters(3))).endswith("not been converted. Pass it to fusestep.convert")
    with pytest.raises(TypeError, match="optimizer must be"):
        fusestep.explain(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("state_bits", [8, 16])
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "AdamWScheduleFree", "AdEMAMix"])
def test_state_that_stays_wider_than_asked_is_named(name, state_bits):
    large, small = parameters(8192, 3)
    optimizer = getattr(fusestep.optim, name)([("large", large), ("small", small)], state_bits=state_bits)
    getattr(optimizer, "train", tuple)()
    before = rows(optimizer)
    optimizer.step()
    wide = {key for key, value in optimizer.state[large].items() if value.nbytes > 1.1 * 8192 * state_bits / 8}
    assert set(re.findall(rf"'(\w+)' needs more than {state_bits} bits", before["large"])) == wide
    assert before["small"] == "kernel"
    assert wide or name != "AdamWScheduleFree"
