"""Step options for code that cannot be changed, and PyTorch's flags in adopted optimizers."""

import copy
import math

import pytest
import torch
from support import bits, parameters, randomise_grads, snapshot

import fusestep
from fusestep import convert, optim, patch


@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])  # the second has state from its constructor
def test_patch_gives_what_fusesteps_class_gives_with_the_same_options(name, ran):
    options, results = {"state_bits": 8, "precision": "full", "nonfinite": "skip"}, []
    for library, arguments in (torch.optim, {}), (optim, options):
        torch.manual_seed(0)
        params = parameters(5000, 3, dtype=torch.bfloat16)
        with patch(**options):
            optimizer = getattr(library, name)(params, **arguments)
        for step in range(3):
            randomise_grads(params)[1].grad[0] = math.nan if step == 1 else 1
            optimizer.step()
        assert optimizer.state[params[0]]["step"] == 2
        results.append([bits(param) for param in params])
        assert snapshot(copy.deepcopy(optimizer)) == snapshot(optimizer)
    assert results[0] == results[1]
    assert set(ran.updates()) == {"kernel"}


def test_the_innermost_patch_decides():
    with patch(state_bits=16):
        with patch(state_bits=8):
            inner = torch.optim.AdamW(parameters(3))
        outer = torch.optim.AdamW(parameters(3))
    assert not hasattr(inner, "state_bits")
    assert (convert(inner).state_bits, convert(outer).state_bits) == (8, 16)


def test_a_bad_option_patches_nothing():
    with pytest.raises(ValueError, match="state_bits must be"):
        patch(state_bits=4)
    assert not isinstance(torch.optim.SGD(parameters(1)), optim.Base)


def test_an_option_that_one_optimizer_cannot_have_is_named_and_the_script_goes_on():
    with pytest.warns(UserWarning, match="without an option .* state_bits=8 .* differentiable"), patch(state_bits=8):
        optimizer = torch.optim.Adam(parameters(5000), differentiable=True)
    assert convert(optimizer).state_bits is None


@pytest.mark.gpu
@pytest.mark.parametrize(("way", "name"), [("convert", "fused"), ("patch", "foreach")])
def test_an_adopted_optimizer_takes_kernels_whatever_its_flags_say(way, name, ran):
    flags = {name: False}
    torch.manual_seed(0)
    params = parameters(5000, 3)
    twins = copy.deepcopy(params)
    theirs = torch.optim.AdamW(twins, **flags)
    with patch() if way == "patch" else torch.enable_grad():
        ours = torch.optim.AdamW(params, **flags)
        rounding = torch.optim.SGD(parameters(5, dtype=torch.bfloat16), **flags)
    for optimizer in (ours, rounding) if way == "convert" else ():
        convert(optimizer)
    convert(rounding, precision="stochastic")  # whose random bits need a count of their own
    for _ in range(2):
        for optimizer in ours, theirs, rounding:
            optimizer.step()
        ours.load_state_dict(ours.state_dict())
        rounding.load_state_dict(rounding.state_dict())
    torch.testing.assert_close(params, twins)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert "2 of 2 parameters take kernels" in fusestep.explain(copy.deepcopy(ours))
    assert ran == {"kernel": 2 * 3}


def test_fusesteps_own_classes_still_obey_the_flags(ran):
    convert(optim.SGD(parameters(3), foreach=False), nonfinite="propagate").step()
    assert ran == {"loop": 1}
