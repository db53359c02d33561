"""Random sequences of what users do to an optimizer, against the float64 reference. `make soak` runs many more."""

import copy
import io
import os
import threading

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from interrupting import run_until
from support import CASES, FLOATS, PACKAGED, PATHS, Case, Trio, forget_kernels, params_of, plain, snapshot, wide

from fusestep.optim import _newton_schulz
from fusestep.optim.rules import PerGroup


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 1].copy_(tensor)


def unresolved(tensor):
    return tensor.conj_physical().conj() if tensor.is_complex() else torch._neg_view(-tensor)


def sparse_rows(tensor):
    if tensor.dim() == 0:
        return tensor
    rows = torch.randperm(len(tensor))[: len(tensor) // 2 + 1].repeat(2)  # unsorted, and each twice
    return torch.sparse_coo_tensor(rows[None], tensor[rows] / 2, tensor.shape, check_invariants=True)


# Each gives the same values in other memory.
layouts = st.sampled_from([torch.clone, transposed, offset, with_gaps, unresolved])
shapes = st.sampled_from([(5, 7), (2, 3, 4, 5), (3, 1, 4), (17,), (1,), (), (0,)])
paths = st.sampled_from(list(PATHS.values()))
gradient_kinds = st.lists(st.one_of(layouts, st.just(sparse_rows), st.none()), min_size=1, max_size=4)
places = st.integers(0, 11)

EDITS = {
    "lr": [0, 0.01, 0.2],
    "weight_decay": [0, 0.1],
    "maximize": [False, True],
    "momentum": [0, 0.5],
    "dampening": [0, 0.5],
    "nesterov": [False, True],
    "lr_decay": [0, 0.5],
    "betas": [(0.0, 0.5), (0.9, 0.99)],
    "eps": [0.01, 0.1],
}


class Training(RuleBasedStateMachine):
    @initialize(
        case=st.sampled_from(CASES),
        dtype=st.sampled_from([*FLOATS, torch.complex64]),
        path=paths,
        drawn=st.lists(st.tuples(shapes, layouts), min_size=1, max_size=4),
        kinds=gradient_kinds,
        values=st.integers(0, 2**16),
    )
    def construct(self, case, dtype, path, drawn, kinds, values):
        torch.manual_seed(values)
        if case.name == "Lion":  # rounding may flip a sign, and so a whole step
            dtype = torch.float64
        self.case, self.dtype, self.path, self.kinds = case, dtype, path, kinds
        # The first parameter always steps, and is large enough that PyTorch's error is a fair sample.
        params = [layout(torch.randn(shape, dtype=dtype)) for shape, layout in [((400,), torch.clone), *drawn]]
        self.trio = Trio(case, params, **path)

    def twins(self, place):
        """For each optimizer: it, and its version of one parameter other than the first."""
        trio = self.trio
        index = 1 + place % (len(trio.params) - 1)
        return [(o, params[index]) for o, params in zip(trio.optimizers, [trio.params, *trio.copies], strict=True)]

    @rule(kinds=gradient_kinds)
    def change_gradients(self, kinds):
        self.kinds = kinds

    @invariant()
    def a_step_follows_the_reference(self):
        decays = any(group.get("weight_decay") for group in self.trio.ours.param_groups)
        takes_sparse = self.case.name == "SGD" or (self.case.name == "Adagrad" and not decays)
        for index, param in enumerate(self.trio.params):
            kind = self.kinds[index % len(self.kinds)]
            if index == 0 or (kind is sparse_rows and not takes_sparse):
                kind = torch.clone
            param.grad = kind and kind(torch.randn(param.shape, dtype=self.dtype))
        self.trio.step()

    @rule()
    def skipped_step(self):
        ours = self.trio.ours
        ours.zero_grad()
        self.trio.params[0].grad = torch.full_like(self.trio.params[0], torch.nan)
        before, ours.nonfinite = snapshot(ours), "skip"
        ours.step()
        assert snapshot(ours) == before

    @rule(data=st.data())
    def edit_every_group(self, data):
        fixed = ["momentum"] if self.case.name == "RMSprop" else []  # its buffer is made with the rest, or never
        key = data.draw(st.sampled_from([key for key in EDITS if key in self.trio.ours.defaults and key not in fixed]))
        value = data.draw(st.sampled_from(EDITS[key]))
        for optimizer in self.trio.optimizers:
            for group in optimizer.param_groups:
                group[key] = value

    @rule(limit=st.sampled_from([None, 5.0, 1000.0]))
    def set_max_grad_norm(self, limit):
        self.trio.ours.max_grad_norm = limit

    @precondition(lambda self: self.case.name != "Adagrad")  # PyTorch 2.11's cannot
    @rule(shape=shapes, layout=layouts)
    def add_param_group(self, shape, layout):
        trio, value = self.trio, torch.randn(shape, dtype=self.dtype)
        lists = [trio.params, *trio.copies]
        for optimizer, params, convert in zip(trio.optimizers, lists, (layout, plain, wide), strict=True):
            params.append(convert(value))
            optimizer.add_param_group({"params": params[-1:], "lr": 0.05})

    @rule(place=places, layout=layouts)
    def move_parameter(self, place, layout):
        _, param = self.twins(place)[0]
        param.data = layout(plain(param))

    @rule(place=places, layout=layouts)
    def move_state(self, place, layout):
        ours, param = self.twins(place)[0]
        state = ours.state.pop(param, None)
        if state:
            ours.state[param] = {key: layout(plain(value)) for key, value in state.items()}

    @precondition(lambda self: self.case.name != "Adagrad")
    @rule(place=places)
    def forget_state(self, place):
        for optimizer, param in self.twins(place):
            optimizer.state.pop(param, None)

    @rule(through_pytorch=st.booleans())
    def save_and_load(self, through_pytorch):
        old = self.trio.ours
        checkpoint, file = old.state_dict(), io.BytesIO()

        def groups():
            return [{"params": list(group["params"])} for group in old.param_groups]

        if through_pytorch and not self.trio.has_scalars:  # PyTorch's loader casts those to the parameter's dtype
            peer = self.case.theirs(groups())
            peer.load_state_dict(copy.deepcopy(checkpoint))
            checkpoint = peer.state_dict()
        torch.save(checkpoint, file)
        new = self.case.ours(groups(), max_grad_norm=old.max_grad_norm, precision=None, **self.path)
        new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert snapshot(new) == snapshot(old)
        self.trio.ours = self.trio.optimizers[0] = new


SEED, EXAMPLES = int(os.environ.get("SOAK_SEED", 0)), int(os.environ.get("SOAK_EXAMPLES", 300))
SETTINGS = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
print(f"SOAK_SEED={SEED}")
TestTraining = seed(SEED)(Training).TestCase
TestTraining.settings = settings(SETTINGS, max_examples=EXAMPLES, stateful_step_count=20)


# Every optimizer, with `state_bits`, `lazy` and `precision`

NEWER = [
    *PACKAGED,
    Case("Muon", {"lr": 0.1}),
    Case("Muon", {"lr": 0.1, "nesterov": False, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}),
    Case("MuonAdamW", {"lr": 0.1, "eps": 0.01, "muon_lr": 0.1, "flatten": True}),
    Case("SparseAdam", {"lr": 0.1, "eps": 0.01}),
    Case("RowWiseAdagrad", {"lr": 0.1}),
    Case("RowWiseAdagrad", {"lr": 0.1, "lr_decay": 0.3, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]
SUM_OVER_TENSORS = {"Adafactor", "Lamb", "Lars", "StableAdamW", "Prodigy"}  # and so cannot step some rows alone
TAKE_SPARSE = {"SGD", "Lion", "RowWiseAdagrad", "Lamb", "Lars", "StableAdamW", "AdamWScheduleFree", "AdEMAMix", "Adopt"}

MATRICES = [(130, 33), (5, 7), (17, 256)]
OTHER_SHAPES = [(12, 33, 3, 4), (4100,), (3, 1, 4), (17,), (), (0,)]
widths = st.sampled_from([8, 16, None])
precisions = st.sampled_from(
    [
        (torch.float32, "auto"),
        (torch.float64, None),
        (torch.float16, "auto"),
        *((torch.bfloat16, own) for own in ("auto", None, "full", "stochastic")),
    ]
)
ROW_EDITS = {
    "reverse": lambda x: x.flip(0),
    "drop": lambda x: x[: len(x) * 3 // 4 + 1],
    "clone": lambda x: torch.cat([x, x[:5]]),
}


def groups_like(optimizer, convert=lambda param: param):
    return [
        {"params": list(map(convert, group["params"]))} | {key: group[key] for key in group.keys() & {"use_muon"}}
        for group in optimizer.param_groups
    ]


def values_of(optimizer):
    return [{"param": param} | optimizer.state.get(param, {}) for param in params_of(optimizer)]


class TrainingWithOptions(RuleBasedStateMachine):
    """The reference is the same optimizer in float64, on PyTorch's operations, with dense gradients and no options.

    It starts each step from our weights and state, so that they may differ by one step's rounding only.
    """

    cases = ()

    @initialize(data=st.data(), storage=precisions, state_bits=widths, lazy=st.sampled_from([True, False]), path=paths)
    def construct(self, data, storage, state_bits, lazy, path):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        self.case = data.draw(st.sampled_from(self.cases))
        self.name = self.case.name
        takes_signs = self.name == "Lion" or "caution" in self.case.options  # which rounding may flip
        self.dtype, precision = (torch.float64, None) if takes_signs else storage
        if self.dtype is torch.bfloat16 and not precision:  # other paths then compute in bfloat16, as PyTorch does
            path = PATHS["kernel"]
        self.path, self.kinds = path, [sparse_rows, torch.clone]
        self.shapes = st.sampled_from(MATRICES + (OTHER_SHAPES if self.name != "Muon" else []))
        drawn = data.draw(st.lists(st.tuples(self.shapes, layouts), min_size=1, max_size=2))
        groups = [self.group_of(shape, layout) for shape, layout in [((66, 67), torch.clone), *drawn]]
        self.ours = self.optimizer(groups, path, precision=precision, state_bits=state_bits, lazy=lazy)
        self.reference = self.widened()
        if data.draw(st.integers(0, 3)) == 0:
            self.take_first_steps_on_two_threads()

    def take_first_steps_on_two_threads(self):
        """Both compile the same kernels at once, and must end as one thread does."""
        for param in params_of(self.ours):
            param.grad = torch.randn_like(param)
        alone, *twins = (copy.deepcopy(self.ours) for _ in range(3))
        forget_kernels()
        threads = [threading.Thread(target=twin.step) for twin in twins]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        alone.step()
        assert snapshot(twins[0]) == snapshot(twins[1]) == snapshot(alone)

    def group_of(self, shape, layout):
        group = {"params": [layout(torch.randn(shape, dtype=self.dtype))]}
        return group | ({"use_muon": len(shape) > 1 and shape[0] != 130} if self.name == "MuonAdamW" else {})

    def optimizer(self, groups, path, **options):
        """The path goes into the groups, since not every constructor takes it."""
        return self.case.ours([group | path for group in groups], **options)

    def widened(self):
        """Returns a reference with our weights and state."""
        checkpoint = self.ours.state_dict()
        checkpoint["state"] = {index: dict(state) for index, state in checkpoint["state"].items()}
        options = {"max_grad_norm": self.ours.max_grad_norm, "precision": None, "state_bits": None}
        reference = self.optimizer(groups_like(self.ours, wide), PATHS["loop"], **options)
        for index, twin in enumerate(params_of(reference)):
            if (remainder := checkpoint["state"].get(index, {}).pop("remainder", None)) is not None:
                twin.copy_((twin.float().view(torch.int32) + remainder).view(torch.float32))
            if (master := checkpoint["state"].get(index, {}).pop("master_weight", None)) is not None:
                twin.copy_(master.where(master.half() == twin.half(), twin.float()))
        reference.load_state_dict(checkpoint)
        for state in reference.state.values():
            state.update({key: plain(value) for key, value in state.items() if value.is_sparse})
        return reference

    def allowance(self, param, key, exact):
        """Returns how far storing may move each value. It goes by the options, not by what was stored."""
        bits = self.ours.state_bits if key != "param" and exact.shape == param.shape and param.numel() >= 4096 else None
        if bits == 8:  # the signed code's least values lie evenly
            return exact.abs() / 8 + exact.abs().max() / 128
        is_narrow = self.dtype.itemsize == 2 and self.ours.precision != "full"
        subnormal = 2**-24 if self.dtype is torch.float16 and key == "param" else 0
        return exact.abs() * (2**-7 if bits == 16 or is_narrow else 2**-21) + subnormal

    def compare(self, before=None, is_exact=False):
        """Holds our weights and state to the reference's, and then makes them the reference's."""
        reference, self.reference = self.reference, self.widened()
        found, wanted = values_of(self.reference), values_of(reference)
        for index, param in enumerate(params_of(self.ours)):
            assert found[index].keys() == wanted[index].keys()
            for key, exact in wanted[index].items() if param.numel() else ():
                allowed = 0 if is_exact else self.allowance(param, key, exact)
                if before:  # float32 arithmetic errs in proportion to its terms. Muon's iteration magnifies that
                    old = before[index].get(key, exact * 0)
                    share = 2**-6 if key == "param" and self.name.startswith("Muon") else 2**-14
                    allowed = allowed + share * (exact - old).abs().max() + 2**-21 * old.abs().max()
                assert ((found[index][key] - exact).abs() <= allowed).all(), (index, key)
        for group, twin in zip(self.ours.param_groups, reference.param_groups, strict=True):
            for key in (key for key, slot in self.ours.state_slots.items() if isinstance(slot, PerGroup)):
                assert group[key] == pytest.approx(twin[key], rel=1e-3, abs=1e-6), key

    @property
    def is_lazy(self):
        return self.ours.lazy or self.name == "SparseAdam"

    def takes_sparse(self, group):
        (param,) = group["params"]
        if not self.is_lazy:
            return self.name in TAKE_SPARSE or (self.name == "Adagrad" and not group["weight_decay"])
        if self.name in ("ASGD", "AdamWScheduleFree"):  # they average the weights over time
            return False
        has_sums = self.name in SUM_OVER_TENSORS or group.get("caution") or group.get("use_muon", self.name == "Muon")
        return not has_sums and (self.name != "RowWiseAdagrad" or param.dim() > 1)

    def first_value(self, key, group, old):
        first = self.ours.state_slots[key].first
        return old["param"] if first == "param" else torch.tensor(float(group.get(first, first or 0)))

    @rule(kinds=gradient_kinds)
    def change_gradients(self, kinds):
        self.kinds = kinds

    @invariant()
    def a_step_follows_the_reference(self):
        groups, twins = self.ours.param_groups, params_of(self.reference)
        for index, (group, param, twin) in enumerate(zip(groups, params_of(self.ours), twins, strict=True)):
            kind = self.kinds[index % len(self.kinds)]
            kind = torch.clone if kind is sparse_rows and not self.takes_sparse(group) else kind
            scales = torch.randint(-3, 3, param.shape[:1] + (1,) * (param.dim() - 1)).exp2()  # so that grids differ
            param.grad = kind and kind((scales * torch.randn(param.shape)).to(self.dtype))
            twin.grad = kind and wide(param.grad)
        before, old_weights = copy.deepcopy(values_of(self.reference)), list(map(plain, params_of(self.ours)))
        self.ours.step()
        self.reference.step()
        for group, weights, old, new in zip(groups, old_weights, before, values_of(self.reference), strict=True):
            if self.is_lazy and (grad := group["params"][0].grad) is not None and grad.is_sparse:
                is_idle = torch.ones(len(grad), dtype=torch.bool).index_fill(0, grad._indices()[0], False)
                for key in (key for key in new if new[key].dim()):
                    kept = old[key] if key in old else self.first_value(key, group, old)
                    new[key][is_idle] = kept.double().expand_as(new[key])[is_idle]
                assert torch.equal(group["params"][0][is_idle], weights[is_idle])
        self.compare(before)

    def skip(self):
        for param in params_of(self.ours):
            param.grad = torch.full_like(param, torch.nan)
        self.ours.nonfinite = "skip"
        self.ours.step()
        self.ours.nonfinite = "propagate"

    @rule()
    def skipped_step(self):
        before = snapshot(self.ours)
        self.skip()
        assert snapshot(self.ours) == before

    @rule(state_bits=widths)
    def set_state_bits(self, state_bits):
        self.ours.state_bits = state_bits
        self.compare()

    @rule()
    def toggle_lazy(self):
        self.ours.lazy = not self.ours.lazy
        self.compare()  # 8-bit state is stored otherwise if it is lazy, so it may be rounded once more

    @rule(limit=st.sampled_from([5.0, None]))
    def set_max_grad_norm(self, limit):
        self.ours.max_grad_norm = self.reference.max_grad_norm = limit

    @rule(key=st.sampled_from(["weight_decay", "lr", "maximize"]), data=st.data())
    def edit_every_group(self, key, data):
        value = data.draw(st.sampled_from(EDITS[key]))
        for group in self.ours.param_groups + self.reference.param_groups:
            group.update({key: value} if key in group else {})

    @rule(data=st.data(), layout=layouts)
    def add_param_group(self, data, layout):
        self.ours.add_param_group(self.group_of(data.draw(self.shapes), layout) | self.path)
        self.reference = self.widened()

    @rule(place=places, layout=layouts)
    def move_parameter(self, place, layout):
        params = params_of(self.ours)
        param = params[place % len(params)]
        param.data = layout(plain(param))
        self.skip()  # codes follow their parameter's layout at the next step, and are rounded once more
        self.compare()

    @precondition(lambda self: self.name != "Adagrad")
    @rule(place=places)
    def forget_state(self, place):
        params = params_of(self.ours)
        self.ours.state.pop(params[place % len(params)], None)
        self.reference = self.widened()

    def started(self, place):
        """Returns one parameter's group, and those of its state tensors that have its shape."""
        group = self.ours.param_groups[place % len(self.ours.param_groups)]
        state = self.ours.state.get(group["params"][0], {})
        return group, {key: x for key, x in state.items() if x.dim() and x.shape == group["params"][0].shape}

    @rule(place=places, in_place=st.booleans())
    def reset_momentum(self, place, in_place):
        group, tensors = self.started(place)
        (param,), twin = group["params"], params_of(self.reference)[place % len(self.ours.param_groups)]
        for key in tensors.keys() & {"exp_avg", "momentum_buffer", "m1"}:
            self.reference.state[twin][key].zero_()
            self.ours.state[param][key] = tensors[key].zero_() if in_place else torch.zeros_like(param)
        self.compare()

    @precondition(lambda self: self.name not in ("Adafactor", "RowWiseAdagrad"))  # whose state has other shapes
    @rule(place=places, edit=st.sampled_from(list(ROW_EDITS.values())))
    def edit_rows(self, place, edit):
        (group, tensors), index = self.started(place), place % len(self.ours.param_groups)
        if not tensors or any(tensor.is_sparse for tensor in tensors.values()):
            return
        for optimizer, own in ((self.ours, group), (self.reference, self.reference.param_groups[index])):
            state = optimizer.state.pop(own["params"][0])
            state.update({key: edit(state[key]) for key in tensors if key in state})
            own["params"] = [edit(own["params"][0].detach()).clone()]
            optimizer.state[own["params"][0]] = state
        self.compare()

    @rule(share=st.floats(0, 1), method=st.sampled_from(["step", "state_bits", "load_state_dict", "eval"]))
    def interrupt(self, share, method):
        checkpoint = copy.deepcopy(self.ours.state_dict())
        for param in params_of(self.ours):
            param.grad = torch.randn_like(param)
        act = {
            "step": lambda own: own.step(),
            "state_bits": lambda own: setattr(own, "state_bits", 16 if own.state_bits == 8 else 8),
            "load_state_dict": lambda own: own.load_state_dict(checkpoint | {"state": {}}),
            "eval": lambda own: getattr(own, "eval", tuple)(),
        }[method]
        untouched, warm, finished, interrupted = (copy.deepcopy(self.ours) for _ in range(4))
        act(warm)
        run_until(1 + int(share * run_until(None, lambda: act(finished))), lambda: act(interrupted))
        outcomes = [(snapshot(own), own.state_dict()["param_groups"]) for own in (interrupted, untouched, finished)]
        assert outcomes[0] in outcomes[1:]

    @rule(state_bits=widths)
    def save_and_load(self, state_bits):
        old, file = self.ours, io.BytesIO()
        torch.save(old.state_dict(), file)
        options = {name: getattr(old, name) for name in ("precision", "lazy", "max_grad_norm")}
        self.ours = self.optimizer(groups_like(old), self.path, state_bits=state_bits, **options)
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        self.compare(is_exact=state_bits == old.state_bits)


@pytest.mark.parametrize("name", [*dict.fromkeys(case.name for case in NEWER), "all others"])
def test_training_with_options(name, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: False)  # or its error would hide others
    cases = [case for case in NEWER if case.name == name] or CASES
    machine = seed(f"{SEED} {name}")(type("Training", (TrainingWithOptions,), {"cases": cases}))
    examples = max(EXAMPLES // 100, 1) * (3 if cases is CASES else 1)
    run_state_machine_as_test(machine, settings=settings(SETTINGS, max_examples=examples, stateful_step_count=10))
