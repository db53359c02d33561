"""Muon and MuonAdamW, against the same mathematics on singular values in float64, and against PyTorch's."""

import copy
import inspect
import math
import pickle
from collections import defaultdict
from functools import partial

import pytest
import torch
from support import Case, bits, parameters, plain, randomise_grads, snapshot, started_scaler, wide, with_grad
from torch import nn
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import fusestep
from benchmarks.references import reference
from fusestep import optim
from fusestep._runtime import matrices
from fusestep.optim import _newton_schulz
from fusestep.optim.rules import PerColumn, PerElement, PerRow

SHAPES = [(12, 40), (40, 12), (16, 16), (12, 40), (1, 7)]
(INFO,) = [info for info in optim_db if info.optim_cls is torch.optim.Muon]


@pytest.fixture(autouse=True)
def float32_products(monkeypatch):
    """Tests that hold results to float32's accuracy must pass on any processor."""
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: False)


def orthogonalized(update, ns_coefficients=(3.4445, -4.775, 2.0315), ns_steps=5, eps=1e-7, **_):
    matrix, (a, b, c) = wide(update).flatten(1), ns_coefficients
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=eps), full_matrices=False)
    for _ in range(ns_steps):
        values = a * values + b * values**3 + c * values**5
    return (left * values @ right).view(update.shape)


class Exact:
    """Follows an optimizer's Muon groups on float64 copies."""

    def __init__(self, optimizer):
        self.groups = [group for group in optimizer.param_groups if group.get("use_muon", True)]
        self.weights = {param: wide(param) for group in self.groups for param in group["params"]}
        self.buffers = {param: torch.zeros_like(weight) for param, weight in self.weights.items()}

    def step(self, factor=1.0):
        for group in self.groups:
            lr, momentum = float(group["lr"]), group["momentum"]
            for param in group["params"]:
                grad, rows, columns = wide(param.grad) * factor, len(param), param[0].numel()
                buffer = self.buffers[param].lerp_(grad, 1 - momentum)
                update = orthogonalized(grad.lerp(buffer, momentum) if group["nesterov"] else buffer, **group)
                ratio = {
                    "original": math.sqrt(max(1, rows / columns)),
                    "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
                    "spectral_unclamped": math.sqrt(rows / columns),
                }[group["adjust_lr_fn"] or "original"]
                self.weights[param].mul_(1 - lr * group["weight_decay"]).sub_(lr * ratio * update)

    def check(self, optimizer, tolerance=2e-5):
        """The default is some hundred roundings of float32: five steps multiply an error by up to 485."""
        for param, weight in self.weights.items():
            torch.testing.assert_close(wide(param), weight, rtol=0, atol=tolerance)
            buffer = optimizer.state[param]["momentum_buffer"]
            torch.testing.assert_close(wide(buffer), self.buffers[param], rtol=tolerance, atol=tolerance)


def follow(optimizer, steps=2, **options):
    exact = Exact(optimizer)
    for _ in range(steps):
        randomise_grads(exact.weights)
        exact.step()
        optimizer.step()
    exact.check(optimizer, **options)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.gpu),
        {"nesterov": False, "weight_decay": 0, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 12, "ns_coefficients": (1.875, -1.25, 0.375), "eps": 100.0, "adjust_lr_fn": "original"},
        {"ns_steps": 0, "lr": torch.tensor(0.125)},
    ],
    ids=str,
)
@pytest.mark.core
def test_steps_follow_float64(options, ran):
    follow(optim.Muon(parameters(*SHAPES), **{"lr": 0.1} | options))
    assert ran.updates() == {"kernel": 2 * 2 * len(SHAPES)}  # before and after the iteration


def test_float64_parameters_keep_their_digits():
    follow(optim.Muon(parameters(*SHAPES, dtype=torch.float64), lr=0.1), tolerance=1e-12)


@pytest.mark.parametrize("flags", [{"foreach": False}, {"fused": False}])
def test_steps_without_kernels(flags, ran):
    follow(optim.Muon([{"params": parameters(*SHAPES), **flags}], lr=0.1))
    assert "kernel" not in ran


def with_singular_values(rows, columns, values):
    left, right = (torch.linalg.qr(torch.randn(size, len(values)))[0] for size in (rows, columns))
    return left * values @ right.T


GRADIENTS = {
    "tall": lambda: torch.randn(200, 48),
    "wide": lambda: torch.randn(8, 400),
    "square": lambda: torch.randn(64, 64),
    "rank 1": lambda: torch.randn(48, 1) @ torch.randn(1, 200),
    "rank 6": lambda: torch.randn(200, 6) @ torch.randn(6, 48),
    "constant": lambda: torch.ones(48, 200),
    "ill-conditioned": lambda: with_singular_values(48, 200, torch.logspace(0, -5, 48)),
    "graded": lambda: with_singular_values(200, 50, torch.logspace(0, -2, 50)),
    "zero": lambda: torch.zeros(12, 40),
}


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("in_strips", [False, True])
def test_the_error_is_no_larger_than_pytorchs(kind, has_bfloat16, in_strips, monkeypatch):
    if in_strips:
        monkeypatch.setattr(_newton_schulz, "_LEAST_STRIP_ROWS", 1)
        monkeypatch.setattr(_newton_schulz, "_CALL_OVERHEAD", 1)
    monkeypatch.setattr(_newton_schulz, "is_thin", lambda stack: False)
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: has_bfloat16)
    grad, errors = GRADIENTS[kind](), []
    for module in (optim, torch.optim):
        param = with_grad(grad.clone())
        module.Muon([param], lr=1.0, momentum=0.0).step()
        errors.append((wide(param) / math.sqrt(max(1, len(grad) / len(grad.T))) + orthogonalized(grad)).norm())
    assert errors[0] <= (1.5 if has_bfloat16 else 0.1) * errors[1]


@pytest.mark.parametrize("shape", [(2, 400, 900), (2, 900, 400)])
def test_large_matrices_are_multiplied_in_strips_on_a_cpu(shape):
    stack = torch.randn(shape, dtype=torch.float64, device="cpu")
    expected = torch.stack([orthogonalized(matrix) for matrix in stack])
    with torch.profiler.profile() as profile:
        result = _newton_schulz.newton_schulz(stack / stack.norm(dim=(1, 2), keepdim=True))
    assert "aten::addmm_" in {event.name for event in profile.events()}
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(("shape", "dtype"), [((8, 768), torch.float32), ((128, 128), torch.bfloat16)])
def test_thin_matrices_keep_float32_on_a_cpu_with_bfloat16(shape, dtype, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: True)
    assert _newton_schulz.newton_schulz(torch.zeros(3, *shape, device="cpu")).dtype is dtype


def test_the_rate_of_a_wide_matrix_can_go_unclamped(ran):
    """Only newer versions of PyTorch's Muon accept this value, and MuonAdamW does with any."""
    groups = [{"params": parameters(*SHAPES), "use_muon": True}]
    follow(optim.MuonAdamW(groups, muon_lr=0.1, adjust_lr_fn="spectral_unclamped"))
    assert set(ran) == {"kernel"}


def test_a_gradient_whose_squares_overflow_gives_the_same_step():
    grad = torch.randn(6, 20)
    params = [with_grad(grad), with_grad(grad * 2.0**80)]
    for param in params:  # apart, since on Windows PyTorch's rounding depends on a matrix's place in its batch
        optim.Muon([param]).step()
    assert bits(params[0]) == bits(params[1])


def test_autocast_does_not_reach_the_iteration():
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        follow(optim.Muon(parameters(*SHAPES), lr=0.1))


def test_narrowed_float32_products_share_no_gram_matrix():
    settings = torch.backends.mkldnn.matmul
    assert _newton_schulz._longest_run(torch.empty(1, 2, 9), [3.4445] * 7) == 5
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        assert _newton_schulz._longest_run(torch.empty(1, 2, 9), [3.4445] * 7) == 1
    finally:
        settings.fp32_precision = before


def test_any_layout_pairs_elements_by_index(ran):
    base = torch.randn(6, 12)
    before, last = base.clone(), torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    params = [x.requires_grad_() for x in (torch.randn(9, 6).T, torch.randn(6, 9), last, torch.randn(4, 3, 2, 2))]
    follow(optim.MuonAdamW([{"params": params, "use_muon": True}], muon_lr=0.1))
    assert ran.updates() == {"kernel": 16}
    optimizer = optim.Muon([base[:, :9], params[1]], lr=0.1)
    exact = Exact(optimizer)
    for param in exact.weights:
        param.grad = torch.randn(9, 6).T
    exact.step()
    optimizer.step()
    exact.check(optimizer)
    assert bits(base[:, 9:]) == bits(before[:, 9:])


def test_a_parameter_that_is_listed_twice_is_stepped_twice():
    first, second = parameters((6, 9), (6, 9))
    with pytest.warns(UserWarning, match="duplicate"):
        follow(optim.Muon([first, second, first], lr=0.1))


def test_empty_matrices_and_missing_gradients_are_left_alone():
    empty, idle, usual = parameters((0, 4), (3, 4), (3, 4))
    idle.grad, before = None, [bits(idle), bits(usual)]
    optimizer = optim.Muon([empty, idle, usual])
    optimizer.step()
    assert (bits(idle) == before[0], bits(usual) == before[1], idle in optimizer.state) == (True, False, False)


def test_results_hold_for_any_size_of_bucket(monkeypatch):
    monkeypatch.setattr(matrices, "HOST_BUCKET", 500)
    groups = [{"params": [param], "lr": 0.02 * (at + 1)} for at, param in enumerate(parameters(*SHAPES * 2))]
    groups[3]["ns_steps"] = 2
    follow(optim.Muon(groups))


@pytest.mark.gpu
def test_clipping_and_skipping():
    params = parameters(*SHAPES[:2])
    optimizer = optim.Muon(params, lr=0.1, max_grad_norm=0.5, nonfinite="skip")
    exact = Exact(optimizer)
    for scale in (1.0, math.inf, 30.0):
        randomise_grads(params)[0].grad.mul_(scale)
        before, grads = snapshot(optimizer), [bits(param.grad) for param in params]
        optimizer.step()
        assert [bits(param.grad) for param in params] == grads
        assert bool(optimizer.step_skipped) == (snapshot(optimizer) == before) == (scale == math.inf)
        if scale != math.inf:
            exact.step(0.5 / math.hypot(*(wide(param.grad).norm() for param in params)))
    exact.check(optimizer)


def test_a_scaler_leaves_gradients_unscaled():
    matrix, vector, strided = parameters((6, 9), 5, (6, 9))
    strided.grad = torch.randn(9, 6).T
    groups = [{"params": [matrix, strided], "use_muon": True}, {"params": [vector]}]
    optimizer, scaler = optim.MuonAdamW(groups, fused=True), started_scaler(torch.GradScaler)
    exact, grads = Exact(optimizer), {param: bits(param.grad) for param in (matrix, vector, strided)}
    exact.step()
    for param in grads:
        param.grad.mul_(1024)
    scaler.step(optimizer)
    exact.check(optimizer)
    assert all(bits(param.grad) == grad for param, grad in grads.items())


def test_full_precision_follows_float32():
    start = torch.randn(12, 40).bfloat16()
    narrow, full = start.clone(), start.float()
    optimizers = optim.Muon([narrow], precision="full"), optim.Muon([full])
    for _ in range(20):
        narrow.grad = torch.randn_like(narrow)
        full.grad = narrow.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    whole = (narrow.float().view(torch.int32) + optimizers[0].state[narrow]["remainder"]).view(torch.float32)
    torch.testing.assert_close(whole, full, rtol=0, atol=1e-6)
    assert not torch.equal(narrow, start)


@pytest.mark.parametrize(("state_bits", "tolerance"), [(16, 0.01), pytest.param(8, 0.08, marks=pytest.mark.gpu)])
def test_small_state_follows_float64(state_bits, tolerance, ran):
    """An 8-bit code has three bits fewer than bfloat16 for its digits."""
    param = torch.zeros(48, 100, requires_grad=True)
    optimizer = optim.Muon([param], lr=0.1, state_bits=state_bits)
    exact = Exact(optimizer)
    for _ in range(5):
        randomise_grads([param])
        exact.step()
        optimizer.step()
    assert optimizer.state[param]["momentum_buffer"].nbytes < 1.02 * param.numel() * state_bits / 8
    assert (param - exact.weights[param]).norm() < tolerance * exact.weights[param].norm()
    assert ran.updates() == {"kernel": 10}


@pytest.mark.parametrize("entry", INFO.optim_inputs_func(device="cpu"), ids=lambda entry: entry.desc)
def test_pytorchs_inputs(entry):
    follow(Case("Muon", entry.kwargs).ours(parameters((10, 5))))


@pytest.mark.parametrize("entry", INFO.optim_error_inputs_func(device="cpu", dtype=torch.float32))
@pytest.mark.filterwarnings("error")
def test_pytorchs_errors(entry):
    given = entry.optimizer_error_input
    params = parameters((2, 2)) if given.params is None else given.params
    is_late = entry.error_on == OptimizerErrorEnum.STEP_ERROR
    with pytest.raises(entry.error_type, match=entry.error_regex):
        optim.Muon(params, **given.kwargs).step() if is_late else optim.Muon(params, **given.kwargs)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"ns_steps": 100}, "ns_steps must be at least 0 and less than 100"),
        ({"ns_coefficients": (1.0, 2.0)}, "ns_coefficients must hold 3 numbers"),
        ({"ns_coefficients": [(1.0, 2.0, math.nan)]}, "ns_coefficients must hold 3 numbers that are finite"),
        ({"ns_coefficients": "123"}, "or be \"polar_express\", but is '123'"),
        ({"splits": 0}, "in parameter group 1, splits must be an int of at least 1, but is 0"),
        ({"splits": 2}, "parameter 0 of group 1: its 3 rows cannot be cut into splits=2 equal matrices"),
        ({"splits": [1, 3]}, "splits has 2 values, but there are 1 parameters"),
        (
            {"adjust_lr_fn": "other"},
            "adjust_lr_fn must be one of 'original', 'match_rms_adamw', 'spectral_unclamped', None, but is 'other'",
        ),
        ({"params": [with_grad(torch.ones(2, 2, 2))]}, "parameter 0 of group 1: Muon only supports 2D parameters"),
        ({"params": [with_grad(torch.ones(2, 2).to_sparse())]}, "Muon does not support sparse gradients$"),
    ],
)
def test_bad_input_changes_nothing(group, message):
    optimizer = optim.Muon(parameters((3, 4)))
    optimizer.step()
    optimizer.add_param_group({"params": parameters((3, 4))} | group)
    before = snapshot(optimizer)
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_checkpoints_go_to_and_from_pytorch():
    params = parameters(*SHAPES)
    theirs, ours = torch.optim.Muon(params, lr=0.1, adjust_lr_fn="match_rms_adamw"), optim.Muon(params)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert snapshot(ours) == snapshot(theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    assert snapshot(ours) == snapshot(theirs)
    theirs.step()


def test_convert_and_patch(ran):
    optimizer = torch.optim.Muon(parameters((3, 4)))
    optimizer.step()
    assert type(fusestep.convert(optimizer, max_grad_norm=1.0)) is optim.Muon
    optimizer.step()
    with fusestep.patch():
        follow(torch.optim.Muon(parameters((3, 4))), steps=1)
    assert ran.updates() == {"kernel": 4}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(11, 8), nn.Parameter(torch.randn(5, 8))
        self.convolution, self.attention = nn.Conv1d(8, 8, 3, padding=1), nn.MultiheadAttention(8, 2)
        self.encode, self.decode, self.gate = nn.Linear(8, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 1, bias=False)
        self.decode.weight = self.encode.weight
        self.norm, self.head = nn.LayerNorm((5, 8), bias=False), nn.Linear(8, 11)

    def forward(self, tokens):
        x = self.convolution((self.embedding(tokens) + self.positions).mT).mT
        x = self.decode(self.encode(self.attention(x, x, x)[0])) * self.gate(x)
        return self.head(self.norm(x)).logsumexp(-1).mean()


def methods_in(optimizer):
    return {line.split()[0]: "  Muon" in line for line in fusestep.explain(optimizer).splitlines()[1:]}


def test_a_model_is_split_and_explain_shows_how():
    model = Net()
    optimizer = optim.MuonAdamW(model)
    methods = methods_in(optimizer)
    hidden = {"convolution.weight", "attention.in_proj_weight", "attention.out_proj.weight"}
    assert {name for name, is_muon in methods.items() if is_muon} == hidden
    assert methods.keys() == dict(model.named_parameters()).keys()
    assert fusestep.explain(optimizer).count("kernel  AdamW") == len(methods) - len(hidden)


def test_a_model_may_name_its_output_layer():
    class Named(nn.Sequential):
        def get_output_embeddings(self):
            return self[0]

    layers = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    assert methods_in(optim.MuonAdamW(Named(*layers))) == {"0.weight": False, "1.weight": True}
    assert methods_in(optim.MuonAdamW(nn.Sequential(*layers))) == {"0.weight": True, "1.weight": False}


def test_a_backbone_may_have_no_classifier_or_two():
    class Backbone(nn.Sequential):
        def get_classifier(self):
            return self[1] if len(self) == 2 else tuple(self[1:])

    first, second, third = (nn.Linear(4, 4, bias=False) for _ in range(3))
    assert list(methods_in(optim.MuonAdamW(Backbone(first, second, third))).values()) == [True, False, False]
    headless = nn.Sequential(Backbone(first, nn.Identity()), second)
    assert list(methods_in(optim.MuonAdamW(headless)).values()) == [True, False]


def test_orthogonalize_runs_on_real_tensors():
    update = torch.randn(4, 3, 2, dtype=torch.float64)
    torch.testing.assert_close(optim.rules.orthogonalize(update), orthogonalized(update))


@pytest.mark.core
@pytest.mark.gpu
def test_one_optimizer_equals_two():
    params = parameters((12, 40), (16, 16), 9, (7, 5))
    twins = [plain(param) for param in params]
    groups = [{"params": params[:2], "use_muon": True}, {"params": params[2:]}]
    both = optim.MuonAdamW(groups, lr=0.01, betas=(0.8, 0.9), muon_lr=0.1, momentum=0.9, max_grad_norm=1.0)
    halves = [
        optim.Muon(twins[:2], lr=0.1, momentum=0.9, max_grad_norm=1.0),
        optim.AdamW(twins[2:], lr=0.01, betas=(0.8, 0.9), max_grad_norm=1.0),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in (both, *halves)]
    for _ in range(2):
        for param, twin in zip(randomise_grads(params), twins, strict=True):
            twin.grad = param.grad
        both.step()
        norm = math.hypot(*(wide(param.grad).norm() for param in params))
        assert both.grad_norm.item() == pytest.approx(norm, rel=1e-6)
        for half in halves:
            half.step(grad_norm=both._step_result.norm.value)
        for scheduler in schedulers:
            scheduler.step()
    assert snapshot(both) == snapshot(halves[0]) + snapshot(halves[1])


def test_one_bad_gradient_skips_both_halves():
    matrix, vector = parameters((4, 6), 5)
    optimizer = optim.MuonAdamW([{"params": [matrix], "use_muon": True}, {"params": [vector]}], nonfinite="skip")
    optimizer.step()
    before = snapshot(optimizer)
    vector.grad[0] = math.nan
    optimizer.step()
    assert snapshot(optimizer) == before


def iterate(model, optimizer, tokens):
    model(tokens).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("way", ["checkpoint", "pickle", "step_in_backward"])
def test_a_run_goes_on_alike(way):
    model, tokens = Net(), torch.randint(11, (3, 5))
    optimizer = optim.MuonAdamW(model, muon_lr=0.05)
    iterate(model, optimizer, tokens)
    twin, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    if way == "checkpoint":
        resumed = optim.MuonAdamW(twin)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if way == "step_in_backward":
        with fusestep.step_in_backward(resumed):
            twin(tokens).backward()
    else:
        iterate(twin, resumed, tokens)
    iterate(model, optimizer, tokens)
    assert snapshot(resumed) == snapshot(optimizer)


def test_each_half_has_its_own_defaults():
    optimizer = optim.MuonAdamW(nn.Linear(2, 2), 0.5, eps=0.25, muon_lr=2.0, muon_weight_decay=0.75)
    optimizer.add_param_group({"params": [("a", torch.ones(2, 2))], "use_muon": True, "eps": 3.0})
    found = [(group["use_muon"], group["lr"], group["weight_decay"], group["eps"]) for group in optimizer.param_groups]
    assert found == [(False, 0.5, 0.01, 0.25), (True, 2.0, 0.75, 3.0)]
    with pytest.raises(ValueError, match=r"parameter 'b' of shape \(3,\): Muon only supports 2D parameters"):
        optimizer.add_param_group({"params": [("b", torch.ones(3))], "use_muon": True})
    assert len(optimizer.param_groups) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.MuonAdamW(Net().parameters()), "no parameter group says use_muon"),
        (lambda: optim.MuonAdamW(nn.LazyLinear(3)), "run it once first"),
        (lambda: optim.MuonAdamW(Net(), splits=2), "cannot be given with a model"),
        (lambda: optim.Muon(parameters((4, 6)), splits=4, transposed=True), "6 columns cannot be cut into splits=4"),
        (lambda: optim.NorMuon(parameters((4, 6)), splits=1.5), "splits must be an int of at least 1"),
        (lambda: optim.MuonAdamW(Net(), muon_lr=-1.0), "muon_lr must not be negative"),
        (lambda: optim.MuonAdamW(Net(), muon_eps=-1.0), "muon_eps must be finite and not negative"),
        (lambda: optim.MuonAdamW(Net(), eps=-1.0), "^eps must be finite and not negative"),
    ],
)
def test_constructor_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon, optim.MuonAdamW])
def test_a_stack_of_experts_is_not_silently_one_matrix(kind):
    with pytest.raises(ValueError, match=r"shape \(4, 32, 16\).*flatten=True for one.*flatten=False for a stack"):
        kind([{"params": parameters((4, 32, 16)), "use_muon": True}])
    if kind is not optim.NorMuon:
        follow(kind([{"params": parameters((4, 3, 5)), "use_muon": True}], flatten=True))


VIEWS = {
    "stack": ((4, 12, 6), {"flatten": False}, list),
    "splits": ((12, 6), {"splits": 3}, lambda x: x.chunk(3)),
    "transposed": ((6, 12), {"transposed": True}, lambda x: [x.T]),
    "convolution": ((8, 3, 2, 1), {"flatten": True}, lambda x: [x.flatten(1)]),
    "grouped convolution": ((8, 3, 2, 1), {"flatten": True, "splits": 2}, lambda x: x.flatten(1).chunk(2)),
    "all": (
        (2, 2, 3, 12),
        {"flatten": False, "splits": 2, "transposed": True},
        lambda x: [half for matrix in x.flatten(0, 1) for half in matrix.T.chunk(2)],
    ),
}


@pytest.mark.parametrize("kind", [optim.Muon, optim.NorMuon])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name == "convolution")) for name in VIEWS]
)
def test_each_matrix_of_a_parameter_steps_as_it_would_alone(kind, name, ran):
    """The first matrix has no gradient, like an expert that got no token, and the others' differ in size."""
    shape, view, matrices_of = VIEWS[name]
    whole = torch.randn(shape)
    alone = [matrix.contiguous().clone() for matrix in matrices_of(whole)]
    optimizers = kind([whole], lr=0.1, **view), kind(alone, lr=0.1)
    for _ in range(3):
        whole.grad = torch.randn(shape)
        for at, (matrix, grad) in enumerate(zip(alone, matrices_of(whole.grad), strict=True)):
            matrix.grad = grad.mul_(1000.0**at if at or len(alone) == 1 else 0).contiguous()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(list(matrices_of(whole)), alone, rtol=0, atol=2e-5)
    assert set(ran) == {"kernel"}


def test_a_group_may_read_each_parameter_in_its_own_way():
    shapes, views, _ = zip(*VIEWS.values(), strict=True)
    params = parameters(*shapes, (4, 12, 6), dtype=torch.float64)
    views, twins = [*views, {"flatten": True}], list(map(plain, params))
    usual = {"flatten": None, "splits": 1, "transposed": False}
    lists = {key: [view.get(key, default) for view in views] for key, default in usual.items()}
    for param, twin in zip(params, twins, strict=True):
        twin.grad = param.grad
    optim.Muon([{"params": params, **lists}]).step()
    optim.Muon([{"params": [twin], **view} for twin, view in zip(twins, views, strict=True)]).step()
    torch.testing.assert_close(params, twins)


@pytest.mark.parametrize("steps", [3, 5, 10])
@pytest.mark.parametrize(
    "coefficients", ["polar_express", [(4.0, -6.0, 2.5), [1.875, -1.25, 0.375]]], ids=["name", "list"]
)
def test_coefficients_for_each_iteration_follow_timm(coefficients, steps, monkeypatch, ran):
    params, theirs = parameters(*SHAPES[:3], dtype=torch.float64), reference("Muon")
    twins, scope = list(map(plain, params)), inspect.unwrap(theirs.step).__globals__
    iterate = "zeropower_via_newtonschulz"
    monkeypatch.setitem(scope, iterate, partial(scope[iterate], dtype=torch.float64))
    options = {"lr": 0.1, "weight_decay": 0.1, "nesterov": True, "adjust_lr_fn": "original", "ns_steps": steps}
    options["ns_coefficients"] = coefficients
    assert_alike(optim.Muon(params, **options), theirs(twins, **options))
    assert set(ran) == {"kernel"}


def assert_alike(ours, theirs):
    params, twins = (optimizer.param_groups[0]["params"] for optimizer in (ours, theirs))
    for _ in range(4):
        for param, twin in zip(randomise_grads(params), twins, strict=True):
            twin.grad = param.grad.clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", GRADIENTS)
def test_polar_express_in_float32_errs_a_tenth_as_much_as_in_bfloat16(kind):
    grad, scope = GRADIENTS[kind](), inspect.unwrap(reference("Muon").step).__globals__
    timms = partial(scope["zeropower_via_newtonschulz"], grad, 5, scope["_COEFFICIENTS"]["polar_express"])
    exact = timms(dtype=torch.float64)
    assert (optim.rules.orthogonalize(grad, "polar_express") - exact).norm() <= 0.1 * (timms() - exact).norm()


def test_normuon_follows_pytorch_optimizer(monkeypatch, ran):
    from pytorch_optimizer.optimizer.muon import normuon

    iterate = "zero_power_via_newton_schulz_5"
    monkeypatch.setattr(normuon, iterate, partial(getattr(normuon, iterate), dtype=torch.float64))
    params = parameters(*SHAPES, (6, 2, 2, 2), dtype=torch.float64)
    twins, options = list(map(plain, params)), {"weight_decay": 0.1, "beta2": 0.8}
    ours = optim.NorMuon(params, **options)
    theirs = normuon.NorMuon([{"params": twins, "use_muon": True}], foreach=False, **options)
    assert_alike(ours, theirs)
    torch.testing.assert_close(ours.state[params[0]], theirs.state[twins[0]])
    assert set(ran) == {"kernel"}


class Nanochat(optim.Base):
    """Polar Express, second moments along a matrix's longer side, and decay only where it agrees with the update."""

    state_slots = {"momentum": PerElement(), "rows": PerRow(), "columns": PerColumn()}

    @staticmethod
    def update_rule(param, grad, state, *, lr=0.02, momentum=0.95, beta2=0.95, weight_decay=0.2):
        state["momentum"] = state["momentum"].lerp(grad, 1 - momentum)
        update = optim.rules.orthogonalize(grad.lerp(state["momentum"], momentum), "polar_express")
        key, dim = ("rows", -1) if param.size(-2) >= param.size(-1) else ("columns", -2)
        state[key] = state[key].lerp(update.square().mean(dim, keepdim=True), 1 - beta2)
        even = update * state[key].clamp(min=1e-10).rsqrt()
        update = even * (update.norm() / even.norm().clamp(min=1e-10))
        rate = lr * (param.size(-2) / param.size(-1)).clamp(min=1).sqrt()
        return param - rate * (update + weight_decay * param * (update * param >= 0))


def test_nanochats_optimizer_is_a_short_rule(ran):
    params = parameters(*SHAPES[:3], dtype=torch.float64)
    optimizer, expected = Nanochat(params), list(map(wide, params))
    states = [defaultdict(partial(torch.zeros, (), dtype=torch.float64)) for _ in params]
    scope = inspect.unwrap(reference("Muon").step).__globals__
    for _ in range(3):
        for param, weight, state in zip(randomise_grads(params), expected, states, strict=True):
            grad, (rows, columns) = wide(param.grad), param.shape
            state["m"] = 0.95 * state["m"] + 0.05 * grad
            update = scope["zeropower_via_newtonschulz"](
                0.05 * grad + 0.95 * state["m"], 5, scope["_COEFFICIENTS"]["polar_express"], dtype=torch.float64
            )
            state["v"] = 0.95 * state["v"] + 0.05 * update.square().mean(int(rows >= columns), keepdim=True)
            update = update / state["v"].sqrt() * update.norm() / (update / state["v"].sqrt()).norm()
            weight -= 0.02 * max(rows / columns, 1) ** 0.5 * (update + 0.2 * weight * (update * weight >= 0))
        optimizer.step()
    torch.testing.assert_close(list(map(wide, params)), expected)
    assert [list(optimizer.state[param])[1] for param in params] == ["columns", "rows", "rows"]
    assert set(ran) == {"kernel"}
