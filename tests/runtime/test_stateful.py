"""Random sequences of what users do to an optimizer, against the float64 reference. `make soak` runs many more."""

import copy
import io
import os

import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import CASES, FLOATS, PATHS, Trio, plain, snapshot, wide


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 1].copy_(tensor)


def lazy(tensor):
    return tensor.conj_physical().conj() if tensor.is_complex() else torch._neg_view(-tensor)


def sparse_rows(tensor):
    if tensor.dim() == 0:
        return tensor
    rows = torch.randperm(len(tensor))[: len(tensor) // 2 + 1].repeat(2)  # unsorted, and each twice
    return torch.sparse_coo_tensor(rows[None], tensor[rows] / 2, tensor.shape, check_invariants=True)


# Each gives the same values in other memory.
layouts = st.sampled_from([torch.clone, transposed, offset, with_gaps, lazy])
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
        new = self.case.ours(groups(), max_grad_norm=old.max_grad_norm, **self.path)
        new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert snapshot(new) == snapshot(old)
        self.trio.ours = self.trio.optimizers[0] = new


SEED = int(os.environ.get("SOAK_SEED", 0))
print(f"SOAK_SEED={SEED}")
TestTraining = seed(SEED)(Training).TestCase
TestTraining.settings = settings(
    max_examples=int(os.environ.get("SOAK_EXAMPLES", 300)),
    stateful_step_count=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
