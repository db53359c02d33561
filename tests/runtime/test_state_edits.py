"""What users do to `optimizer.state` between steps has the effect that it has in PyTorch, under every storage."""

import copy
import importlib
import importlib.util
import io
import pickle
import sys
import types

import pytest
import torch
from support import bits, parameters, params_of

from fusestep import optim

BF16, F16 = torch.bfloat16, torch.float16
SHAPE, KEYS = (300, 20), ("exp_avg", "exp_avg_sq")
STORAGES = {
    "16 bits": (torch.float32, {"state_bits": 16}),
    "8 bits": (torch.float32, {"state_bits": 8}),
    "bfloat16": (BF16, {}),
    "float16": (F16, {}),
    "full": (BF16, {"precision": "full"}),
    "full float16": (F16, {"precision": "full"}),
    "stochastic in 8 bits": (BF16, {"precision": "stochastic", "state_bits": 8}),
    "full in 8 bits": (BF16, {"precision": "full", "state_bits": 8}),
}


def replace(optimizer, change_param, change_state, keys=None):
    """Puts a new parameter in place of the only one. `keys` defaults to all but `step`."""
    (old,) = params_of(optimizer)
    state, new = optimizer.state.pop(old), change_param(old.detach()).clone().requires_grad_()
    for key in keys or [key for key in state if key != "step"]:
        state[key] = change_state(state[key])
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], state


def each_moment(edit):
    def apply(optimizer):
        ((param, state),) = optimizer.state.items()
        for key in state.keys() & {*KEYS, "momentum_buffer"}:
            edit(state, key, param)

    return apply


def rows(change, keys=None, change_state=None):
    def apply(optimizer):
        (state,) = optimizer.state.values()
        replace(optimizer, change, change_state or change, keys and state.keys() & {*keys, "momentum_buffer"})

    return apply


def with_copies(tensor):
    return torch.cat([tensor, tensor[:50]])


def with_zeros(tensor):
    return torch.cat([tensor, torch.zeros(50, SHAPE[1])])


ORDER = torch.arange(SHAPE[0]) * 7 % SHAPE[0]
EDITS = {
    "assign zeros": each_moment(lambda state, key, param: state.update({key: torch.zeros_like(param)})),
    "assign zeros like it": each_moment(lambda state, key, _: state.update({key: torch.zeros_like(state[key])})),
    "zero_": each_moment(lambda state, key, _: state[key].zero_()),
    "data.zero_": each_moment(lambda state, key, _: state[key].data.zero_()),
    "assign data": each_moment(lambda state, key, _: setattr(state[key], "data", state[key].data * 0)),
    "zero a slice": each_moment(lambda state, key, _: state[key].__setitem__(slice(10, 200), 0)),
    "zero by index": each_moment(lambda state, key, _: state[key].__setitem__(ORDER[:200], 0)),
    "zero through views": each_moment(lambda state, key, _: state[key].view(-1).chunk(2)[1].detach().zero_()),
    "mask": each_moment(lambda state, key, _: state[key].mul_((ORDER % 3 == 0)[:, None])),
    "foreach": each_moment(lambda state, key, _: torch._foreach_zero_([state[key]])),
    "out": each_moment(lambda state, key, _: torch.mul(state[key], 0, out=state[key])),
    "reorder": rows(lambda tensor: tensor[ORDER]),
    "drop rows": rows(lambda tensor: tensor[ORDER[:250]]),
    "drop rows by name": rows(lambda tensor: tensor[ORDER[:250]], KEYS),
    "slice until it is small": rows(lambda tensor: tensor[5:40]),
    "clone rows": rows(with_copies),
    "clone rows by name": rows(with_copies, KEYS),
    "append zeros": rows(with_copies, change_state=with_zeros),
    "clear": lambda optimizer: optimizer.state.clear(),
}


def step(optimizer, sign, seed):
    """Takes a step, and returns what it has done to the weights."""
    (param,) = params_of(optimizer)
    torch.manual_seed(seed)
    before, scales = param.detach().double(), torch.arange(len(param))[:, None] % 5 + 1
    param.grad = (sign * scales * (1 + 0.2 * torch.rand(param.shape))).to(BF16).to(param.dtype)
    optimizer.step()
    return param.detach().double() - before


@pytest.mark.gpu
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), pytest.param("SGD", {"momentum": 0.9}, marks=pytest.mark.exhaustive)],
    ids=["AdamW", "SGD"],
)
def test_an_edit_has_its_effect(name, options, edit, storage, ran):
    (dtype, chosen), found = STORAGES[storage], []
    for package, own, more in ((optim, dtype, chosen), (torch.optim, torch.float32, {})):
        optimizer = getattr(package, name)([torch.zeros(SHAPE, dtype=own, requires_grad=True)], 0.1, **options, **more)
        for seed in range(3):
            step(optimizer, 1, seed)
        EDITS[edit](optimizer)
        optimizer.load_state_dict(optimizer.state_dict()) if edit.endswith("by name") else None
        found.append(torch.stack([step(optimizer, -0.5, seed) for seed in (3, 4)]))
    # Without the edit, most of these steps would have the other sign.
    assert (found[0] - found[1]).norm() < 0.15 * found[1].norm()
    assert set(ran) == {"kernel"} and ran["kernel"] >= 5  # decoding and encoding take kernels too


@pytest.mark.parametrize("storage", STORAGES)
def test_a_step_puts_assigned_state_back_into_its_storage(storage):
    dtype, options = STORAGES[storage]
    optimizer = optim.AdamW([torch.zeros(SHAPE, dtype=dtype, requires_grad=True)], **options)
    step(optimizer, 1, 0)
    (state,) = optimizer.state.values()
    before = {key: (type(value), value.nbytes) for key, value in state.items()}
    EDITS["assign zeros"](optimizer)
    step(optimizer, 1, 1)
    assert {key: (type(value), value.nbytes) for key, value in state.items()} == before


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "state_bits"), [("AdamW", 16), ("Adagrad", 8)])
@pytest.mark.exhaustive
def test_a_tensor_that_is_pruned_until_it_is_small_gets_full_size_state(name, state_bits, ran):
    distances = []
    for own in (state_bits, None):
        optimizer = getattr(optim, name)([torch.zeros(SHAPE, requires_grad=True)], 1e-3, state_bits=own)
        step(optimizer, 1, 0)
        EDITS["slice until it is small"](optimizer)
        distances.append(sum(step(optimizer, 1, seed) for seed in range(1000)))
        assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}
    torch.testing.assert_close(*distances, rtol=0.01, atol=0)
    assert set(ran) == {"kernel"}


def test_a_remainder_that_an_edit_has_rounded_keeps_its_sign():
    optimizer = optim.SGD([torch.ones(SHAPE, dtype=BF16, requires_grad=True)], lr=0.0, precision="full")
    step(optimizer, 1, 0)
    (state,) = optimizer.state.values()
    state["remainder"].fill_(32760)
    replace(optimizer, with_copies, lambda tensor: torch.cat([tensor, torch.zeros(50, SHAPE[1], dtype=BF16)]))
    assert optimizer.state_dict()["state"][0]["remainder"][0, 0] == 32767
    step(optimizer, 1, 1)
    assert state["remainder"][0, 0] == 32767


@pytest.fixture
def coded():
    optimizer = optim.AdamW([torch.zeros(SHAPE, requires_grad=True)], state_bits=8)
    step(optimizer, 1, 0)
    return next(iter(optimizer.state.values()))["exp_avg"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_8_bit_state_reads_as_a_tensor_does(coded, mode):
    plain = coded.clone()
    assert (type(plain), coded.dtype, coded.shape) == (torch.Tensor, torch.float32, SHAPE)
    with mode():
        for read in (
            lambda x: x.t().reshape(-1)[3:],
            lambda x: x.to("cpu", torch.float64).norm(),
            lambda x: torch.stack(x.unbind(1)),
            lambda x: torch.tensor(x[2].tolist()),
            lambda x: torch.tensor(x.detach().cpu().numpy()),
            lambda x: torch.tensor(x[1, 2].item()),
            lambda x: pickle.loads(pickle.dumps(x[:4])),
            copy.deepcopy,
        ):
            assert torch.equal(read(coded), read(plain))
        coded[0].mul_(0)
    assert bits(coded[1:]) == bits(plain[1:]) and not coded[0].any()
    assert repr(plain[1:]) in repr(coded[1:])


def test_an_element_of_8_bit_state_is_formatted_as_a_number():
    optimizer = optim.AdamW([torch.zeros(SHAPE, requires_grad=True)], state_bits=8)
    step(optimizer, 1, 0)
    (state,) = optimizer.state.values()
    assert f"{state['exp_avg'][0, 0]:.3f}" == f"{state['exp_avg'][0, 0].item():.3f}"


def test_8_bit_state_is_saved_by_itself_as_a_plain_tensor(coded):
    file = io.BytesIO()
    torch.save({"moment": coded}, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["moment"], coded)


def test_a_write_that_8_bit_state_would_lose_is_an_error(coded):
    with pytest.raises(ValueError, match="read-only"):
        coded.numpy()[0] = 0
    with pytest.raises(RuntimeError, match="assign a new tensor"):
        coded.t_()


def test_a_replaced_parameter_is_not_kept_alive_by_its_counter():
    optimizer = optim.SGD([torch.zeros(SHAPE, dtype=BF16, requires_grad=True)], momentum=0.9)
    for seed in range(3):
        step(optimizer, 1, seed)
        EDITS["reorder"](optimizer)
    step(optimizer, 1, 3)
    assert list(map(id, optimizer._hidden.counters)) == list(map(id, params_of(optimizer)))


@pytest.fixture
def gsplat(monkeypatch):
    """gsplat's strategies. Its own `__init__` imports the CUDA rasterizer, which they do not need."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("gsplat"))
    relocation = types.ModuleType("gsplat.relocation")
    package.quat_scale_to_covar_preci = None
    relocation.compute_relocation = lambda opacities, scales, **_: (opacities, scales)  # a CUDA kernel
    monkeypatch.setitem(sys.modules, "gsplat", package)
    monkeypatch.setitem(sys.modules, "gsplat.relocation", relocation)
    yield importlib.import_module("gsplat.strategy.ops")
    for name in [name for name in sys.modules if name.startswith("gsplat.") and name != "gsplat.relocation"]:
        del sys.modules[name]


def test_gsplats_densification_with_8_bit_state(gsplat, ran):
    def train(make):
        torch.manual_seed(0)
        shapes = {"means": (3,), "scales": (3,), "quats": (4,), "opacities": ()}
        splats = torch.nn.ParameterDict({name: torch.randn(4000, *shape) for name, shape in shapes.items()})
        optimizers, moves = {name: make([param]) for name, param in splats.items()}, []
        arguments = splats, optimizers, {}

        def every(nth):
            return torch.arange(len(splats["means"])) % nth == 0

        for edit in (
            lambda: gsplat.duplicate(*arguments, every(3)),
            lambda: gsplat.split(*arguments, every(4)),
            lambda: gsplat.reset_opa(*arguments, 0.01),
            lambda: gsplat.remove(*arguments, every(2)),
            lambda: gsplat.sample_add(*arguments, 1500, None),
            lambda: gsplat.relocate(*arguments, every(5), None),
            tuple,
        ):
            for name, param in [*splats.items()] * 3:
                before, param.grad = param.detach().clone(), 1 + torch.randn_like(param)
                optimizers[name].step()
                moves.append((param.detach() - before).flatten())
            splats["opacities"].data.fill_(0.5)  # gsplat draws by these, and both runs must draw alike
            edit()
        return torch.cat(moves), optimizers["means"].state_dict()["state"][0]

    (found, state), (expected, _) = train(lambda params: optim.Adam(params, state_bits=8)), train(torch.optim.Adam)
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert state["exp_avg_codes"].dtype is torch.int8
    assert set(ran) == {"kernel"} and ran["kernel"] >= 84


@pytest.mark.cpu
def test_a_float64_tensor_that_is_pruned_below_the_size_for_small_state_gets_all_its_bits():
    (large,) = parameters(4096, dtype=torch.float64)
    (optimizer := optim.SGD([large], 0.1, 0.9, state_bits=16)).step()
    buffer, (small,) = optimizer.state.pop(large)["momentum_buffer"][:9].clone(), parameters(9, dtype=torch.float64)
    optimizer.param_groups[0]["params"], optimizer.state[small] = [small], {"momentum_buffer": buffer}
    expected = 0.9 * buffer.double() + small.grad
    optimizer.step()
    assert torch.equal(optimizer.state[small]["momentum_buffer"], expected)


@pytest.mark.cpu
def test_state_that_copies_a_negative_view_of_float16_has_its_sign():
    param = torch._neg_view(torch.ones(17, dtype=torch.float16))
    param.grad, optimizer = torch.zeros(17, dtype=torch.float16), optim.AdamWScheduleFree([param])
    optimizer.train()
    optimizer.step()
    assert param.tolist() == optimizer.state[param]["z"].tolist() == [-1] * 17
