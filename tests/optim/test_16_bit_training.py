"""With no option given, every optimizer trains 16-bit weights as far as it trains float32 ones."""

import copy

import pytest
import torch
from support import ADAMW, SGD, bits, in_training, parameters, snapshot, with_grad

import fusestep
from fusestep import optim
from fusestep.optim.rules import PerElement

BF16, F16 = torch.bfloat16, torch.float16
SHAPE, STEPS = (64, 96), 400
either_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)

# Each moves a weight by some 3e-5 a step, far below half of a last place: that is 2e-3 in bfloat16 and 2e-4 in float16.
SMALL_STEPS = {
    "SGD": {"lr": 3e-2},
    "SGD with momentum": {"lr": 3e-3, "momentum": 0.9},
    "ASGD": {"lr": 3e-2, "t0": 100},
    "Adagrad": {"lr": 3e-4},
    "RowWiseAdagrad": {"lr": 3e-4},
    "Adadelta": {"lr": 3e-2},
    "Rprop": {"lr": 1e-5, "step_sizes": (1e-6, 3e-5)},
    "RMSprop with centered": {"lr": 1e-5, "centered": True},
    "Lars": {"lr": 3e-3, "momentum": 0.9, "weight_decay": 1e-5},
    "Prodigy": {"d0": 1e-6, "growth_rate": 1.01},
    "Muon": {"lr": 3e-4, "weight_decay": 0},
    "NorMuon": {"lr": 3e-4},
    "MuonAdamW": {"muon_lr": 3e-4},
}
NAMES = [
    name for name in optim.__all__ if isinstance(kind := getattr(optim, name), type) and issubclass(kind, optim.Base)
]
EVERY = sorted({*NAMES, *SMALL_STEPS} - {"Base"})


def construct(label, param, **options):
    name = label.split()[0]
    if name == "Combined":
        return optim.Combined([construct("Lion", param)], **options)
    params = [{"params": [param], "use_muon": True}] if name == "MuonAdamW" else [param]
    return in_training(getattr(optim, name)(params, **SMALL_STEPS.get(label, {"lr": 3e-5}) | options))


def distance(label, dtype, **options):
    """Returns how far each weight goes from near 1, under noisy gradients of 1e-3 that all dtypes hold exactly."""
    torch.manual_seed(0)
    start, mean = (1 + 0.25 * torch.rand(SHAPE)).to(BF16), torch.randn(SHAPE).sign()
    param = start.to(dtype, copy=True).requires_grad_()
    optimizer = construct(label, param, **options)
    for _ in range(STEPS):
        param.grad = (1e-3 * (mean + 0.5 * torch.randn(SHAPE))).to(BF16).to(F16).to(dtype)
        optimizer.step()
    state, weight = optimizer.state.get(param, {}), param.detach().float()
    if "remainder" in state:
        weight = (weight.view(torch.int32) + state["remainder"]).view(torch.float32)
    return state.get("master_weight", weight).double() - start.double()


@pytest.mark.parametrize("label", EVERY)
def test_small_steps_add_up_as_in_float32(label, ran):
    expected = distance(label, torch.float32)
    for dtype in (BF16, F16):
        found, last_place = distance(label, dtype), torch.finfo(dtype).eps
        # Unbiased rounding adds a variance of at most one last place times each step's length.
        deviation = (last_place * 2 * expected.abs().mean()).sqrt()
        assert (found - expected).square().mean().sqrt() < deviation
        assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.05)
    assert set(ran.updates()) == {"kernel"}


def test_an_explicit_none_and_an_adopted_optimizer_keep_pytorchs_rounding():
    assert not distance("AdamW", BF16, precision=None).any()
    param = with_grad(torch.ones(100, dtype=BF16))
    param.data.fill_(1)
    with fusestep.patch():
        patched = torch.optim.AdamW([param], lr=1e-4)
    converted = fusestep.convert(torch.optim.AdamW([param], lr=1e-4))
    for optimizer in (patched, converted) * 50:
        optimizer.step()
    assert param.eq(1).all()
    fusestep.convert(converted, precision="auto")
    for _ in range(100):
        converted.step()
    assert param.float().mean().item() == pytest.approx(0.99, abs=0.003)


@either_dtype
def test_schedule_free_settles_on_a_noisy_quadratic_as_in_float32(dtype):
    def loss_left(dtype):
        torch.manual_seed(0)
        target, param = 1 + torch.rand(512), torch.ones(512, dtype=dtype, requires_grad=True)
        optimizer, first = in_training(optim.AdamWScheduleFree([param], lr=3e-3)), (1 - target).square().mean()
        for noise in torch.randn(10_000, 512):
            param.grad = (param.detach().float() - target + noise).to(dtype)
            optimizer.step()
        optimizer.eval()
        return ((param.detach().float() - target).square().mean() / first).item()

    assert loss_left(dtype) == pytest.approx(loss_left(torch.float32), rel=0.1)


def test_prodigy_finds_its_rate_on_float16_adapters():
    def train(dtype):
        torch.manual_seed(0)
        down, up = (x.to(dtype).requires_grad_() for x in (torch.randn(32, 4) / 6, torch.zeros(4, 32)))
        optimizer, target = optim.Prodigy([down, up]), torch.randn(32, 4) @ torch.randn(4, 32) / 20
        for _ in range(300):
            (loss := (down.float() @ up.float() - target).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item() / target.square().mean().item()

    assert max(train(F16), train(torch.float32)) < 0.01


@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_an_optimizer_that_is_made_anew_for_each_step_favours_no_element(kind):
    param = torch.ones(2000, dtype=BF16, requires_grad=True)
    for _ in range(300):
        param.grad = (4 * torch.rand(2000) - 2).exp2().to(BF16)
        kind([param], lr=2e-4, weight_decay=0).step()
    moved = 1 - param.detach().float()
    assert moved.std() < 0.5 * moved.mean()  # some 15 last places, at random. With the same bits each time it is 4


def test_a_rule_with_no_count_decays_weights_whose_gradient_stays_zero():
    param = with_grad(torch.zeros(2000, dtype=BF16))
    param.data.fill_(1)
    optimizer = optim.SGD([param], lr=1e-2, weight_decay=1e-2)
    for _ in range(1000):
        optimizer.step()
    assert not optimizer.state
    assert param.float().mean().item() == pytest.approx(0.9048, abs=0.003)
    assert param.float().std() < 0.03


PYTORCHS = [name for name in NAMES if hasattr(torch.optim, name) and name != "SparseAdam"]


@pytest.mark.parametrize("name", PYTORCHS)
def test_bfloat16_costs_no_memory_and_adds_no_key(name):
    def saved(package):
        optimizer = getattr(package, name)(parameters((8, 8), dtype=BF16), **{"momentum": 0.9} if name == "SGD" else {})
        optimizer.step()
        return optimizer, optimizer.state_dict()

    (ours, checkpoint), (theirs, expected) = saved(optim), saved(torch.optim)
    assert checkpoint.keys() == expected.keys()
    assert checkpoint["param_groups"][0].keys() == expected["param_groups"][0].keys()
    assert checkpoint["state"][0].keys() == expected["state"][0].keys()
    wider = {key for key, value in checkpoint["state"][0].items() if value.nbytes > expected["state"][0][key].nbytes}
    assert wider == {"ASGD": {"ax"}, "Adafactor": {"row_var", "col_var"}}.get(name, set())
    for optimizer, other in ((theirs, checkpoint), (ours, expected)):
        optimizer.load_state_dict(copy.deepcopy(other))
        optimizer.step()
    assert ours.precision == "auto"


class Lookahead(optim.Base):
    state_slots = {"slow": PerElement("param"), "momentum": PerElement(), "trail": PerElement()}

    @staticmethod
    def update_rule(param, grad, state, *, pulls=True):
        state["momentum"] = 0.9 * state["momentum"] + grad
        state["slow"], state["trail"] = state["slow"].lerp(param, 0.01), state["trail"].lerp(param, 0.001)
        return (param.lerp(state["slow"], 0.1) if pulls else param) - 0.01 * state["momentum"]


@pytest.mark.parametrize(
    ("make", "dtype", "expected"),
    [
        (optim.AdamW, F16, {"exp_avg": BF16, "exp_avg_sq": BF16}),
        (optim.AdamWScheduleFree, BF16, {"z": torch.float32, "exp_avg_sq": BF16, "remainder": torch.int16}),
        (optim.AdamWScheduleFree, F16, {"z": torch.float32, "exp_avg_sq": BF16, "master_weight": torch.float32}),
        (optim.Prodigy, BF16, dict.fromkeys(["s", "p0", "exp_avg", "exp_avg_sq"], BF16) | {"remainder": torch.int16}),
        (Lookahead, BF16, {"slow": torch.float32, "momentum": BF16, "trail": torch.float32, "remainder": torch.int16}),
        (lambda p: Lookahead(p, pulls=False), BF16, {"slow": torch.float32, "momentum": BF16, "trail": torch.float32}),
    ],
)
def test_what_a_rule_gets(make, dtype, expected):
    optimizer = in_training(make(parameters(5, dtype=dtype)))
    optimizer.step()
    (state,) = optimizer.state.values()
    assert {key: value.dtype for key, value in state.items() if value.dim()} == expected


@pytest.mark.parametrize("value", [1.0003, -300.1, 3e-5, -1e-8, 65000.0])
def test_float16_rounds_without_bias_also_among_its_subnormals(value):
    class Assign(optim.Base):
        @staticmethod
        def update_rule(param, grad, state, *, value):
            return value

    (param,) = parameters(40_000, dtype=F16)
    Assign([param], value).step()
    low, high = param.double().aminmax()
    assert low < value < high == torch.nextafter(low.half(), high.half())
    assert param.double().mean().item() == pytest.approx(value, abs=4.5 * (high - low).item() / 2 / 200)


@either_dtype
def test_where_it_cannot_apply_the_step_is_pytorchs(dtype):
    dense = torch.randn(4, 4).to(dtype)
    for make, flags in (
        (lambda: dense.clone().requires_grad_().clone(), {"differentiable": True}),
        (dense.to_sparse, {}),
    ):
        found = []
        for options in ({}, {"precision": None}):
            param = make()
            param.retain_grad() if flags else None
            param.grad = make().detach()
            optim.SGD([param], lr=0.1, **flags, **options).step()
            found.append(bits(param))
        assert found[0] == found[1] != bits(dense)


def test_a_subclass_that_quantizes_its_weights_learns():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    for dtype in (torch.float32, BF16):
        model, inputs = torch.nn.Sequential(torch.nn.Linear(16, 8)).to(dtype), torch.randn(32, 16).to(dtype)
        quantize_(model, int8_weight_only_quantized_training())
        optimizer, losses = optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0), []
        for _ in range(40):
            losses.append((model(inputs) - inputs[:, :8]).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert type(model[0].weight) is not torch.nn.Parameter
        assert losses[-1] < losses[0] / 4
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("case", [SGD, ADAMW], ids=lambda case: case.name)
@pytest.mark.parametrize("precision", ["auto", "full"])
def test_float32_gradients_add_up_beside_bfloat16_weights(case, precision, ran):
    param, single = torch.ones(500, dtype=BF16, requires_grad=True), torch.ones(500, requires_grad=True)
    param.grad_dtype = torch.float32
    ours, reference = case.ours([param], lr=1e-3, precision=precision), case.ours([single], lr=1e-3)
    for _ in range(3):
        for own in (param, single):
            for weight in [1.0] + [2**-10] * 64:  # bfloat16 would lose all but the first
                (own * weight).sum().backward()
        assert param.grad.dtype is torch.float32 and torch.equal(param.grad, single.grad)
        ours.step()
        reference.step()
        ours.zero_grad(set_to_none=False)
        reference.zero_grad()
    assert (param.float() - single).mean().abs() < (2**-8 if precision == "full" else 5e-4)  # half a last place
    assert case is not SGD or ours.state[param]["momentum_buffer"].dtype is torch.float32
    before = snapshot(ours)
    ours.load_state_dict(ours.state_dict())
    assert snapshot(ours) == before
    assert ran == {"kernel": 9}  # zeroing takes one too
