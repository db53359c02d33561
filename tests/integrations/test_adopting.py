"""Any optimizer through `convert`, `patch`, `run` and `take_over`: its step options, and what is said of it."""

import inspect
import math
from contextlib import nullcontext
from functools import partial

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from support import bits, left_alone, parameters, params_of, randomise_grads
from test_trainers import TENSORS, Regression, fit, logged, trainer_in

import fusestep
from benchmarks.references import timm_optimizers
from fusestep._integrations import patching, running
from fusestep._integrations.recorded import costs
from fusestep._runtime import records


class Heavy(torch.optim.Optimizer):
    """A step that can be recorded, and that depends on the gradient's size."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def rate(self, group, param):
        return group["lr"]

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state.update(count=0, mean=torch.zeros_like(param), square=torch.zeros_like(param))
                state["count"] += 1
                state["mean"].mul_(0.9).add_(param.grad, alpha=0.1)
                state["square"].mul_(0.9).addcmul_(param.grad, param.grad, value=0.1)
                denominator = state["square"].sqrt().add_(1)
                param.mul_(0.999).addcdiv_(state["mean"], denominator, value=-self.rate(group, param))
        return loss


class Reading(Heavy):
    def rate(self, group, param):
        return group["lr"] / (1 + param.grad.abs().max().item())


PLACE = f"test_adopting.py:{inspect.getsourcelines(Reading.rate)[1] + 1}"
COUNT = 60
both_kinds = pytest.mark.parametrize("kind", [Heavy, Reading])


def new(kind, size=7):
    torch.manual_seed(0)
    return kind(parameters(*[size] * COUNT))


@both_kinds
@pytest.mark.parametrize("scaler_kind", [None, fusestep.GradScaler, torch.amp.GradScaler])
def test_clipping_skipping_and_loss_scaling(kind, scaler_kind, ran):
    ours, theirs = fusestep.convert(new(kind), max_grad_norm=3.0, nonfinite="skip"), new(kind)
    scaler = (scaler_kind or torch.amp.GradScaler)("cpu", 64.0, enabled=bool(scaler_kind))
    for step in range(6):
        weights = [torch.randn(7) * (math.inf if step in (0, 3) else 1) for _ in range(COUNT)]
        ours.zero_grad()
        scaler.scale(sum(param @ weight for param, weight in zip(params_of(ours), weights, strict=True))).backward()
        ran.clear()
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped == (step in (0, 3))
        if step not in (0, 3):
            for param, weight in zip(params_of(theirs), weights, strict=True):
                param.grad = weight
            torch.testing.assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(theirs), 3.0))
            theirs.step()
    torch.testing.assert_close(*([params_of(each), each.state_dict()["state"]] for each in (ours, theirs)))
    assert scaler.get_scale() == (16 if scaler_kind else 1)
    assert ran == {"kernel": COUNT, "kernel norm": COUNT}  # the step, or else the clipping before it
    assert (fusestep.explain(ours).startswith(f"Heavy: {COUNT} of {COUNT}")) == (kind is Heavy)


@both_kinds
def test_under_patch_a_class_is_adopted_whenever_it_was_defined(kind, recwarn, ran):
    before = dict(vars(Heavy)).keys() - {"step"}, Heavy.__init__
    with fusestep.patch(nonfinite="skip"):

        class Later(kind):
            def __init__(self, params):
                super().__init__(params)
                self.is_plain_so_far = type(self) is Later

        optimizers = [new(kind), new(Later)]
    assert before == (dict(vars(Heavy)).keys() - {"step"}, Heavy.__init__) and type(new(Later)) is Later
    assert optimizers[1].is_plain_so_far and type(optimizers[0]) == kind  # noqa: E721
    for optimizer in [*optimizers, theirs := new(kind)]:
        torch.manual_seed(1)
        for _ in range(5):
            randomise_grads(params_of(optimizer))
            optimizer.step()
    assert ran["kernel"] // COUNT == (2 * 4 if kind is Heavy else 0)  # a few more check the recording
    for optimizer in optimizers:
        params_of(optimizer)[-1].grad[0] = math.nan
        optimizer.step()
        torch.testing.assert_close(params_of(optimizer), params_of(theirs))
    assert len(left_alone(recwarn)) == (0 if kind is Heavy else 2)
    assert all(PLACE in str(warning.message) for warning in recwarn)


@pytest.fixture
def report():
    lines = running.start({"state_bits": None})
    yield partial(lines, True)
    next(iter(patching._handles)).undo()
    records.listeners.clear()


def test_explain_and_the_report_name_the_operation_and_its_line(report):
    for optimizer in new(Heavy), new(Reading):
        for _ in range(3):
            optimizer.step()
    recordable, refused = report()
    assert recordable == f"test_adopting.Heavy: 3 steps, {2 * COUNT} of {3 * COUNT} tensor updates on kernels"
    assert refused.startswith("test_adopting.Reading took no kernels in 3 steps: ")
    for text in refused, fusestep.explain(optimizer):
        assert "item" in text and PLACE in text


def test_state_bits_under_patch_reaches_a_recorded_optimizer(ran):
    with fusestep.patch(state_bits=8):
        optimizer = new(Heavy, size=4096)
    for _ in range(3):
        optimizer.step()
    assert all(state["mean"].nbytes < 1.1 * 4096 for state in optimizer.state.values())
    assert ran["kernel"] >= 3 * COUNT


@both_kinds
def test_the_trainer_clips_and_logs_as_it_would(kind, tmp_path, recwarn, ran, monkeypatch):
    monkeypatch.setattr(costs, "_PATIENCE", 0)  # the model is tiny
    trainers = []
    for prepare in fusestep.take_over, lambda trainer: trainer:
        trainers.append(trainer := prepare(trainer_in(tmp_path, max_grad_norm=0.1)))
        trainer.optimizer_cls_and_kwargs = kind, {"lr": 1.0}
        trainer.train()
    torch.testing.assert_close(*map(logged, trainers), rtol=1e-4, atol=0)
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))
    assert ran["kernel norm"] == 4 * TENSORS <= ran["kernel"]
    assert left_alone(recwarn) == ["test_adopting.Reading"] * (kind is Reading)


@both_kinds
def test_lightning_clips_from_the_first_step(kind):
    class Module(Regression):
        def configure_optimizers(self):
            return kind(self.parameters(), lr=1.0)

    theirs = fit(Module(None), gradient_clip_val=0.05)
    ours = fit(fusestep.take_over(Module(None), nonfinite="skip"), gradient_clip_val=0.05)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Several(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        super().__init__([param for optimizer in optimizers for param in params_of(optimizer)], {})
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def test_a_wrapper_of_several_has_one_norm_and_one_skip():
    def make():
        torch.manual_seed(0)
        return Several(torch.optim.SGD(parameters(5000), lr=1, momentum=0.5), Heavy(parameters(*[7] * COUNT)))

    ours, theirs = fusestep.convert(make(), max_grad_norm=1.0, nonfinite="skip"), make()
    for step in range(4):
        for optimizer in ours, theirs:
            torch.manual_seed(step)
            randomise_grads(params_of(optimizer))
        torch.nn.utils.clip_grad_norm_(params_of(theirs), 1.0)
        ours.step()
        theirs.step()
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    before = list(map(bits, params_of(ours)))
    params_of(ours)[-1].grad[0] = math.inf
    ours.step()
    assert ours.step_skipped and list(map(bits, params_of(ours))) == before
    assert fusestep.convert(ours, state_bits=16).optimizers[0].state_bits == 16


@pytest.mark.parametrize("way", ["convert", "patch"])
@pytest.mark.parametrize("package", ["timm", "pytorch_optimizer"])
def test_lookahead_does_not_count_a_skipped_step(package, way):
    with timm_optimizers() as timm:
        kind = timm.Lookahead if package == "timm" else pytorch_optimizer.Lookahead
    with fusestep.patch(nonfinite="skip") if way == "patch" else nullcontext():
        ours = kind(new(torch.optim.Adam), k=2)
    theirs, scheduler = kind(new(torch.optim.Adam), k=2), torch.optim.lr_scheduler.StepLR(ours, 100)
    if way == "convert":
        fusestep.convert(ours, nonfinite="skip")
    for step in range(7):
        for optimizer in ours, theirs:
            torch.manual_seed(step)
            randomise_grads(params_of(optimizer))
        if step in (0, 2):
            params_of(ours)[3].grad[0] = math.nan
        else:
            theirs.step()
        assert ours.step(lambda: "loss") == "loss"
        scheduler.step()
        torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert type(ours) == kind  # noqa: E721


@pytest.mark.parametrize("kind", [Heavy, Reading, prodigyopt.Prodigy])
@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_step_that_was_bound_before_convert_takes_the_options(kind, has_scheduler):
    ours, theirs, calls = new(kind), new(kind), []
    if has_scheduler:
        torch.optim.lr_scheduler.StepLR(ours, 100)
    ours.register_step_post_hook(lambda *_: calls.append(1))
    kept = ours.step
    fusestep.convert(ours, max_grad_norm=0.5)
    for step in range(3):
        for optimizer in ours, theirs:
            torch.manual_seed(step)
            randomise_grads(params_of(optimizer))
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        kept(), theirs.step()
        torch.testing.assert_close([ours.grad_norm, params_of(ours)], [norm, params_of(theirs)])
    assert len(calls) == 3


@pytest.mark.parametrize("options", [{}, {"state_bits": 8}])
@pytest.mark.filterwarnings("ignore:.*steps by itself")
def test_a_schedule_free_optimizer_is_judged_by_its_steps_in_train_mode(options):
    optimizer = fusestep.convert(new(schedulefree.AdamWScheduleFree, size=4096), **options)
    for _ in range(2):
        before = list(map(bits, params_of(optimizer)))
        assert f"{COUNT} of {COUNT} parameters take kernels" in fusestep.explain(optimizer)
        assert not optimizer.param_groups[0]["train_mode"] and list(map(bits, params_of(optimizer))) == before
        with pytest.raises(Exception, match="not in train mode"):
            optimizer.step()
        optimizer.train(), optimizer.step(), optimizer.step(), optimizer.eval()


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {"state_bits": 8}), (torch.bfloat16, {"precision": "auto"})]
)
def test_a_schedule_free_optimizer_keeps_its_second_weights_whole_and_can_switch(dtype, options):
    first = torch.randn(4096).to(dtype)
    ours, exact = (
        schedulefree.AdamWScheduleFree([torch.nn.Parameter(first.to(each, copy=True))], 1e-3, weight_decay=0.1)
        for each in (dtype, torch.float32)
    )
    fusestep.convert(ours, **options)
    (param,), (wide,) = params_of(ours), params_of(exact)
    for mode in "train", "eval", "train", "eval":
        getattr(ours, mode)(), getattr(exact, mode)()
        for _ in range(3 * (mode == "train")):
            param.grad = torch.randn_like(param)
            wide.grad = param.grad.to(torch.float32, copy=True)
            ours.step(), exact.step()
        # The six steps go 6e-3 in all. A bfloat16 near 2 is off by up to 8e-3.
        torch.testing.assert_close(ours.state[param]["z"], exact.state[wide]["z"], rtol=0, atol=5e-4)
    torch.testing.assert_close(param.float(), wide, rtol=4 * torch.finfo(dtype).eps, atol=5e-4)


class Native(Heavy):
    """Updates out of PyTorch's sight, as the extensions of apex and DeepSpeed do."""

    def step(self):
        for param in params_of(self):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
                param.add_(param.grad, alpha=-0.1)


def test_a_step_in_an_extension_is_taken_once():
    ours, theirs = fusestep.convert(new(Native)), new(Native)
    for optimizer in (ours, theirs) * 5:
        optimizer.step()
    fusestep.explain(ours)
    assert list(map(bits, params_of(ours))) == list(map(bits, params_of(theirs)))
