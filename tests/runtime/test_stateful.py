"""Random sequences of what users do to an optimizer, against the float64 reference. `make soak` runs many more."""

import copy
import io
import math
import os
import pickle
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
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
from support import (
    CASES,
    DEVICE,
    FLOATS,
    PACKAGED,
    PATHS,
    Case,
    Trio,
    bits,
    forget_kernels,
    params_of,
    plain,
    snapshot,
    wide,
)

import fusestep
from benchmarks import packages
from fusestep import optim
from fusestep._integrations.backward import buckets
from fusestep._integrations.recorded import costs
from fusestep._runtime.offload import copies, gradients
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


def step_at_once(optimizers):
    """Steps each on a thread of its own."""
    threads = [threading.Thread(target=optimizer.step) for optimizer in optimizers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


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
if os.environ.get("SOAK_SHRINK") == "0":  # shrinking a failure can take many minutes
    SETTINGS = settings(SETTINGS, phases=[Phase.generate])
print(f"SOAK_SEED={SEED}")
TestTraining = seed(SEED)(Training).TestCase
TestTraining.settings = settings(SETTINGS, max_examples=EXAMPLES, stateful_step_count=20)


# Every optimizer, with `state_bits`, `lazy` and `precision`

NEWER = [
    *PACKAGED,
    Case("Muon", {"lr": 0.1}),
    Case("Muon", {"lr": 0.1, "nesterov": False, "weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}),
    Case("MuonAdamW", {"lr": 0.1, "eps": 0.01, "muon_lr": 0.1, "flatten": True}),
    Case("Muon", {"lr": 0.1, "flatten": False, "splits": 2, "ns_coefficients": "polar_express"}),
    Case(
        "Muon", {"lr": 0.1, "flatten": True, "transposed": True, "ns_coefficients": [(3.0, -3.2, 1.2), (2, -1.5, 0.5)]}
    ),
    Case("NorMuon", {"lr": 0.1, "weight_decay": 0.1}),
    Case("NorMuon", {"lr": 0.1, "flatten": False, "transposed": True}),
    Case("NorMuon", {"lr": 0.1, "flatten": True, "splits": 2, "nesterov": False}),
    Case("SparseAdam", {"lr": 0.1, "eps": 0.01}),
    Case("RowWiseAdagrad", {"lr": 0.1}),
    Case("RowWiseAdagrad", {"lr": 0.1, "lr_decay": 0.3, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]
SUM_OVER_TENSORS = {"Adafactor", "Lamb", "Lars", "StableAdamW", "Prodigy"}  # and so cannot step some rows alone
TAKE_SPARSE = {"SGD", "Lion", "RowWiseAdagrad", "Lamb", "Lars", "StableAdamW", "AdamWScheduleFree", "AdEMAMix", "Adopt"}

MATRICES = [(130, 33), (5, 7), (17, 256)]
STACKS = [(4, 34, 33), (2, 6, 5), (6, 4, 2, 3)]  # whose rows are even, however they are read
OTHER_SHAPES = [(12, 33, 3, 4), (4100,), (3, 1, 4), (17,), (), (0,)]
widths = st.sampled_from([8, 16, None])
precisions = st.sampled_from(
    [
        (torch.float32, "auto"),
        (torch.float64, None),
        (torch.float16, "auto"),
        *((torch.bfloat16, precision) for precision in ("auto", None, "full", "stochastic")),
    ]
)
ROW_EDITS = {
    "reverse": lambda x: x.flip(0),
    "drop": lambda x: x[: len(x) * 3 // 4 + 1],
    "clone": lambda x: torch.cat([x, x[:5]]),
}


def groups_like(optimizer, convert=lambda param: param, keys=("use_muon",)):
    return [
        {"params": list(map(convert, group["params"]))} | {key: group[key] for key in group.keys() & keys}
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
        on_matrices = STACKS if "flatten" in self.case.options else MATRICES
        self.shapes = st.sampled_from(on_matrices if self.name.endswith("Muon") else MATRICES + OTHER_SHAPES)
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
        step_at_once(twins)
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

    def allowance(self, group, key, exact):
        """Returns how far storing may move each value. It goes by the options, not by what was stored."""
        (param,), precision = group["params"], group.get("precision", self.ours.precision)
        is_large = key != "param" and exact.shape == param.shape and param.numel() >= 4096
        state_bits = group.get("state_bits", self.ours.state_bits) if is_large else None
        if state_bits == 8:  # the signed code's least values lie evenly
            return exact.abs() / 8 + exact.abs().max() / 128
        is_narrow = self.dtype.itemsize == 2 and precision != "full"
        subnormal = 2**-24 if self.dtype is torch.float16 and key == "param" else 0
        return exact.abs() * (2**-7 if state_bits == 16 or is_narrow else 2**-21) + subnormal

    def compare(self, before=None, is_exact=False):
        """Holds our weights and state to the reference's, and then makes them the reference's."""
        reference, self.reference = self.reference, self.widened()
        found, wanted = values_of(self.reference), values_of(reference)
        for index, param in enumerate(params_of(self.ours)):
            assert found[index].keys() == wanted[index].keys()
            for key, exact in wanted[index].items() if param.numel() else ():
                allowed = 0 if is_exact else self.allowance(self.ours.param_groups[index], key, exact)
                if before:  # float32 arithmetic errs in proportion to its terms. Muon's iteration magnifies that
                    old = before[index].get(key, exact * 0)
                    share = 2**-6 if key.startswith(("param", "second_momentum")) and "Muon" in self.name else 2**-14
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
        has_sums = self.name in SUM_OVER_TENSORS or group.get("caution") or group.get("use_muon", "Muon" in self.name)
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

    @rule(place=places, state_bits=widths, precision=st.sampled_from(["auto", "full", "stochastic"]))
    def give_a_group_its_own_storage(self, place, state_bits, precision):
        self.started(place)[0].update(state_bits=state_bits, precision=precision)
        self.skip()  # which converts the state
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
        self.step_with_conversion()

    def step_with_conversion(self):
        """State follows a new layout or size at its next step, and is rounded once more. Loading does the same."""
        ours, kinds, self.ours = self.ours, self.kinds, copy.deepcopy(self.ours)
        self.ours.load_state_dict(ours.state_dict())
        self.compare()
        self.ours, self.kinds = ours, [torch.clone]
        self.a_step_follows_the_reference()
        self.kinds = kinds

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

    @precondition(lambda self: self.name not in ("Adafactor", "RowWiseAdagrad", "NorMuon"))  # with other shapes
    @precondition(lambda self: "splits" not in self.case.options)
    @rule(place=places, edit=st.sampled_from(list(ROW_EDITS.values())))
    def edit_rows(self, place, edit):
        (group, tensors), index = self.started(place), place % len(self.ours.param_groups)
        if not tensors or any(tensor.is_sparse for tensor in tensors.values()):
            return
        for optimizer, edited in ((self.ours, group), (self.reference, self.reference.param_groups[index])):
            state = optimizer.state.pop(edited["params"][0])
            state.update({key: edit(state[key]) for key in tensors if key in state})
            edited["params"] = [edit(edited["params"][0].detach()).clone()]
            optimizer.state[edited["params"][0]] = state
        self.step_with_conversion()

    @rule(share=st.floats(0, 1), method=st.sampled_from(["step", "state_bits", "load_state_dict", "eval"]))
    def interrupt(self, share, method):
        checkpoint = copy.deepcopy(self.ours.state_dict())
        for param in params_of(self.ours):
            param.grad = torch.randn_like(param)
        act = {
            "step": lambda x: x.step(),
            "state_bits": lambda x: setattr(x, "state_bits", 16 if x.state_bits == 8 else 8),
            "load_state_dict": lambda x: x.load_state_dict(checkpoint | {"state": {}}),
            "eval": lambda x: getattr(x, "eval", tuple)(),
        }[method]
        untouched, warm, finished, interrupted = (copy.deepcopy(self.ours) for _ in range(4))
        act(warm)
        run_until(1 + int(share * run_until(None, lambda: act(finished))), lambda: act(interrupted))
        outcomes = [(snapshot(x), x.state_dict()["param_groups"]) for x in (interrupted, untouched, finished)]
        assert outcomes[0] in outcomes[1:]

    @rule(state_bits=widths)
    def save_and_load(self, state_bits):
        old, file = self.ours, io.BytesIO()
        torch.save(old.state_dict(), file)
        options = {name: getattr(old, name) for name in ("precision", "lazy", "max_grad_norm")}
        self.ours = self.optimizer(
            groups_like(old, keys=("use_muon", "precision", "state_bits")), self.path, state_bits=state_bits, **options
        )
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        self.compare(is_exact=state_bits == old.state_bits)


@pytest.mark.parametrize("name", [*dict.fromkeys(case.name for case in NEWER), "all others"])
def test_training_with_options(name, monkeypatch):
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: False)  # or its error would hide others
    cases = [case for case in NEWER if case.name == name] or CASES
    machine = seed(f"{SEED} {name}")(type("Training", (TrainingWithOptions,), {"cases": cases}))
    examples = max(EXAMPLES // 100, 1) * (3 if cases is CASES else 1)
    run_state_machine_as_test(machine, settings=settings(SETTINGS, max_examples=examples, stateful_step_count=10))


# Several optimizers as one, other packages' classes, offload, and the blocks around `backward()`


class Subclass(torch.optim.SGD):
    """A user's, which `convert` puts on a rule."""


def of_timm(name, params):
    return packages.constructors("timm")[name]([{"params": params, "eps": 0.01}], 0.05)


def hooked(params):
    (optimizer := optim.SGD(params, 0.05, 0.9)).register_step_post_hook(lambda *_: None)
    return optimizer


LARGE, SMALL = (64, 66), (4, 7)
PARTS = {  # how each is made, and the shapes of its parameters
    "AdamW": (partial(optim.AdamW, lr=0.05, eps=0.01), [LARGE, ()]),
    "SGD": (partial(optim.SGD, lr=0.05, momentum=0.9), [LARGE, (0,), SMALL]),
    "Adafactor": (partial(optim.Adafactor, lr=0.2), [LARGE, (5,)]),
    "StableAdamW": (partial(optim.StableAdamW, lr=0.05, eps=0.01), [LARGE, SMALL]),
    "Prodigy": (partial(optim.Prodigy, d0=0.02, growth_rate=1.02, d_coef=1e-3), [LARGE, SMALL]),
    "schedule-free": (partial(optim.AdamWScheduleFree, lr=0.05, eps=0.01), [LARGE, SMALL]),
    "NorMuon": (partial(optim.NorMuon, lr=0.2, flatten=False, splits=2), [(2, 32, 66), SMALL]),
    "MuonAdamW": (
        lambda params: optim.MuonAdamW(
            [{"params": params[:1], "use_muon": True}, {"params": params[1:]}], 0.05, eps=0.01, muon_lr=0.2
        ),
        [(40, 110), SMALL],
    ),
    "converted": (partial(Subclass, lr=0.05, momentum=0.9), [LARGE, SMALL]),
    "hooked": (hooked, [LARGE, SMALL]),
    "timm's AdamW": (partial(of_timm, "adamwlegacy"), [LARGE, SMALL]),
    "timm's RMSprop": (partial(of_timm, "rmsproptf"), [LARGE, SMALL]),
    "PyTorch's own": (partial(torch.optim.Adam, lr=0.05, eps=0.01), [SMALL]),
}
RECORDED = {"timm's AdamW", "timm's RMSprop"}
NEED_ALL_GRADIENTS = {*RECORDED, "hooked", "PyTorch's own", "Prodigy"}
storages = st.fixed_dictionaries(
    {}, optional={"state_bits": widths, "precision": st.sampled_from(["auto", "full", "stochastic"])}
)
loops = st.fixed_dictionaries(
    {
        "has_block": st.sampled_from([True, False]),
        "batches": st.integers(1, 3),
        "scaler": st.sampled_from([None, fusestep.GradScaler, torch.GradScaler]),
        "limit": st.sampled_from([None, 0.25]),
        "zeroing": st.sampled_from(["optimizer", "zeros", "parts", "by hand"]),
        "unused": st.sampled_from([None, 1, 2, 3]),
    }
)


def parts_of(optimizer):
    return getattr(optimizer, "optimizers", [optimizer])


def contents(optimizer):
    """Returns the bits of the weights and of a checkpoint."""
    checkpoint = optimizer.state_dict()
    states = {key: state for key, state in checkpoint["state"].items() if state}
    tensors = {(key, name): bits(torch.as_tensor(x).cpu()) for key in states for name, x in states[key].items()}
    groups = [{"differentiable": False} | group for group in checkpoint["param_groups"]]  # which loading adds
    return [bits(param.cpu()) for param in params_of(optimizer)], tensors, groups


class TrainingCombined(RuleBasedStateMachine):
    """Ours has the bits of a peer: the same on the CPU, which takes ordinary steps and is never saved or copied.

    Both stay near the reference, which has each part by itself, unconverted and in float64. It starts each step from
    our weights. Gradients are small multiples of 1/8, and the norm is their maximum, so sums and norms are exact.
    """

    @initialize(
        drawn=st.lists(st.tuples(st.sampled_from(list(PARTS)), storages), min_size=1, max_size=3),
        dtype=st.sampled_from([torch.bfloat16, torch.float32]),
        offload=st.booleans(),
        loop=loops,
        values=st.integers(0, 2**16),
    )
    def construct(self, drawn, dtype, offload, loop, values):
        torch.manual_seed(values)
        self.drawn, self.names, self.loop, self.dtype = drawn, {name for name, _ in drawn}, loop, dtype
        self.offload, self.edits = offload or DEVICE != "cpu", []
        self.is_lossy = dtype.itemsize == 2 or any(storage.get("state_bits") for _, storage in drawn)
        weights = [(torch.randn(shape) / 8).to(dtype) for name, _ in drawn for shape in PARTS[name][1]]
        self.ours = self.combination([x.to(DEVICE, copy=True).requires_grad_() for x in weights], self.offload)
        self.peer = self.combination([x.clone().requires_grad_() for x in weights], False)
        self.twins = [wide(x) for x in weights]
        self.reference = self.parts(self.twins)

    def parts(self, params):
        params = iter(params)
        parts = [PARTS[name][0]([next(params) for _ in PARTS[name][1]]) for name, _ in self.drawn]
        for part in parts:
            getattr(part, "train", tuple)()
        return parts

    def combination(self, params, offload, has_storage=True):
        """Returns a new optimizer for these parameters, with the groups and the options that were added since."""
        parts, count = self.parts(params), sum(len(PARTS[name][1]) for name, _ in self.drawn)
        for part, (name, storage) in zip(parts, self.drawn, strict=True):
            if name != "PyTorch's own":
                fusestep.convert(part, **{"precision": "auto"} | (storage if has_storage else {}))
        is_alone = len(parts) == 1 and self.names != {"PyTorch's own"}
        optimizer = fusestep.convert(parts[0], offload=offload) if is_alone else optim.Combined(parts, offload=offload)
        optimizer.norm_type, added = math.inf, iter(params[count:])
        for edit in self.edits:
            if "part" in edit:
                optimizer.add_param_group({"params": [next(added)]} | ({} if is_alone else edit))
            elif has_storage:
                fusestep.convert(optimizer, **edit)
        return optimizer

    @property
    def steps_in_backward(self):
        return self.loop["has_block"] and not (self.offload or self.names & NEED_ALL_GRADIENTS)

    @rule(loop=loops)
    def change_the_loop(self, loop):
        self.loop = loop

    def train(self, optimizer, batches):
        """Takes a step, as the loop says. Only ours has the blocks."""
        loop, params, is_ours = self.loop, params_of(optimizer), optimizer is not self.peer
        kind, limit, is_early = loop["scaler"], loop["limit"], self.steps_in_backward
        scaler = (kind or torch.GradScaler)(params[0].device.type, 4.0, enabled=bool(kind) and not is_early)
        optimizer.max_grad_norm = None if is_early else limit
        for slopes in batches:
            loss = sum((params[at] * x.to(params[at])).sum().float() for at, x in slopes.items())
            block = nullcontext()
            if is_ours and is_early and slopes is batches[-1]:
                block = fusestep.step_in_backward(optimizer, max_tensor_norm=limit)
            elif is_ours and loop["has_block"] and self.offload:
                block = fusestep.offload_gradients(optimizer)
            with block:
                scaler.scale(loss).backward()
        for param in params if is_early and limit and not is_ours else ():
            fusestep.clip_grad_norm_(param, limit)
        scaler.step(optimizer)

    def zero_grad(self, optimizer):
        if self.loop["zeroing"] == "by hand":
            for param in params_of(optimizer):
                param.grad = None
        for each in {"parts": parts_of(optimizer), "by hand": []}.get(self.loop["zeroing"], [optimizer]):
            each.zero_grad(self.loop["zeroing"] != "zeros")

    def batches(self):
        used = [(at, twin) for at, twin in enumerate(self.twins) if at != self.loop["unused"]]
        return [{at: torch.randint(-8, 9, x.shape) / 8 for at, x in used} for _ in range(self.loop["batches"])]

    @invariant()
    def a_step_follows_the_peer_and_the_reference(self):
        batches, limit = self.batches(), self.loop["limit"]
        before = list(map(wide, params := params_of(self.peer)))
        for at, (param, twin) in enumerate(zip(params, self.twins, strict=True)):
            twin.copy_(before[at])
            grads = [slopes[at] for slopes in batches if at in slopes] + [param.grad] * (param.grad is not None)
            twin.grad = wide(sum(grads)) if grads else None
        for clipped in () if not limit else self.twins if self.steps_in_backward else [self.twins]:
            fusestep.clip_grad_norm_(clipped, limit, 2 if self.steps_in_backward else math.inf)
        for part in self.reference:
            part.step()
        for optimizer in (self.ours, self.peer):
            self.train(optimizer, batches)
            self.zero_grad(optimizer)
        assert contents(self.ours) == contents(self.peer)
        share = 0.5 if self.is_lossy else 2**-6
        for at, (param, twin) in enumerate(zip(params, self.twins, strict=True)):
            rounding = 4 * torch.finfo(self.dtype).eps * max(twin.norm(), before[at].norm(), 0.25)
            assert (wide(param) - twin).norm() <= share * (twin - before[at]).norm() + rounding, at

    @precondition(lambda self: not self.steps_in_backward)
    @rule()
    def skipped_step(self):
        (batches := self.batches())[-1][0][0, 0], before = math.inf, contents(self.ours)
        self.ours.nonfinite = "skip"
        self.train(self.ours, batches)
        self.ours.nonfinite = "propagate"
        assert self.ours.step_skipped and contents(self.ours) == before
        self.free_gradients()

    def free_gradients(self):
        self.ours.zero_grad()
        self.peer.zero_grad()

    @rule(factor=st.sampled_from([0.5, 1.5]))
    def scale_the_rates(self, factor):
        for optimizer in (self.ours, self.peer, *self.reference):
            for group in optimizer.param_groups:
                group["lr"] = min(group["lr"] * factor, 1.0)

    @precondition(lambda self: "PyTorch's own" not in self.names)
    @rule(storage=storages)
    def set_storage(self, storage):
        self.edits.append(storage)
        self.is_lossy |= bool(storage.get("state_bits"))
        for name, value in storage.items():
            setattr(self.ours, name, value)
            setattr(self.peer, name, value)

    @rule()
    def toggle_offload(self):
        """A GPU's kernels have other bits than the CPU's, so there it is on again for the step."""
        self.ours.offload = not self.offload
        self.ours.offload = self.offload = not self.offload or DEVICE != "cpu"

    @rule(place=places)
    def add_param_group(self, place):
        value, edit = (torch.randn(SMALL) / 8).to(self.dtype), {"part": place % len(self.drawn)}
        self.edits.append(edit)
        for optimizer, device in ((self.ours, DEVICE), (self.peer, "cpu")):
            group = {"params": [value.to(device, copy=True).requires_grad_()]}
            optimizer.add_param_group(group | (edit if isinstance(optimizer, optim.Combined) else {}))
        self.twins.append(wide(value))
        self.reference[edit["part"]].add_param_group({"params": self.twins[-1:]})

    @rule(place=places, edit=st.sampled_from(["forget", "zero", "replace"]))
    def edit_state(self, place, edit):
        pairs = [(each, params_of(each)[place % len(self.twins)]) for each in (self.ours, self.peer)]
        for optimizer, param in pairs + [(part, self.twins[place % len(self.twins)]) for part in self.reference]:
            state = optimizer.state.pop(param, {}) if edit == "forget" else optimizer.state.get(param, {})
            for key in state.keys() & {"exp_avg", "momentum_buffer"}:
                state[key] = state[key].zero_() if edit == "zero" else torch.zeros_like(param, dtype=state[key].dtype)

    @rule()
    def evaluate(self):
        for mode in ("eval", "train"):
            for optimizer in (self.ours, self.peer):
                getattr(optimizer, mode, tuple)()
            assert contents(self.ours) == contents(self.peer)

    @rule(has_storage=st.booleans())
    def save_and_load(self, has_storage):
        self.free_gradients()
        torch.save(self.ours.state_dict(), file := io.BytesIO())
        self.ours = self.combination(params_of(self.ours), self.offload, has_storage)
        self.ours.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert contents(self.ours) == contents(self.peer)

    @rule()
    def pickle(self):
        self.free_gradients()
        if self.names & RECORDED:  # timm's classes cannot be imported by name here
            self.ours = copy.deepcopy(self.ours)
        else:
            self.ours = pickle.loads(pickle.dumps(self.ours))

    def clones(self, count):
        """Returns copies of ours that have gradients."""
        clones, slopes = [copy.deepcopy(self.ours) for _ in range(count)], self.batches()[0]
        for clone in clones:
            for at, param in enumerate(params_of(clone)):
                param.grad = slopes[at].to(param, copy=True) if at in slopes else None
        return clones

    @rule(share=st.floats(0, 1))
    def interrupt(self, share):
        untouched, warm, finished, interrupted = self.clones(4)
        warm.step()
        run_until(1 + int(share * run_until(None, finished.step)), interrupted.step)
        assert contents(interrupted) in (contents(untouched), contents(finished))

    @precondition(lambda self: DEVICE == "cpu")
    @rule()
    def step_on_two_threads(self):
        alone, *clones = self.clones(3)
        step_at_once(clones)
        alone.step()
        assert contents(clones[0]) == contents(clones[1]) == contents(alone)


@pytest.mark.gpu
@pytest.mark.hardware
def test_training_combined(monkeypatch):
    monkeypatch.setattr(_newton_schulz, "has_bfloat16", lambda device: False)
    monkeypatch.setattr(costs, "pays", lambda *_: True)  # so that these few tensors take kernels
    for module, name in ((copies, "BUCKET"), (gradients, "GRADIENT_BUCKET"), (buckets, "CPU_BYTES")):
        monkeypatch.setattr(module, name, 1000)
    machine = seed(SEED)(type("Training", (TrainingCombined,), {}))
    with torch.device("cpu") if DEVICE != "cpu" else nullcontext():
        run_state_machine_as_test(
            machine, settings=settings(SETTINGS, max_examples=max(EXAMPLES // 25, 1), stateful_step_count=8)
        )
