"""`offload=True` and `offload_gradients`, beside the same optimizer on a CPU copy of the model.

The host's kernels step both, so their bits are equal wherever the norm is.
"""

import io
import math
import pickle
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import pytest
import torch
from counting import Ran
from support import ADAMW, PACKAGED_TYPICAL, SCHEDULE_FREE, SGD, TYPICAL, Case, Lion

import fusestep
from fusestep import optim
from fusestep._integrations import recorded
from fusestep._runtime.groups import params_of
from fusestep._runtime.offload import copies, gradients, lanes

SHAPES = [(64, 80), (7,), (), (3, 5), (0,), (70, 64)]
EVERY_OPTIMIZER = [*TYPICAL, *PACKAGED_TYPICAL, Case("RowWiseAdagrad", {"lr": 0.1}), Case("Muon", {"lr": 0.02})]

pytestmark = pytest.mark.hardware


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(copies, "BUCKET", 256)
    monkeypatch.setattr(gradients, "GRADIENT_BUCKET", 256)


class Pair:
    """An offloaded optimizer, and its peer on the host."""

    def __init__(self, case=ADAMW, dtype=torch.float32, shapes=SHAPES, **options):
        if case.name in ("Muon", "RowWiseAdagrad"):
            shapes = [shape for shape in shapes if len(shape) == 2]
        self.on_host = [torch.randn(shape, device="cpu").to(dtype).requires_grad_() for shape in shapes]
        self.params = [param.detach().to("cuda").requires_grad_() for param in self.on_host]
        self.peer, self.optimizer = case.ours(self.on_host, **options), case.ours(self.params, offload=True, **options)

    def backward(self, factor=1.0, offloads=False, scaler=None):
        slopes = [(torch.randn(param.shape, device="cpu") * factor).to(param.dtype) for param in self.on_host]
        for params in (self.on_host, self.params):
            loss = sum((param * x.to(param.device)).float().sum() for param, x in zip(params, slopes, strict=True))
            is_ours = params is self.params
            with fusestep.offload_gradients(self.optimizer) if offloads and is_ours else nullcontext():
                (scaler.scale(loss) if scaler and is_ours else loss).backward()

    def step(self):
        for optimizer in (self.peer, self.optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=3, **options):
        for _ in range(steps):
            self.backward(**options)
            self.step()

    def check(self, tolerance=0.0):
        close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
        torch.testing.assert_close(self.params, self.on_host, **close)
        torch.testing.assert_close(self.optimizer.state_dict()["state"], self.peer.state_dict()["state"], **close)
        assert all(getattr(x, "is_cpu", True) for state in self.optimizer.state.values() for x in state.values())
        assert list(map(id, params_of(self.optimizer.param_groups))) == list(map(id, self.params))
        assert set(map(id, self.optimizer.state)) <= set(map(id, self.params))


@pytest.mark.parametrize("rule", EVERY_OPTIMIZER, ids=lambda case: case.name)
def test_every_optimizer(rule):
    pair = Pair(rule, max_grad_norm=1.0)
    pair.train(2, offloads=True)
    pair.check()
    pair.backward()
    grads, ran = [param.grad.clone() for param in pair.params], Ran("cpu")
    pair.optimizer.step()
    assert set(ran.updates()) == {"kernel"} and "gpu kernel norm" in ran
    torch.testing.assert_close([param.grad for param in pair.params], grads, rtol=0, atol=0)
    pair.peer.step()
    pair.check(1e-2 if rule.name == "Muon" else 1e-5)  # the device's norm may differ in its last bit
    assert pair.optimizer.grad_norm.item() == pytest.approx(pair.peer.grad_norm.item())


STORAGES = [
    (torch.bfloat16, {}),
    (torch.bfloat16, {"precision": "full"}),
    (torch.float16, {"precision": "full"}),
    (torch.bfloat16, {"state_bits": 8}),
    (torch.float32, {"foreach": False}),
    (torch.float32, {"fused": True}),
    (torch.complex64, {}),
]


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(("kind", "options"), STORAGES, ids=str)
def test_storages_and_their_checkpoints(kind, options):
    """A checkpoint goes to an optimizer on the device and back, and the offloaded one allocates nothing there."""
    pair = Pair(dtype=kind, **options)
    pair.train(2)
    on_device = ADAMW.ours(pair.params, **options)
    on_device.load_state_dict(pair.optimizer.state_dict())
    assert on_device.state[pair.params[0]]["exp_avg"].is_cuda
    checkpoint, pair.optimizer = on_device.state_dict(), ADAMW.ours(pair.params, offload=True, **options)
    torch.save(checkpoint, file := io.BytesIO())
    checkpoint = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pair.optimizer.load_state_dict(checkpoint)
    pair.optimizer.state_dict()
    assert torch.cuda.max_memory_allocated() == before
    pair.train(2)
    pair.check()


def test_a_rule_with_no_count_keeps_its_random_bits():
    pair = Pair(SGD, torch.bfloat16)
    pair.train(2)
    pair.optimizer = pickle.loads(pickle.dumps(pair.optimizer))
    pair.params = pair.optimizer.param_groups[0]["params"]
    pair.train(2)
    pair.check()


def test_options_are_assigned_in_the_middle_of_a_run():
    pair = Pair(dtype=torch.bfloat16, precision="full")
    pair.train(1)
    pair.optimizer.state_bits = pair.peer.state_bits = 8
    pair.check()
    pair.optimizer.offload = False
    assert all(x.is_cuda for state in pair.optimizer.state.values() for x in state.values() if x.dim())
    fusestep.convert(pair.optimizer, offload=True)
    pair.check()
    for state in pair.optimizer.state.values():  # as Lightning does
        state.update(
            {key: value.to("cuda") for key, value in state.items() if key != "exp_avg" and key != "exp_avg_sq"}
        )
    pair.train(2)
    pair.check()


def test_state_that_a_constructor_makes_is_never_on_the_device():
    params = [torch.ones(4096, requires_grad=True)]
    torch.cuda.reset_peak_memory_stats()
    assert optim.Adagrad(params, offload=True).state[params[0]]["sum"].is_cpu
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize("offloads", [False, True])
def test_a_weight_that_the_user_changes_is_never_overwritten(offloads):
    pair = Pair()
    pair.train(1)
    for params in (pair.params, pair.on_host):
        params[3].data = params[3].data.t().contiguous().t()
    pair.backward(offloads=offloads)
    for params in (pair.params, pair.on_host):
        params[0].data.mul_(2)
        params[1].data = params[1].data + 1
    pair.step()
    pair.check()


def test_a_step_between_forward_and_backward_is_noticed():
    pair = Pair()
    pair.backward()
    loss = pair.params[0].square().sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("offloads", [False, True])
def test_skipping(offloads):
    pair = Pair(nonfinite="skip")
    for factor in (math.inf, 1.0, math.nan, 1.0):
        pair.backward(factor, offloads)
        pair.optimizer.step()
        pair.peer.step()
        assert pair.optimizer.step_skipped == (factor != 1)
        fusestep.zero_grad(pair.params + pair.on_host)
        pair.check()
    pair.optimizer.nonfinite = "raise"
    pair.backward(math.inf, offloads)
    with pytest.raises(RuntimeError, match="the gradient of parameter 0 is non-finite"):
        pair.optimizer.step()
    pair.check()


@pytest.mark.parametrize(
    ("kind", "offloads", "fused"),
    [(kind, offloads, None) for kind in (fusestep.GradScaler, torch.amp.GradScaler) for offloads in (False, True)]
    + [(torch.amp.GradScaler, offloads, True) for offloads in (False, True)],
)
def test_loss_scaling(kind, offloads, fused):
    pair, scaler = Pair(max_grad_norm=1.0, fused=fused), kind("cuda", 1024.0)
    for factor in (math.inf, 1.0, 1.0):
        pair.backward(factor, offloads, scaler)
        scaler.step(pair.optimizer)
        scaler.update()
        if factor == 1:
            pair.peer.step()
            assert torch.equal(pair.params[0].grad.cpu(), pair.on_host[0].grad)
        fusestep.zero_grad(pair.params + pair.on_host)
    assert scaler.get_scale() == 512
    pair.check(1e-6)


def test_odd_parameters_cost_their_neighbours_nothing():
    """One with gaps, one listed twice, two over the same memory, a sparse gradient, no gradient, and two devices."""

    def stepped(device, other, **options):
        torch.manual_seed(0)
        base, shared = torch.ones(4, 8, device=device), torch.ones(5, device=device)
        params = [
            base[:, :3],
            torch.ones(3, device=device),
            shared.detach(),
            shared.detach(),
            torch.ones(6, 2, device=device),
        ]
        params += [torch.ones(2, device=place) for place in (device, "cpu", other)]
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = optim.SGD(
                [*params, params[1]], torch.tensor(0.5, device=device), 0.5, max_grad_norm=1, **options
            )
        for _ in range(2):
            for param in (*params[:5], *params[6:]):
                param.grad = torch.randn(param.shape, device="cpu").to(param.device)
            params[4].grad = params[4].grad.to_sparse(1)
            optimizer.step()
        return [x.cpu() for x in (base, *params)], [optimizer.state[p]["momentum_buffer"].is_cpu for p in params[:5]]

    weights, places = stepped("cuda:0", f"cuda:{torch.cuda.device_count() - 1}", offload=True)
    torch.testing.assert_close(weights, stepped("cpu", "cpu")[0])
    assert places == [True, True, False, False, True]


def test_schedule_free_switches_modes():
    pair = Pair(SCHEDULE_FREE, torch.bfloat16)
    pair.train(2)
    pair.optimizer.eval()
    pair.peer.eval()
    pair.check()


def test_a_device_without_streams(monkeypatch):
    monkeypatch.setattr(lanes, "has_streams", lambda device: False)
    for name in ("to_host", "to_device"):
        monkeypatch.setattr(lanes, name, lanes.Lane)
    pair = Pair()
    pair.train(2, offloads=True)
    pair.check()


def test_a_refused_step_changes_nothing():
    pair = Pair()
    pair.train(1)
    pair.backward(offloads=True)
    state = pair.optimizer.state[pair.params[-1]]
    good, state["exp_avg"] = state["exp_avg"], torch.zeros(2, device="cpu")
    with pytest.raises(RuntimeError, match="cannot step parameter 5: its state 'exp_avg'"):
        pair.optimizer.step()
    state["exp_avg"] = good
    pair.check()
    pair.step()
    pair.check()
    pair.backward()
    with pytest.raises(RuntimeError, match="cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pair.optimizer.step()
    pair.optimizer.param_groups[0]["differentiable"] = True
    with pytest.raises(RuntimeError, match="cannot be differentiable"):
        pair.optimizer.step()


@pytest.mark.parametrize(("precision", "expected"), [("full", 1 + 5 / 512), (None, 1 + 4 / 512)])
def test_gradients_add_up_in_float32(precision, expected):
    """In bfloat16, each small term would be lost. The last one comes from outside a block."""
    param = torch.zeros(3, dtype=torch.bfloat16, requires_grad=True)
    optimizer = optim.SGD([param], 1.0, max_grad_norm=math.inf, norm_type=math.inf, precision=precision, offload=True)
    for _ in range(2):
        for term in (1, *[1 / 512] * 4):
            with fusestep.offload_gradients(optimizer):
                (param * term).sum().backward()
            assert isinstance(param.grad, gradients.HostGradient)
        (param / 512).sum().backward()
        optimizer.step()
        assert optimizer.grad_norm == expected
        optimizer.zero_grad()


def clip_by_hand(params, limit):
    norm = torch.stack([param.grad.data.norm() for param in params]).norm()
    for param in params:
        param.grad *= (limit / norm).clamp(max=1)
    return norm


CLIPS = {
    "fusestep": fusestep.clip_grad_norm_,
    "by value": fusestep.clip_grad_value_,
    "pytorch": torch.nn.utils.clip_grad_norm_,
    "foreach": partial(torch.nn.utils.clip_grad_norm_, foreach=True),
    "only the norm": lambda params, _: torch.nn.utils.get_total_norm([param.grad for param in params]),
    "by hand": clip_by_hand,
}


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_other_code_reads_and_writes_the_hosts_gradients(clip):
    pair = Pair(SGD)
    for _ in range(2):
        pair.backward(offloads=True)
    torch.testing.assert_close(clip(pair.params, 0.5), clip(pair.on_host, 0.5), check_device=False)
    assert all(isinstance(param.grad, gradients.HostGradient) for param in pair.params)
    pair.backward(offloads=True)
    pair.step()
    pair.check(1e-6)


def test_pytorchs_scaler_brings_back_one_gradient_at_a_time():
    pair, scaler = Pair(SGD, shapes=[(4096,)] * 8), torch.amp.GradScaler("cuda")
    pair.backward(offloads=True, scaler=scaler)
    torch.cuda.reset_peak_memory_stats()
    scaler.unscale_(pair.optimizer)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2 * pair.params[0].nbytes


@pytest.mark.parametrize("offloads", [False, True])
def test_a_gradient_that_the_user_keeps_has_its_values(offloads):
    pair = Pair(SGD, shapes=[(3, 2)])
    pair.backward(offloads=True)
    kept = [params[0].grad.detach() for params in (pair.params, pair.on_host)]
    pair.step()
    pair.train(1, offloads=offloads)
    torch.testing.assert_close(kept[0].cpu(), kept[1], rtol=0, atol=0)


@pytest.mark.parametrize("change", ["offload", "optimizer", "dtype"])
def test_gradients_outlive_what_has_moved_them(change):
    pair = Pair(SGD, shapes=[(3, 2)])
    pair.backward(offloads=True)
    if change == "offload":
        pair.optimizer.offload = False
        assert type(pair.params[0].grad) is torch.Tensor
    elif change == "optimizer":
        pair.optimizer = SGD.ours(pair.params)
    else:
        for params in (pair.params, pair.on_host):
            with torch.no_grad():
                params[0].data, params[0].grad.data = params[0].double(), params[0].grad.double()
    pair.step()
    torch.testing.assert_close(pair.params, pair.on_host, check_device=False)


def test_a_block_needs_the_parameters_for_itself():
    optimizer = Pair(Together(True)).optimizer
    with (
        pytest.raises(RuntimeError, match="in such a block already"),
        fusestep.offload_gradients(optimizer),
        fusestep.offload_gradients(optimizer),
    ):
        pass
    with pytest.raises(RuntimeError, match="a part of a Combined"), fusestep.offload_gradients(optimizer.optimizers[0]):
        pass


def test_a_failed_backward_is_not_counted_twice():
    pair = Pair()
    with pytest.raises(torch.OutOfMemoryError), fusestep.offload_gradients(pair.optimizer):
        pair.params[0].sum().backward()
        raise torch.OutOfMemoryError
    with pytest.raises(RuntimeError, match=r"Call optimizer\.zero_grad"):
        pair.optimizer.step()
    pair.optimizer.zero_grad()
    pair.train(1, offloads=True)
    pair.check()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("zeroed_by", ["optimizer", "adopted", "module", "patched module", "function", "hand"])
def test_zero_grad_reaches_the_host(zeroed_by, set_to_none):
    """A batch is dropped. Only with zeros does the parameter that then goes unused still follow its momentum."""
    pair = Pair(SGD, shapes=[(3,), (4,)])
    if zeroed_by == "adopted":
        pair.peer, pair.optimizer = Lion(pair.on_host, lr=0.1), Lion(pair.params, lr=0.1)
        recorded.adopt(pair.peer, {})
        recorded.adopt(pair.optimizer, {"offload": True})
    pair.train(1, offloads=True)
    pair.backward(math.nan, offloads=True)
    module = torch.nn.Module()
    module._parameters.update(first=pair.params[0], second=pair.params[1])
    with fusestep.patch() if zeroed_by == "patched module" else nullcontext():
        owner = module if "module" in zeroed_by else pair.optimizer
        if zeroed_by == "hand":
            for param in pair.params:
                param.grad = None if set_to_none else param.grad.zero_()
        else:
            fusestep.zero_grad(module, set_to_none) if zeroed_by == "function" else owner.zero_grad(set_to_none)
    pair.peer.zero_grad(set_to_none)
    pair.on_host[0].sum().backward()
    with fusestep.offload_gradients(pair.optimizer):
        pair.params[0].sum().backward()
    pair.step()
    pair.check()


def test_complex_gradients_add_up():
    param = torch.zeros(2, dtype=torch.complex64, requires_grad=True)
    optimizer = optim.SGD([param], 1.0, offload=True)
    for _ in range(3):
        with fusestep.offload_gradients(optimizer):
            param.backward(torch.full_like(param, 1 + 2j))
    optimizer.step()
    assert param.tolist() == [-3 - 6j] * 2


def test_offload_is_turned_off_inside_a_block():
    pair = Pair(SGD)
    with fusestep.offload_gradients(pair.optimizer):
        pair.optimizer.offload = False
        pair.train(1)
    torch.testing.assert_close(pair.params, pair.on_host, check_device=False)


def test_explain():
    pair = Pair()
    pair.train(1)
    pair.backward(offloads=True)
    title, *lines = fusestep.explain(pair.optimizer).splitlines()
    assert title == "AdamW: 6 of 6 parameters take kernels"
    assert all(line.endswith("kernel  on the host") for line in lines)
    pair.step()
    pair.check()


class Momentum(torch.optim.Optimizer):
    """Another package's class. If it `reads` a value, it cannot be recorded, and it keeps the old tensors."""

    def __init__(self, params, reads=False):
        super().__init__(params, {"reads": reads})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state.update(step=0, average=torch.zeros_like(param))
                state["step"] += 1
                state["average"].lerp_(param.grad, 0.5)
                if group["reads"]:
                    change = param.grad - state.get("last_grad", 0) + param - state.get("last_weight", param)
                    state.update(last_grad=param.grad, last_weight=param.data)
                    param.data = param - (state["average"] + change / 4) * (param.grad.norm().item() > 0)
                else:
                    param.mul_(0.99).add_(state["average"], alpha=-0.1 / state["step"])
        return loss

    @torch.no_grad()
    def eval(self):
        for param, state in self.state.items():
            param.add_(state["average"])


class Adopted(NamedTuple):
    reads: bool
    name = "Momentum"

    def ours(self, params, **options):
        return fusestep.convert(Momentum(params, self.reads), **options)


MANY = [(64, 80), *[(3, 5)] * 100]


@pytest.mark.parametrize(
    ("reads", "kind", "options"),
    [
        (True, torch.float32, {"max_grad_norm": 1.0}),
        (False, torch.float32, {"max_grad_norm": 1.0, "nonfinite": "skip"}),
        (False, torch.bfloat16, {"precision": "full", "state_bits": 8}),
    ],
    ids=str,
)
def test_an_adopted_optimizer(reads, kind, options, monkeypatch):
    monkeypatch.setattr(copies, "BUCKET", 2048)
    pair = Pair(Adopted(reads), kind, SHAPES if reads else MANY, **options)
    pair.train(2, offloads=True)
    pair.check()
    assert (recorded.foresee(pair.optimizer) is None) != reads

    checkpoint, pair.optimizer = pair.optimizer.state_dict(), Adopted(reads).ours(pair.params, offload=True, **options)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pair.optimizer.load_state_dict(checkpoint)
    assert torch.cuda.max_memory_allocated() == before
    (peer := Adopted(reads).ours(pair.on_host, **options)).load_state_dict(pair.peer.state_dict())
    pair.peer = peer
    pair.train(1)
    if "nonfinite" in options:
        pair.train(1, factor=math.inf)
    pair.backward()
    ran = Ran("cpu")
    assert pair.optimizer.step(lambda: 7) == 7
    assert reads or ran["kernel"] >= len(MANY)
    assert (recorded.reason_of(pair.optimizer) is None) != reads
    pair.peer.step()
    pair.optimizer.eval()
    pair.peer.eval()
    pair.check(1e-6)
    pair.optimizer.offload = False
    assert pair.optimizer.state[pair.params[0]]["average"].is_cuda


def test_a_closure_sees_the_real_parameters():
    optimizer = Adopted(True).ours([param := torch.ones(3, requires_grad=True)], offload=True)

    def closure():
        assert optimizer.param_groups[0]["params"][0] is param
        (loss := param.sum()).backward()
        return loss

    assert optimizer.step(closure) == 3 and param.eq(0.25).all()


def test_a_class_that_keeps_its_parameters_elsewhere_is_refused():
    params = [torch.ones(3, requires_grad=True)]
    for kept in (list(params), {id(params[0]): "weight"}, {"all": [params]}):
        (optimizer := Momentum(params)).kept = kept
        with pytest.raises(ValueError, match="reaches its parameters through its attribute 'kept'"):
            fusestep.convert(optimizer, offload=True)
        assert type(optimizer) is Momentum


class Together(NamedTuple):
    """Two rules, and with `own_steps` also an adopted class and a plain one."""

    own_steps: bool
    name = "Combined"

    def ours(self, params, **options):
        parts = [optim.Adagrad(params[:1]), SCHEDULE_FREE.ours(params[1 : 3 if self.own_steps else None])]
        parts += [Adopted(True).ours(params[3:5]), Momentum(params[5:])] if self.own_steps else []
        return optim.Combined(parts, **options)


@pytest.mark.parametrize("own_steps", [False, True])
def test_combined_optimizers(own_steps):
    pair = Pair(Together(own_steps), max_grad_norm=1.0)
    pair.train(2, offloads=True)
    checkpoint = pair.optimizer.state_dict()
    pair.optimizer = Together(own_steps).ours(pair.params, max_grad_norm=1.0, offload=True)
    pair.optimizer.load_state_dict(checkpoint)
    pair.check()
    pair.train(2)
    for optimizer in (pair.optimizer, pair.peer):
        optimizer.eval()
    pair.check(1e-5)


@pytest.mark.filterwarnings("ignore:Paged optimizers", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "options"), [("adamw_torch", {"offload": True}), ("paged_adamw_8bit", {"state_bits": 8})]
)
def test_the_trainer_clips_accumulates_and_resumes(name, options, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("bitsandbytes" if "paged" in name else "accelerate")

    def trained(use_cpu, resumed=None):
        torch.manual_seed(0)
        rows = [{"inputs": row, "labels": row} for row in torch.randn(16, 64)]
        usual = {"max_steps": 4, "learning_rate": 0.01, "save_steps": 2, "gradient_accumulation_steps": 2}
        quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(
            tmp_path / str(use_cpu), optim=name, use_cpu=use_cpu, **usual | quiet
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = fusestep.take_over(transformers.Trainer(Regression(), arguments, train_dataset=rows), **options)
        trainer.train(resume_from_checkpoint=resumed)
        return trainer

    with torch.device("cpu"):  # as a script has it
        expected = trained(True).model.weight
        for resumed in (None, str(tmp_path / "True" / "checkpoint-2")):
            trainer = trained(False, resumed)
            assert trainer.model.weight.is_cuda and trainer.optimizer.state[trainer.model.weight]["exp_avg"].is_cpu
            torch.testing.assert_close(
                trainer.model.weight.cpu(), expected, rtol=0, atol=0.005 if "8" in name else 1e-5
            )


@pytest.mark.parametrize("limit", [0.0, 1.0])
def test_a_plain_trainer_logs_the_norm_of_offloaded_gradients(limit, tmp_path):
    transformers = pytest.importorskip("transformers")

    def norms(use_cpu):
        torch.manual_seed(0)
        rows = [{"inputs": row, "labels": row} for row in torch.randn(8, 64)]
        model = Regression().to("cpu" if use_cpu else "cuda")
        quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, max_grad_norm=limit, use_cpu=use_cpu, **quiet)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        optimizer = optim.SGD(model.parameters(), 0.01, offload=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
        with fusestep.offload_gradients(optimizer):
            trainer.train()
        return [entry["grad_norm"] for entry in trainer.state.log_history[:2]]

    with torch.device("cpu"):
        assert norms(False) == pytest.approx(norms(True), rel=1e-4)


class Regression(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().sum()}


@pytest.mark.parametrize("name", ["SparseAdam", "AdamW"])
def test_a_sparse_gradient_stays_until_the_step(name):
    def trained(device):
        torch.manual_seed(0)
        table, scale = (torch.randn(shape, device="cpu").to(device).requires_grad_() for shape in ((9, 4), (4,)))
        params, options = ([table], {}) if name == "SparseAdam" else ([table, scale], {"lazy": True})
        optimizer = getattr(optim, name)(params, 0.1, max_grad_norm=1.0, offload=True, **options)
        for rows in ([1, 1, 3], [3, 8, 0]):
            with fusestep.offload_gradients(optimizer):
                looked_up = torch.nn.functional.embedding(torch.tensor(rows, device=device), table, sparse=True)
                (looked_up * scale).square().sum().backward()
            assert table.grad.is_sparse
            optimizer.step()
            optimizer.zero_grad()
        assert optimizer.state[table]["exp_avg"].is_cpu
        return table.cpu(), scale.cpu()

    torch.testing.assert_close(trained("cuda"), trained("cpu"))
