"""PyTorch's private API. If one of these fails on a new PyTorch, mend `_torch_internals`.

ruff's SLF rule keeps every use in that package.
"""

from operator import attrgetter

import pytest
import torch
from support import parameters

import fusestep
from fusestep import _native
from fusestep._torch_internals import optimizers
from fusestep._torch_internals.layout import tensor_layout


@pytest.mark.parametrize(
    "name",
    [
        "autograd.profiler._is_profiler_enabled",
        "_C._DisableFuncTorch",
        "_C._dispatch_keys",
        "_C._dynamo.eval_frame.get_eval_frame_callback",
        "_C._functorch.is_functorch_wrapped_tensor",
        "_C._get_dispatch_mode",
        "_C._increment_version",
        "_C._is_torch_function_mode_enabled",
        "_C._storage_Use_Count",
        "_C.DispatchKeySet.raw_repr",
        "_subclasses.fake_tensor.is_fake",
        "autograd.forward_ad._current_level",
        *(f"Tensor.{name}" for name in ("_base", "_cdata", "_indices", "_is_zerotensor", "_values")),
    ],
)
def test_private_names_exist(name):
    attrgetter(name)(torch)


def test_the_c_functions_exist():
    _native._connect()  # raises for one that is missing


def test_the_fields_that_c_reads_are_found():
    layout = tensor_layout()
    dense = torch.ones(2, 2, dtype=torch.cfloat)
    tensors = dense, dense.conj(), torch._neg_view(dense), dense.to_sparse(), dense.to("meta")
    are_visible = [not torch._C._dispatch_keys(tensor).raw_repr() & ~layout.visible_keys for tensor in tensors]
    assert are_visible == [True, True, True, False, False]
    assert len({layout.host_keys, layout.gpu_keys, layout.visible_keys}) == 3


def test_a_kernel_bumps_the_version_of_what_it_writes_and_of_its_views():
    (param,) = parameters(4)
    view, before = param.detach()[1:], (param._version, param.grad._version)
    fusestep.optim.SGD([param]).step()
    assert (param._version, view._version, param.grad._version) == (before[0] + 1, before[0] + 1, before[1])


def test_hooks_are_kept_where_we_look():
    optimizer = torch.optim.SGD(parameters(1))
    assert not optimizers.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert optimizers.has_step_hooks(optimizer)
    assert torch.optim.SGD.step.hooked is True


def test_a_scheduler_wraps_step_as_we_expect():
    optimizer = torch.optim.SGD(parameters(1))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "step" in vars(optimizer)
    assert optimizers.unwrapped_step(optimizer) is torch.optim.SGD.step


def test_the_scaler_keeps_its_records_where_we_look():
    optimizer, scaler = torch.optim.SGD(parameters(1), fused=True), torch.amp.GradScaler("cpu", 4.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)
    assert optimizers.loss_scale(scaler) == 4
    assert optimizers.scaler_record(scaler, optimizer)["found_inf_per_device"] == {torch.device("cpu"): 0}
    assert optimizers.is_called_on_overflow(optimizer)
