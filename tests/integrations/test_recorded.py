"""A class's own step on kernels, beside the same class by itself."""

import copy
import ctypes
import gc
import io
import itertools
import operator
import pickle
import random
import re
import sys
import threading
import warnings
import weakref
from functools import partial

import pytest
import torch
from interrupting import run_until
from support import bits, started_scaler

import fusestep
from fusestep._backends.llvm import jit
from fusestep._integrations.recorded import costs, learning, reason_of, stepping

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]
COUNT, STEPS = 48, 5
SHAPES = [(6, 4)] * COUNT


class Momentum(torch.optim.Optimizer):
    """Subclasses replace `update`, or a part of it."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        self.begin()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    if not state:
                        state.update(step=0, momentum=torch.zeros_like(param))
                    state["step"] += 1
                    self.update(param, state, self.rate(group, param, state["step"]))
        return loss

    def begin(self):
        pass

    def rate(self, group, param, step):
        return group["lr"] / (1 - 0.9**step)

    def update(self, param, state, rate):
        state["momentum"].mul_(0.9).add_(param.grad, alpha=0.1)
        param.mul_(1 - 0.01 * rate).sub_(state["momentum"], alpha=rate)


class Adam(Momentum):
    def update(self, param, state, rate):
        if "square" not in state:
            state["square"] = torch.zeros_like(param)
        state["momentum"].lerp_(param.grad, 0.1)
        state["square"].lerp_(param.grad * param.grad, 0.01)
        param.addcdiv_(state["momentum"], (state["square"] / (1 - 0.99 ** state["step"])).sqrt() + 1e-8, value=-rate)


class Reading(Momentum):
    def update(self, param, state, rate):
        super().update(param, state, rate / max(param.grad.norm().item(), 1))


def variant(**members):
    return type("Variant", (Momentum,), members)


def pair(kind, shapes=SHAPES, dtype=torch.float32, lr=0.1, **options):
    """Returns a converted optimizer and a plain one, on equal parameters."""
    weights = [torch.randn(shape).to(dtype) for shape in shapes]
    ours, theirs = (kind([torch.nn.Parameter(x.clone()) for x in weights], lr) for _ in range(2))
    return fusestep.convert(ours, **options), theirs


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def set_gradients(*optimizers, scale=1.0):
    for params in zip(*map(params_of, optimizers), strict=True):
        grad = torch.randn(params[0].shape) * scale
        for param in params:
            param.grad = torch.empty_like(param).copy_(grad)


def train(*optimizers, steps=STEPS):
    for _ in range(steps):
        set_gradients(*optimizers)
        seed = int(torch.randint(2**31, ()))
        for optimizer in optimizers:
            torch.manual_seed(seed)
            random.seed(seed)
            optimizer.step()
            assert torch.is_grad_enabled()


def all_of(optimizer):
    params = params_of(optimizer)
    groups = [{key: x for key, x in group.items() if key != "params"} for group in optimizer.param_groups]
    shared = {key: x for key, x in optimizer.state.items() if isinstance(key, str)}
    return params, [p.grad for p in params], [optimizer.state.get(p, {}) for p in params], groups, shared


def assert_same(ours, theirs, **tolerances):
    torch.testing.assert_close(all_of(ours), all_of(theirs), **tolerances)


def on_kernels(ran, steps, count=COUNT):
    """The check of a new recording runs kernels too, on a few copies."""
    return steps * count <= ran["kernel"] < (steps + 1) * count


# What is recorded.


def _rebinding(self, param, state, rate):
    state["momentum"] = 0.9 * state["momentum"] + 0.1 * param.grad
    param.data = param.data - rate * state["momentum"]


def _swapping(self, param, state, rate):
    state["momentum"], state["last"] = state.get("last", param.grad).clone(), state["momentum"].add_(param.grad)
    param.sub_(state["momentum"] + state["last"], alpha=rate)


def _overwriting(self, param, state, rate):
    param.grad.add_(param, alpha=0.01)
    Momentum.update(self, param, state, rate)


def _through_views(self, param, state, rate):
    state["momentum"].view(-1).mul_(0.9).add_(param.grad.flatten())
    param.t().sub_(state["momentum"].T / param.grad.square().mean(0).sqrt()[:, None], alpha=rate)


def _old_forms(self, param, state, rate):
    state["momentum"].mul_(0.9).add_(0.1, param.grad.data)
    param.data.addcdiv_(-rate, state["momentum"], param.grad.abs() + 1)


def _changing(self, param, state, rate):
    Momentum.update(self, param, state, rate)
    if state["step"] % 2:
        param.lerp_(state.setdefault("slow", param.clone()), 0.5)


def _with_a_norm_in_state(self, param, state, rate):
    if "norm" not in state:
        state["norm"] = torch.zeros((), device=param.device)
    state["norm"].lerp_(param.grad.norm(), 0.5)
    param.sub_(state["momentum"].lerp_(param.grad / state["norm"], 0.1), alpha=rate)


def _counting_outside(self):
    self.calls = getattr(self, "calls", 0) + 1
    self.state.setdefault("k", torch.zeros(1, device="cpu")).add_(1)
    self.param_groups[0].setdefault("history", []).append(self.calls)


def _summing(self):
    total = torch.zeros(1, device=params_of(self)[0].device)
    for param in params_of(self):
        total += param.grad.square().sum()
    for param in params_of(self):
        param.grad /= total.sqrt()


RECORDED = {
    "rebound state and data": {"update": _rebinding},
    "swapped state": {"update": _swapping},
    "an overwritten gradient": {"update": _overwriting},
    "views": {"update": _through_views},
    "old signatures": {"update": _old_forms},
    "operations that change": {"update": _changing},
    "a norm in the state": {"update": _with_a_norm_in_state},
    "a running sum over all tensors": {"begin": _summing},
    "counts outside the state": {
        "begin": _counting_outside,
        "rate": lambda self, *_: 0.1 / self.calls / self.state["k"].item(),
    },
}


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("name", RECORDED)
def test_a_step_is_recorded(name, ran):
    ours, theirs = pair(variant(**RECORDED[name]))
    train(ours, theirs)
    assert reason_of(ours) is None
    assert on_kernels(ran, STEPS - 1)
    assert_same(ours, theirs)
    assert getattr(ours, "calls", 0) == getattr(theirs, "calls", 0)


def test_parameters_that_the_step_tells_apart_are_different_kinds(ran):
    def rate(self, group, param, step):
        return (0.1 if self.names[param].endswith("bias") else 0.2) / param.shape[0] * getattr(param, "factor", 1)

    ours, theirs = pair(variant(rate=rate), [(6, 4), (3, 4)] * COUNT)
    for optimizer in (ours, theirs):
        optimizer.names = {p: "bias" if at % 3 else "weight" for at, p in enumerate(params_of(optimizer))}
        params_of(optimizer)[7].factor = 3
    train(ours, theirs)
    assert on_kernels(ran, STEPS - 1, 2 * COUNT)
    assert_same(ours, theirs)


def test_a_gradient_in_another_order_and_a_reshape_that_copies():
    def update(self, param, state, rate):
        flat = state["momentum"].reshape(len(param), -1).add_(param.grad.flatten(1))  # no view under channels_last
        param.sub_(flat.view_as(param) + state["momentum"], alpha=rate)

    ours, theirs = pair(variant(update=update), [(4, 3, 2, 2)] * COUNT)
    for param in params_of(ours)[::2] + params_of(theirs)[::2]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    train(ours, theirs)
    assert reason_of(ours) is None
    assert_same(ours, theirs)


class Orthogonal(Momentum):
    """Has the form of Ultralytics' MuSGD: matrices of one width are padded into a stack, and plain SGD is added."""

    @torch.no_grad()
    def step(self):
        params, rate = params_of(self), self.param_groups[0]["lr"]
        for param in (param for param in params if not self.state[param]):
            self.state[param]["momentum"] = torch.zeros_like(param)
        means, grads = [self.state[param]["momentum"] for param in params], [param.grad for param in params]
        torch._foreach_lerp_(means, grads, 0.1)
        by_width = {}
        for at, mean in enumerate(means):
            by_width.setdefault(mean.flatten(1).size(1), []).append(at)
        for width, places in by_width.items():
            stack = torch.zeros(len(places), max(len(means[at]) for at in places), width, device=params[0].device)
            rows = [stack[number, : len(means[at])] for number, at in enumerate(places)]
            torch._foreach_add_(rows, [means[at].flatten(1) for at in places])
            stack = stack.to(self.product_dtype)
            stack = stack / stack.norm(dim=(-2, -1), keepdim=True)
            for _ in range(5):
                stack = torch.baddbmm(stack, stack @ stack.mT, stack, beta=1.5, alpha=-0.5)
            stack = stack.to(params[0].dtype)
            for number, at in enumerate(places):
                params[at].sub_(stack[number, : len(means[at])].reshape(params[at].shape), alpha=rate)
        torch._foreach_add_(params, means, alpha=-rate / 2)


@pytest.mark.cpu
def test_padded_stacks_of_matrices_are_as_accurate_as_the_class(ran):
    ours, theirs = pair(Orthogonal, [(8, 12), (5, 12), (6, 3, 2, 2), (4, 2, 3, 3)] * 10)
    exact = Orthogonal([torch.nn.Parameter(param.clone()) for param in params_of(theirs)])
    ours.product_dtype, theirs.product_dtype, exact.product_dtype = torch.bfloat16, torch.bfloat16, torch.float32
    train(ours, theirs, exact)
    assert reason_of(ours) is None and ran["kernel"] >= (STEPS - 1) * 40
    for found, expected, true in zip(*map(params_of, (ours, theirs, exact)), strict=True):
        assert (found - true).norm() <= 3 * (expected - true).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kahan_summation_keeps_its_roundings(dtype, ran):
    def update(self, param, state, rate):
        lost = state["momentum"].sub_(param.grad * 2**-14)
        before = param.clone()
        lost.add_(before.sub_(param.add_(lost)))

    ours, theirs = pair(variant(update=update), dtype=dtype)
    train(ours, theirs)
    assert on_kernels(ran, STEPS - 1)
    assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.cpu
def test_a_scheduler_causes_no_compiling_and_hooks_and_closures_run_once(monkeypatch, ran):
    ours, theirs = pair(Momentum)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(x, lambda step: step / 10) for x in (ours, theirs)]
    calls = []
    ours.register_step_pre_hook(lambda *_: calls.append("before"))
    ours.register_step_post_hook(lambda *_, unrecordable=theirs: calls.append("after"))

    def closure():
        calls.append(len(params_of(ours)))
        set_gradients(ours, theirs)
        return calls

    for step in range(STEPS):
        if step == 2:
            monkeypatch.setattr(jit, "load", None)
        assert ours.step(closure) is calls
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()
    assert calls == ["before", COUNT, "after"] * STEPS
    assert on_kernels(ran, STEPS - 1)
    assert_same(ours, theirs)


EDITS = {
    "a count": lambda optimizer, param: optimizer.state[param].update(step=100),
    "no state": lambda optimizer, param: optimizer.state.pop(param),
    "no gradient": lambda optimizer, param: setattr(param, "grad", None),
    "a sparse gradient": lambda optimizer, param: setattr(param, "grad", param.grad.to_sparse()),
    "shared state": lambda optimizer, param: optimizer.state[param].update(momentum=param.grad),
    "a copied checkpoint": lambda optimizer, param: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "a parameter less": lambda optimizer, param: params_of(optimizer).pop(),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_steps_is_followed(name):
    ours, theirs = pair(Momentum)
    train(ours, theirs, steps=3)
    set_gradients(ours, theirs)
    for optimizer in (ours, theirs):
        EDITS[name](optimizer, params_of(optimizer)[5])
        optimizer.step()
    assert_same(ours, theirs)
    train(ours, theirs, steps=2)
    assert reason_of(ours) is None
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_a_parameter_that_was_replaced_is_let_go():
    ours, _ = pair(Momentum)
    train(ours, steps=3)
    old = weakref.ref(params_of(ours)[0])
    params_of(ours)[0] = torch.nn.Parameter(torch.ones(6, 4))
    ours.state[params_of(ours)[0]] = ours.state.pop(old())
    train(ours, steps=1)
    gc.collect()
    assert old() is None


# What is not.

CALLS = 0


def _counting_globally(self):
    global CALLS
    CALLS += 1


def _from_a_neighbour(self, param, state, rate):
    Momentum.update(self, param, state, rate)
    param.add_(params_of(self)[0].grad, alpha=0.01)


def _aliasing(self, param, state, rate):
    Momentum.update(self, param, state, rate)
    state["last"] = param.grad


def _keeping(self, param, state, rate):
    Momentum.update(self, param, state, rate)
    self.last_norm = param.norm()


def _noisy(self, param, state, rate):
    Momentum.update(self, param, state, rate)
    param.add_(torch.randn_like(param), alpha=0.01)


REFUSED = {
    r"reads a tensor's value with item, at .*test_recorded.py:\d+": {
        "rate": lambda self, group, param, *_: 0.1 / param.norm().item()
    },
    "calls randn_like": {"update": _noisy},
    "random numbers": {"rate": lambda *_: random.random()},
    "calls uniform": {"rate": lambda *_: torch.empty((), device="cpu").uniform_().item()},
    "calls _standard_gamma": {"rate": lambda *_: torch._standard_gamma(torch.ones((), device="cpu")).item()},
    "calls torch.nn.init.normal_": {"rate": lambda *_: torch.nn.init.normal_(torch.empty((), device="cpu")).item()},
    "depends on which others": {"rate": lambda self, group, *_: 1 / operator.length_hint(group["params"])},
    "adds up the elements of different": {"update": _from_a_neighbour},
    "share memory": {"update": _aliasing},
    "outside its parameters' state": {"update": _keeping},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_recorded_runs_as_before(reason):
    ours, theirs = pair(variant(**REFUSED[reason], begin=_counting_outside))
    train(ours, theirs)
    assert_same(ours, theirs, rtol=0, atol=0)
    assert re.search(reason, reason_of(ours))
    assert re.search(reason, fusestep.explain(ours))


@pytest.mark.cpu
def test_a_global_count_advances_once_a_step():
    ours, _ = pair(variant(begin=_counting_globally))
    before = CALLS
    train(ours)
    assert before + STEPS == CALLS
    assert "may change a variable outside the optimizer" in reason_of(ours)


@pytest.mark.cpu
def test_native_code_that_no_mode_sees_is_found_by_its_result():
    def update(self, param, state, rate):
        Momentum.update(self, param, state, rate)
        with torch._C.DisableTorchFunction():  # as a C extension would
            ctypes.memset(param.data_ptr(), 0, param.nbytes // 2)

    ours, theirs = pair(variant(update=update))
    train(ours, theirs)
    assert "is not what its PyTorch calls give" in reason_of(ours)
    assert_same(ours, theirs, rtol=0, atol=0)


def _by_position(self, group, param, step):
    return next(0.01 if step > 3 and at == 7 else 0.1 for at, other in enumerate(group["params"]) if other is param)


def _by_count(self, group, param, step):
    count = 0
    for _ in group["params"]:
        count += 1
    return 1 / count if step > 3 else 0.1


def _share_of(items):
    return 1 / len(items)


def _by_a_zipped_count(self, group, param, step):
    places = {id(other): at for at, other in zip(itertools.count(), group["params"])}
    return 0.01 if step > 3 and places[id(param)] == 7 else 0.1


LATE = {
    "a helper's argument": lambda self, group, param, step: (0.1, _share_of(group["params"]))[step > 3],
    "a zipped count": _by_a_zipped_count,
    "a position": _by_position,
    "a length": lambda self, group, param, step: 1 / len(group["params"]) if step > 3 else 0.1,
    "a count": _by_count,
    "a random number": lambda self, group, param, step: 0.01 if step > 3 and random.random() < 0.1 else 0.1,
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", LATE)
def test_code_that_may_come_to_depend_on_all_parameters_sees_them_all(name):
    ours, theirs = pair(variant(rate=LATE[name]))
    train(ours, theirs)
    assert_same(ours, theirs)
    assert re.search(r"it may .*test_recorded.py:\d+", reason_of(ours))


UNSEEN_IN_THE_SOURCE = {
    "a length": lambda ps, p: 1 / operator.length_hint(ps),
    "a position": lambda ps, p: 0.1 / (1 + operator.indexOf(map(id, ps), id(p))),
    "an index": lambda ps, p: 0.01 if p is ps[7] else 0.1,
    "a part": lambda ps, p: 0.01 if any(p is other for other in itertools.islice(ps, 5, 9)) else 0.1,
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", UNSEEN_IN_THE_SOURCE)
def test_a_late_look_at_the_list_of_parameters_is_noticed_at_that_step(name, ran):
    look = UNSEEN_IN_THE_SOURCE[name]
    ours, theirs = pair(
        variant(rate=lambda self, group, param, step: look(group["params"], param) if step > 3 else 0.1)
    )
    train(ours, theirs)
    assert ran["kernel"] >= 2 * COUNT
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_another_threads_random_numbers_are_left_alone(ran):
    drawn = []

    def draw():
        drawn.append((random.random(), torch.rand(()).item()))

    def trace(frame, event, _):
        if frame.f_code is Momentum.begin.__code__:  # so that each draw falls within a run of the step
            (thread := threading.Thread(target=draw)).start()
            thread.join()

    ours, before = pair(Momentum)[0], sys.gettrace()
    set_gradients(ours)
    sys.settrace(trace)
    try:
        for _ in range(3):
            ours.step()
    finally:
        sys.settrace(before)
    assert len(drawn) > 3 and all(len(set(numbers)) == len(drawn) for numbers in zip(*drawn, strict=True))
    assert on_kernels(ran, 2)


@pytest.mark.cpu
def test_such_code_still_takes_kernels_where_they_are_needed(ran):
    ours, theirs = pair(variant(rate=_by_position), [(64, 64)] * 12, torch.bfloat16, precision="full")
    theirs = variant(rate=_by_position)([torch.nn.Parameter(p.float()) for p in params_of(theirs)])
    train(ours, theirs)
    assert on_kernels(ran, STEPS, 12)
    torch.testing.assert_close([p.float() for p in params_of(ours)], params_of(theirs), rtol=2**-8, atol=2e-3)


SINGLED_OUT = set()
WAYS_TO_SINGLE_OUT = {
    "is": (lambda self, p: p is self.chosen, lambda self, p: setattr(self, "chosen", p)),
    "a set": (lambda self, p: p in self.table, lambda self, p: self.table.update({p: 0})),
    "an id": (lambda self, p: id(p) in self.table, lambda self, p: self.table.update({id(p): 0})),
    "a global": (lambda self, p: p in SINGLED_OUT, lambda self, p: SINGLED_OUT.add(p)),
    "a closure": (lambda self, p: self.test(p), lambda self, p: setattr(self, "test", lambda other: other is p)),
    "an attribute": (lambda self, p: getattr(p, "is_slow", False), lambda self, p: setattr(p, "is_slow", True)),
    "requires_grad": (lambda self, p: not p.requires_grad, lambda self, p: p.requires_grad_(False)),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", WAYS_TO_SINGLE_OUT)
@pytest.mark.parametrize("is_chosen_early", [True, False])
def test_a_parameter_that_is_singled_out_from_a_later_step_on(name, is_chosen_early):
    is_slow, choose = WAYS_TO_SINGLE_OUT[name]
    ours, theirs = pair(
        variant(rate=lambda self, group, param, step: 0.01 if step > 3 and is_slow(self, param) else 0.1)
    )
    for optimizer in (ours, theirs):
        optimizer.chosen, optimizer.table, optimizer.test = None, {}, lambda param: False
    train(ours, theirs, steps=0 if is_chosen_early else 4)
    for optimizer in (ours, theirs):
        choose(optimizer, params_of(optimizer)[7])
    train(ours, theirs)
    SINGLED_OUT.clear()
    assert reason_of(ours) is None
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_a_count_of_updates_that_begins_at_a_later_step():
    def rate(self, group, param, step):
        self.updates += step > 3
        return 0.1

    ours, theirs = pair(variant(rate=rate))
    ours.updates = theirs.updates = 0
    train(ours, theirs)
    assert ours.updates == theirs.updates == 2 * COUNT


@pytest.mark.cpu
def test_a_count_on_the_parameter_advances_once_a_step():
    def rate(self, group, param, step):
        param.visits = getattr(param, "visits", 0) + 1
        return 0.1 / param.visits

    ours, theirs = pair(variant(rate=rate))
    train(ours, theirs)
    assert {param.visits for param in params_of(ours)} == {STEPS}
    assert_same(ours, theirs)


class Schedule:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return 0.1 / self.calls


def _schedule_in_a_list():
    calls = []
    return lambda: calls.append(1) or 0.1 / len(calls)


def _schedule_in_a_cell():
    calls = 0

    def schedule():
        nonlocal calls
        calls += 1
        return 0.1 / calls

    return schedule


SCHEDULES = {
    "an object": Schedule,
    "a method": lambda: Schedule().__call__,
    "a closure's list": _schedule_in_a_list,
    "a closure's variable": _schedule_in_a_cell,
    "an iterator": lambda: partial(next, (0.1 / calls for calls in range(1, 100))),
    "an iterator's method": lambda: (0.1 / calls for calls in range(1, 100)).__next__,
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("is_attribute", [True, False])
def test_a_schedule_that_the_step_calls_advances_once_a_step(name, is_attribute):
    def optimizer():
        schedule = SCHEDULES[name]()

        def from_attribute(self):
            self.current = self.schedule()

        def from_closure(self):
            self.current = schedule()

        kind = variant(begin=from_attribute if is_attribute else from_closure, rate=lambda self, *_: self.current)
        made = kind([torch.nn.Parameter(torch.ones(shape)) for shape in SHAPES])
        made.schedule = schedule
        return made

    ours, theirs = fusestep.convert(optimizer()), optimizer()
    train(ours, theirs)
    assert ours.current == theirs.current
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_a_dependence_that_the_source_does_not_show_is_found_later_and_warned_of(monkeypatch):
    def rate(self, group, param, step):
        count = operator.length_hint(group["params"])
        return 1 / count if step > 3 else 0.1

    monkeypatch.setattr(stepping, "_FIRST_AUDIT", 1)
    ours, _ = pair(variant(rate=rate))
    train(ours, steps=3)
    with pytest.warns(UserWarning, match="may differ from the class's own"):
        train(ours, steps=3)
    assert "depends on which others" in reason_of(ours)


def test_a_step_that_cannot_be_recorded_now_and_then(ran):
    def update(self, param, state, rate):
        Momentum.update(self, param, state, rate / (float(param.norm()) if state["step"] == 3 else 1))

    ours, theirs = pair(variant(update=update, begin=_counting_outside))
    train(ours, theirs)
    assert on_kernels(ran, STEPS - 2)
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_an_error_of_the_class_is_raised_as_it_was():
    def rate(self, group, param, step):
        return 1 / (3 - step)

    ours, _ = pair(variant(rate=rate, begin=_counting_outside))
    with pytest.raises(ZeroDivisionError):
        train(ours)
    assert ours.calls == 3


@pytest.mark.cpu
def test_a_few_tiny_tensors_are_left_to_the_class(ran):
    ours, theirs = pair(Momentum, SHAPES[:4])
    train(ours, theirs)
    assert "as fast" in reason_of(ours)
    assert not ran["kernel"]


@pytest.mark.cpu
def test_a_small_gain_is_looked_for_only_once_the_run_is_long_enough_to_repay_that(monkeypatch, ran):
    monkeypatch.setattr(costs, "_PATIENCE", 10)
    ours, theirs = pair(Adam, [(64, 64)] * 14)
    train(ours, theirs, steps=20)
    assert "as fast" in reason_of(ours) and not ran["kernel"]
    train(ours, theirs, steps=3)
    assert on_kernels(ran, 3, 14)
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_attempts_to_record_grow_rare(monkeypatch):
    ours, theirs = pair(Momentum)
    attempts, learn = [], learning.learn
    monkeypatch.setattr(learning, "learn", lambda *args: attempts.append(1) or learn(*args))
    for step in range(40):
        set_gradients(ours, theirs)
        for optimizer in (ours, theirs):
            params_of(optimizer)[step].grad = None  # as for experts that a batch has not used
            optimizer.step()
    assert len(attempts) <= 10
    assert_same(ours, theirs)


@pytest.mark.cpu
def test_a_closure_that_is_called_twice_sees_the_real_parameters():
    class Twice(Momentum):
        def step(self, closure):
            loss = super().step(closure)
            return super().step(closure) + loss

    def closure(optimizer):
        optimizer.zero_grad()
        (loss := torch.stack(params_of(optimizer)).square().mean()).backward()
        return loss

    ours, theirs = pair(Twice)
    for _ in range(3):
        assert ours.step(lambda: closure(ours)) == theirs.step(lambda: closure(theirs))
    assert "calls the closure more than once" in reason_of(ours)


@pytest.mark.cpu
def test_an_interrupted_replay_is_taken_whole_or_not_at_all():
    ours, theirs = pair(variant(begin=_counting_outside))
    train(ours, theirs, steps=2)
    for line in range(1, 2000, 41):
        set_gradients(ours, theirs)
        before = ours.state[params_of(ours)[0]]["step"]
        is_done = run_until(line, ours.step) < line
        if ours.state[params_of(ours)[0]]["step"] > before:
            theirs.step()
        assert_same(ours, theirs)
        if is_done:
            break


# Step options.


@pytest.mark.parametrize("kind", [Momentum, Reading])
def test_clipping_skipping_and_loss_scaling(kind):
    ours, theirs = pair(kind, max_grad_norm=0.5)
    scaler, scale = started_scaler(), 1024.0
    for step in range(STEPS + 1):
        set_gradients(ours, theirs)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        for param in params_of(ours):
            param.grad *= scale
        if overflows := step in (0, 3):
            params_of(ours)[3].grad[0, 0] = torch.inf
        scaler.step(ours)
        scaler.update()
        assert ours.step_skipped == overflows
        if overflows:
            scale /= 2
        else:
            theirs.step()
            torch.testing.assert_close(ours.grad_norm, norm)
        ours.zero_grad(), theirs.zero_grad()
        assert_same(ours, theirs)
    assert (reason_of(ours) is None) == (kind is Momentum)


@pytest.mark.parametrize("options", [{}, {"state_bits": 8}])
def test_a_step_that_raises_for_a_nan_changes_nothing(options):
    ours, _ = pair(variant(begin=_counting_outside), [(64, 64)] * 24, nonfinite="raise", **options)
    train(ours, steps=2)
    before = copy.deepcopy(all_of(ours)[2:])
    params_of(ours)[3].grad[0, 0] = torch.nan
    with pytest.raises(RuntimeError, match="parameter 3 is non-finite"):
        ours.step()
    torch.testing.assert_close(all_of(ours)[2:], before, rtol=0, atol=0)
    assert ours.state[params_of(ours)[0]]["momentum"].nbytes < 4096 * (2 if options else 5)


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_full_precision_follows_float32_and_resumes_with_its_bits():
    ours, _ = pair(Adam, SHAPES[:3], torch.bfloat16, 1e-4, precision="full")
    exact = Adam([torch.nn.Parameter(p.float()) for p in params_of(ours)], 1e-4)
    for _ in range(40):
        for param, wide in zip(params_of(ours), params_of(exact), strict=True):
            param.grad = torch.rand_like(param) + 1
            wide.grad = param.grad.float()
        ours.step(), exact.step()
    # Within one rounding. In plain bfloat16, steps of 1e-4 would move no weight above 0.03.
    torch.testing.assert_close([p.float() for p in params_of(ours)], params_of(exact), rtol=2**-8, atol=1e-5)

    resumed = fusestep.convert(Adam([torch.nn.Parameter(p.clone()) for p in params_of(ours)]), precision="full")
    resumed.load_state_dict(reloaded(ours))
    train(ours, resumed, steps=2)
    assert_same(ours, resumed, rtol=0, atol=0)
    plain = Adam([torch.nn.Parameter(p.clone()) for p in params_of(ours)])
    plain.load_state_dict(reloaded(ours))
    train(plain, steps=1)
    fusestep.convert(plain, precision="full")  # after loading, which has cast the remainders
    exact = Adam([torch.nn.Parameter(p.float()) for p in params_of(plain)], 1e-4)
    exact.load_state_dict(reloaded(plain))
    train(plain, exact, steps=2)
    assert reason_of(plain) is None
    torch.testing.assert_close([p.float() for p in params_of(plain)], params_of(exact), rtol=2**-7, atol=1e-5)


def test_small_state_is_small_from_the_first_step_and_loads_without_fusestep(ran):
    ours, theirs = pair(Adam, [(64, 64), (64, 64), (8,)], lr=0.01, state_bits=8)
    first = torch.cat([p.detach().flatten() for p in params_of(ours)])
    for steps in (1, STEPS):
        train(ours, theirs, steps=steps)
        state = ours.state[params_of(ours)[0]]
        assert [state[key].codes.dtype for key in ("momentum", "square")] == [torch.int8, torch.uint8]
    found, expected = (torch.cat([p.detach().flatten() for p in params_of(x)]) for x in (ours, theirs))
    assert (found - expected).norm() < 0.1 * (expected - first).norm()
    assert list(state) == ["step", "momentum", "square"]

    theirs.load_state_dict(reloaded(ours))
    assert bits(theirs.state[params_of(theirs)[0]]["square"]) == bits(state["square"])
    ours.state_bits = None
    assert type(state["square"]) is torch.Tensor


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"state_bits": 8}),
        (torch.float16, {"state_bits": 8}),
        (torch.bfloat16, {"precision": "stochastic"}),
        (torch.float16, {"precision": "auto"}),
    ],
)
def test_random_rounding_resumes_with_its_bits(dtype, options):
    ours, _ = pair(Adam, [(64, 64)] * 2, dtype, 0.01, **options)
    train(ours, steps=3)
    given, as_saved, refused = (
        fusestep.convert(Adam([torch.nn.Parameter(p.clone()) for p in params_of(ours)]), **each)
        for each in (options, {}, dict.fromkeys(options))
    )
    for resumed in given, as_saved:
        resumed.load_state_dict(reloaded(ours))
    with warnings.catch_warnings():  # this one does get PyTorch's cast, of which newer versions warn
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        refused.load_state_dict(reloaded(ours))
    assert (refused.precision, refused.state_bits) == (None, None)
    assert (as_saved.precision, as_saved.state_bits) == (ours.precision, ours.state_bits)
    twins = given, as_saved, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    train(ours, *twins, steps=3)
    for twin in twins:
        assert_same(ours, twin, rtol=0, atol=0)


@pytest.mark.cpu
def test_storage_that_cannot_be_honoured_is_refused():
    optimizer = Reading([torch.nn.Parameter(torch.ones(64, 64))])
    with pytest.raises(ValueError, match=r"state_bits=8 needs a step that can be recorded.*item"):
        fusestep.convert(optimizer, state_bits=8)
    assert type(optimizer) is Reading
    assert not optimizer.state


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "state_bits": 16}])
def test_a_pickle_goes_on_and_needs_fusestep_only_for_options(options):
    ours, _ = pair(Adam, [(64, 64)] * 16, **options)
    train(ours, steps=2)
    data = pickle.dumps(ours)
    assert (b"fusestep" in data) == bool(options)
    for twin in (pickle.loads(data), copy.deepcopy(ours)):
        assert isinstance(twin, Adam)
        train(twin, steps=1)
        assert twin.state[params_of(twin)[0]]["square"].dtype is (torch.bfloat16 if options else torch.float32)
        assert twin.state[params_of(twin)[0]]["step"] == 3
