"""A combination against its optimizers, each by itself."""

import copy
import io
import math
import pickle

import pytest
import torch
from interrupting import run_until
from support import Lion, bits, parameters, plain, randomise_grads, snapshot, started_scaler, wide
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp

import fusestep
from fusestep import optim
from fusestep._integrations.recorded import adopt
from fusestep.optim.rules import PerElement, Scalar, sum_over_tensors

SHAPES = [(6, 4), (4, 6), (5,), (3, 2), (7,), (2, 2)]


class Signum(optim.Base):
    state_slots = {"exp_avg": PerElement()}

    @staticmethod
    def update_rule(param, grad, state, *, lr=0.1):
        state["exp_avg"] += grad
        return param - lr * state["exp_avg"].sign()


class Foreign(torch.optim.Optimizer):
    """Keeps state that belongs to no parameter, and saves an attribute."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "max_grad_norm": "its own meaning"})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        count = self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for param in group["params"]:
                total = self.state[param].setdefault("total", torch.zeros_like(param)).add_(param.grad)
                param.sub_(total, alpha=group["lr"] / (count + self.calls))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]

    def __getstate__(self):
        return super().__getstate__() | {"calls": self.calls}


def converted(params):
    return fusestep.convert(torch.optim.SGD(params, lr=0.1, momentum=0.9, foreach=False))


def recorded(params):
    adopt(optimizer := Foreign(params), {})
    return optimizer


def prodigy(params):
    return optim.Prodigy(params, d0=0.1)


MIXES = {
    "in one plan": (optim.NorMuon, Signum, converted),
    "with state in the groups": (optim.AdamW, prodigy, optim.AdamWScheduleFree),
    "with two sums over all tensors": (prodigy, optim.Lion, prodigy),
    "with a recorded step": (optim.Lion, recorded, converted),
    "with others' steps": (optim.Muon, Foreign, torch.optim.Adam),
}
every_mix = pytest.mark.parametrize("mix", MIXES)


def parts_of(mix, params):
    parts = [make(params[2 * at : 2 * at + 2]) for at, make in enumerate(MIXES[mix])]
    for part in parts:
        getattr(part, "train", tuple)()
    return parts


def copy_gradients(params, twins, factor=1.0):
    for param, twin in zip(params, twins, strict=True):
        twin.grad = param.grad * factor


@pytest.mark.parametrize("mix", [pytest.param(mix, marks=[pytest.mark.gpu] * ("plan" in mix)) for mix in MIXES])
@pytest.mark.filterwarnings("error::UserWarning:fusestep")
def test_each_part_steps_as_it_would_alone_by_one_norm_and_one_schedule(mix, ran):
    params = parameters(*SHAPES, dtype=torch.float64)
    twins = list(map(plain, params))
    combined, parts = optim.Combined(parts_of(mix, params), max_grad_norm=0.5), parts_of(mix, twins)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in (combined, *parts)]
    for _ in range(3):
        norm = math.hypot(*(wide(param.grad).norm() for param in randomise_grads(params)))
        copy_gradients(params, twins, 0.5 / (norm + 1e-6))
        for each in (combined, *parts, *schedulers):
            each.step()
        assert combined.grad_norm.item() == pytest.approx(norm)
    torch.testing.assert_close(params, twins, rtol=1e-9, atol=1e-9)
    assert [list(combined.state[param]) for param in params] == [
        list(parts[at // 2].state[twin]) for at, twin in enumerate(twins)
    ]
    assert set(ran.updates()) == {"kernel"}


def test_element_wise_parts_take_one_call_and_leave_the_gradients_alone(monkeypatch):
    params = parameters(*SHAPES)
    combined = optim.Combined([optim.AdamW(params[:2]), Signum(params[2:4]), converted(params[4:])], max_grad_norm=0.1)
    combined.step()
    grads, plans = [bits(param.grad) for param in params], []
    monkeypatch.setattr(fusestep._runtime.records, "listeners", [plans.append])
    monkeypatch.setattr(fusestep._runtime.execution, "run", None)  # the general program
    combined.step()
    assert [(plan.tensors, plan.on_kernels) for plan in plans] == [(6, 6)]
    assert [bits(param.grad) for param in params] == grads


@every_mix
@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
def test_one_bad_gradient_stops_all(mix, nonfinite):
    params = parameters(*SHAPES)
    combined = optim.Combined(parts_of(mix, params), nonfinite=nonfinite)
    combined.step()
    before, groups = snapshot(combined), copy.deepcopy(combined.state_dict()["param_groups"])
    params[-1].grad[0, 0] = math.inf
    if nonfinite == "raise":
        with pytest.raises(RuntimeError, match="parameter 1 of group 2 is non-finite"):
            combined.step()
    else:
        combined.step()
        assert combined.step_skipped
    assert (snapshot(combined), combined.state_dict()["param_groups"]) == (before, groups)


@pytest.mark.parametrize("mix", ["in one plan", "with others' steps"])
@pytest.mark.parametrize("kind", [torch.GradScaler, fusestep.GradScaler])
def test_one_scaler_serves_all(mix, kind):
    params = parameters(*SHAPES)
    twins, scaler = list(map(plain, params)), started_scaler(kind)
    scaled, unscaled = (optim.Combined(parts_of(mix, each), max_grad_norm=0.5) for each in (params, twins))
    copy_gradients(params, twins)
    copy_gradients(twins, params, scaler.get_scale())
    scaler.step(scaled)
    scaler.update()
    unscaled.step()
    torch.testing.assert_close([params, scaled.grad_norm], [twins, unscaled.grad_norm])
    torch.testing.assert_close([param.grad for param in params], [twin.grad for twin in twins])

    before, scale = snapshot(scaled), scaler.get_scale()
    params[2].grad[0] = math.nan
    scaler.step(scaled)
    scaler.update()
    assert (snapshot(scaled), scaler.get_scale()) == (before, scale / 2)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@every_mix
@pytest.mark.parametrize("way", ["checkpoint", "pickle"])
def test_a_run_goes_on_alike(mix, way):
    params = parameters(*SHAPES)
    combined = optim.Combined(parts_of(mix, params), max_grad_norm=0.5)
    for _ in range(2):
        combined.step()
    twins, resumed = pickle.loads(pickle.dumps((params, combined)))
    if way == "checkpoint":
        resumed = optim.Combined(parts_of(mix, twins), max_grad_norm=0.5)
        resumed.load_state_dict(saved(combined.state_dict()))
    copy_gradients(randomise_grads(params), twins)
    for each in (combined, resumed):
        for group in each.param_groups:
            group["lr"] /= 2
        each.step()
        each.eval()
    assert snapshot(resumed) == snapshot(combined)
    assert resumed.optimizers[2].state[twins[-1]] is resumed.state[twins[-1]]


@pytest.mark.parametrize("flat", [False, True])
def test_torch_distributed_checkpoint_resumes_it(flat):
    def made(model):
        params = list(model)
        return optim.Combined([optim.NorMuon(params[:2]), prodigy(params[2:4]), torch.optim.Adam(params[4:])])

    model, options = nn.ParameterList(map(nn.Parameter, parameters(*SHAPES))), dcp.StateDictOptions()
    options.flatten_optimizer_state_dict = flat
    combined = made(model)
    randomise_grads(list(model))
    combined.step()
    combined.zero_grad()
    resumed = made(twin := copy.deepcopy(model))
    checkpoint = copy.deepcopy(dcp.get_optimizer_state_dict(model, combined, options=options))
    dcp.set_optimizer_state_dict(twin, resumed, checkpoint, options=options)
    copy_gradients(randomise_grads(list(model)), list(twin))
    combined.step()
    resumed.step()
    assert snapshot(resumed) == snapshot(combined)


@pytest.mark.parametrize("spoil", ["order", "in the plan", "apart"])
def test_a_bad_checkpoint_changes_nothing(spoil):
    combined = optim.Combined(parts_of("with others' steps", parameters(*SHAPES)))
    combined.step()
    checkpoint = copy.deepcopy(combined.state_dict())
    combined.step()
    before = snapshot(combined)
    if spoil == "order":
        checkpoint["param_groups"].reverse()
    elif spoil == "in the plan":
        checkpoint["state"][0]["momentum_buffer"] = torch.ones(3)
    else:
        del checkpoint["state"][4]["step"]
    with pytest.raises(ValueError, match=r"belong to the optimizers \[2, 1, 0\]|momentum_buffer|no 'step'"):
        combined.load_state_dict(checkpoint)
    assert (snapshot(combined), combined.optimizers[1].calls) == (before, 2)
    assert all(part.param_groups[0] is combined.param_groups[at] for at, part in enumerate(combined.optimizers))


def test_parts_that_have_begun_go_on_in_their_own_storage():
    def made(params):
        return [optim.AdamW(params[:1], state_bits=8), optim.Lion(params[1:2], precision="full"), converted(params[2:])]

    params = parameters((64, 64), (64, 64), (64, 64), dtype=torch.bfloat16)
    twins = list(map(plain, params))
    copy_gradients(params, twins)
    ours, theirs = made(params), made(twins)
    for part in (*ours, *theirs, *theirs):
        part.step()
    combined = optim.Combined(ours)
    combined.step()
    assert list(map(bits, params[1:])) == list(map(bits, twins[1:]))
    assert combined.state_dict()["state"][0].keys() == theirs[0].state_dict()["state"][0].keys()
    combined.add_param_group({"params": (added := parameters(3, dtype=torch.bfloat16)), "part": 1})
    combined.step()
    assert combined.state[added[0]].keys() == {"exp_avg", "remainder"}


def test_options_hold_for_all_or_are_refused():
    params = parameters((64, 64), (64, 64), 3)
    combined = optim.Combined([optim.Lamb(params[:1]), optim.AdamW(params[1:2], nonfinite="skip")], state_bits=16)
    combined.step()
    assert (combined.max_grad_norm, combined.nonfinite) == (1.0, "skip")
    assert {combined.state[param]["exp_avg"].dtype for param in params[:2]} == {torch.bfloat16}
    with pytest.raises(ValueError, match="differ in max_grad_norm"):
        optim.Combined([optim.Lamb(params[:1]), optim.SGD(params[1:], max_grad_norm=2.0)])
    parts = [optim.SGD(params[:1]), Foreign(params[1:])]
    with pytest.raises(ValueError, match=r"optimizers\[1\] is not one of fusestep's, and would ignore state_bits"):
        optim.Combined(parts, state_bits=8)
    combined = optim.Combined(parts)
    with pytest.raises(ValueError, match="would ignore state_bits"):
        combined.state_bits = 8
    assert combined.state_bits is None


@pytest.mark.parametrize("way", ["attribute", "convert", "a part's attribute"])
def test_an_assigned_option_reaches_every_part_at_once_and_lasts(way):
    params = parameters(*[(64, 64)] * 3)
    (hooked := optim.Lion(params[2:])).register_step_post_hook(lambda *_: None)
    combined = optim.Combined([optim.SGD(params[:1], momentum=0.9), optim.Lion(params[1:2]), hooked])
    combined.step()
    if way == "convert":
        fusestep.convert(combined, state_bits=8)
    else:
        (combined if way == "attribute" else combined.optimizers[0]).state_bits = 8
    pickled = pickle.dumps(combined)
    assert len(pickled) < 1.7 * sum(param.nbytes for param in params)  # so no state was decoded for it
    twin = pickle.loads(pickled)
    for optimizer in (combined, twin):
        assert [part.state_bits for part in optimizer.optimizers] == [8] * 3
        assert all(x.nbytes < 4400 for state in optimizer.state.values() for x in state.values())


class Subclass(torch.optim.SGD):
    pass


def test_a_converted_subclass_is_pickled_as_a_part():
    combined = optim.Combined([fusestep.convert(Subclass(parameters(2), 0.1)), converted(parameters(3))])
    twin = pickle.loads(pickle.dumps(combined))
    copy_gradients(*([group["params"][0] for group in each.param_groups] for each in (combined, twin)))
    combined.step()
    twin.step()
    assert snapshot(twin) == snapshot(combined)


def test_ctrl_c_leaves_all_parts_stepped_or_none():
    a, b = parameters(2, 2)
    combined, b.grad = optim.Combined([optim.SGD([a], 1.0), torch.optim.SGD([b], 1.0)]), a.grad
    combined.step()
    for line in range(1, run_until(None, combined.step), 3):
        a.detach().copy_(b.detach())
        run_until(line, combined.step)
        assert torch.equal(a, b), line


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: [], "at least one optimizer"),
        (lambda a, b: optim.SGD([a]), "must be a list"),
        (lambda a, b: [optim.SGD([a]), b], r"optimizers\[1\] must be a torch.optim.Optimizer, but is Tensor"),
        (lambda a, b: [optim.SGD([a]), optim.Adam([b, a])], r"parameter 1 of optimizers\[1\] belongs to optimizers\[0"),
        (lambda a, b: [optim.SGD([a]), optim.LBFGS([b])], "needs a closure"),
        (lambda a, b: [optim.Combined([optim.SGD([a])])], "is combined already"),
    ],
)
def test_what_cannot_be_combined_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optim.Combined(make(*parameters(2, 2)))


def test_groups_are_added_and_state_is_reset_through_the_combination():
    a, b, c = parameters(2, 2, 2)
    combined = optim.Combined([optim.Adam([a]), torch.optim.Adam([b], lr=0.5)])
    for group, message in [({"params": [c]}, "which of the 2"), ({"params": [a], "part": 1}, "more than one")]:
        with pytest.raises(ValueError, match=message):
            combined.add_param_group(group)
    combined.step()
    combined.add_param_group({"params": [c], "part": 1})
    combined.state.clear()
    combined.step()
    assert [group["lr"] for group in combined.param_groups] == [1e-3, 0.5, 0.5]
    assert [combined.state[param]["step"] for param in (a, b, c)] == [1, 1, 1]
    part, group = combined.optimizers[0], {"params": parameters(2)}
    for call in (part.state_dict, lambda: part.load_state_dict({}), lambda: part.add_param_group(group)):
        with pytest.raises(RuntimeError, match="is a part of a Combined"):
            call()
    combined.param_groups[0]["part"] = 5
    with pytest.raises(ValueError, match="part must be one of 0, 1, but is 5"):
        combined.step()


def test_a_parts_hooks_run_and_a_retry_after_its_failure_is_refused():
    a, b = parameters(2, 2)
    hooked = optim.SGD([b])
    hooked.register_step_pre_hook(lambda *_: 1 / 0)
    combined = optim.Combined([optim.SGD([a]), hooked])
    with pytest.raises(ZeroDivisionError):
        combined.step()
    with pytest.raises(RuntimeError, match="would update those twice"):
        combined.step()


def test_a_hook_that_is_added_to_a_part_later_runs_or_is_refused():
    part, seen = optim.SGD([param := torch.zeros(2, requires_grad=True)], 1.0), []
    combined, param.grad = optim.Combined([optim.SGD(parameters(2)), part]), torch.ones(2)
    with (
        part.register_step_pre_hook(lambda optimizer, *_: seen.append((optimizer, param.sum().item()))),
        part.register_step_post_hook(lambda optimizer, *_: seen.append((optimizer, param.sum().item()))),
    ):
        combined.step()
    combined.step()
    assert seen == [(part, 0), (part, -2)]
    with pytest.raises(RuntimeError, match="is a part of a Combined"):
        part.register_state_dict_post_hook(print)
    with pytest.raises(RuntimeError, match="is a part of a Combined"), fusestep.step_in_backward(part):
        pass


class Normalizing(optim.Base):
    """If asked, divides by the norm of all its gradients: at every step, or by that of the first."""

    state_slots = {"norm": Scalar(None)}

    @staticmethod
    def update_rule(param, grad, state, *, always=False, at_first=False):
        if always or (at_first and state["norm"] is None):
            state["norm"] = sum_over_tensors(grad.square().sum()).sqrt()
        elif state["norm"] is None:
            state["norm"] = 1.0
        return param - grad / state["norm"]


@pytest.mark.parametrize("flag", ["always", "at_first"])
def test_two_parts_never_share_their_sums(flag):
    params = parameters(3, 4)
    expected = [(param - param.grad / param.grad.norm()).detach() for param in params]
    optim.Combined([Normalizing([param], **{flag: True}) for param in params]).step()
    torch.testing.assert_close(params, expected)

    combined = optim.Combined([Normalizing(params[:1], always=True), Normalizing(params[1:])])
    combined.step()
    before, combined.param_groups[1][flag] = snapshot(combined), True
    with pytest.raises(RuntimeError, match=r"optimizers\[0\] and optimizers\[1\] both call sum_over_tensors"):
        combined.step()
    assert snapshot(combined) == before
    combined.param_groups[1][flag] = False
    combined.step()
    assert snapshot(combined) != before


class Remembering(Signum):
    note = None

    def state_dict(self):
        return super().state_dict() | {"note": self.note}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.note = state_dict["note"]


def remembering_by_hooks(params):
    part = Signum(params)
    part.register_state_dict_post_hook(lambda part, checkpoint: checkpoint | {"note": part.note})
    part.register_load_state_dict_pre_hook(lambda part, checkpoint: setattr(part, "note", checkpoint["note"]))
    return part


@pytest.mark.parametrize("make", [Remembering, remembering_by_hooks])
def test_a_checkpoint_has_what_a_part_adds_to_its_own(make):
    combined, resumed = (optim.Combined([optim.SGD(parameters(2)), make(parameters(3))]) for _ in range(2))
    combined.step()
    combined.optimizers[1].note = "kept"
    resumed.load_state_dict(saved(combined.state_dict()))
    assert resumed.optimizers[1].note == "kept"
    torch.testing.assert_close(list(resumed.state.values()), [state for state in combined.state.values() if state])


def test_a_part_sees_a_captured_number_change():
    size = 1.0

    class Capturing(optim.Base):
        update_rule = staticmethod(lambda param, grad, state: torch.full_like(param, size))

    a, b, c = parameters(1, 1, 1)
    combined, alone = optim.Combined([optim.SGD([a]), Capturing([b])]), Capturing([c])
    combined.step()
    size = 2.0
    alone.step()
    combined.step()
    assert b.item() == 2


def test_explain_and_step_in_backward():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    twin, batch = copy.deepcopy(model), torch.randn(5, 3)
    early, late = (
        optim.Combined([optim.MuonAdamW(x[:1].append(nn.Linear(4, 1))), optim.Lion(x[1].parameters())])
        for x in (model, twin)
    )
    with fusestep.step_in_backward(early):
        model(batch).sum().backward()
    twin(batch).sum().backward()
    late.step()
    assert list(map(bits, model.parameters())) == list(map(bits, twin.parameters()))
    methods = [line.split("kernel")[1].split(";")[0].strip() for line in fusestep.explain(late).splitlines()[1:]]
    assert methods == ["Muon", "AdamW", "AdamW", "AdamW", "Lion", "Lion"]

    mixed = optim.Combined([Foreign(model[0].parameters()), optim.Lion(model[1].parameters())])
    assert fusestep.explain(mixed).startswith("Combined: 2 of 2 parameters take kernels")
    assert "Foreign" in fusestep.explain(mixed)
    with pytest.raises(RuntimeError, match="has a step of its own"), fusestep.step_in_backward(mixed):
        pass


@pytest.mark.parametrize("is_recorded", [False, True])
def test_resuming_changes_no_bit_across_changes_of_storage(is_recorded):
    def trained(resumes):
        def made():
            part = (
                fusestep.convert(Lion(params, lr=0.01), precision="auto") if is_recorded else optim.Lion(params, 0.01)
            )
            return optim.Combined([part])

        torch.manual_seed(0)
        params = parameters(40, dtype=torch.bfloat16)
        combined = made()
        for precision in ("stochastic", "full", "full", "full", "stochastic"):
            combined.precision = precision
            randomise_grads(params)
            combined.step()
            if resumes:
                checkpoint, combined = saved(combined.state_dict()), made()
                combined.load_state_dict(checkpoint)
        return snapshot(combined)

    assert trained(resumes=True) == trained(resumes=False)
