"""`step_in_backward`: the same bits as an ordinary step, or a refusal."""

import contextlib
import copy
import gc
import itertools
import sys
import weakref

import pytest
import torch
from support import ADAMW, DEVICE, PATHS, SCHEDULE_FREE, SGD, bits, every_optimizer, every_path, parameters, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep import step_in_backward
from fusestep._integrations.backward import buckets

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "CPU_BYTES", 200)
    monkeypatch.setattr(buckets, "DEVICE_BYTES", 200)


class Network(nn.Module):
    """Has tied weights, a frozen one, one that is never used and one that is used at times."""

    def __init__(self, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.never, self.sometimes = (nn.Linear(8, 8) for _ in range(4))
        self.middle = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.checkpoints = checkpoints

    def forward(self, x, everything=True):
        x = x.to(self.first.weight.dtype)
        for layer in (self.first, self.middle, *[self.sometimes] * everything, self.middle, self.last):
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x.square().mean()

    def groups(self):
        params = list(self.parameters())
        return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.03}]


def trained(make, in_backward, model, keeps_calls=True):
    optimizer = make(model.groups())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        if step == 1:
            model(torch.randn(4, 8)).backward()  # `sometimes` gets its only gradient here
        loss = model(torch.randn(4, 8), everything=step == 0)
        if in_backward:
            with step_in_backward(optimizer):
                loss.backward()
            assert all(param.grad is None and type(param) is nn.Parameter for param in model.parameters())
        else:
            loss.backward()
        if keeps_calls:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return snapshot(optimizer)


@every_optimizer
@every_path
def test_the_same_bits_as_an_ordinary_step(case, path, ran):
    def make(groups):
        return case.ours(groups, **PATHS[path])

    assert trained(make, True, Network()) == trained(make, False, Network())
    assert ran == {path: 2 * (10 + 10 + 8)}


@pytest.mark.parametrize("precision", [None, "full", "stochastic"])
@pytest.mark.parametrize("keeps_calls", [False, True])
@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler")
def test_with_checkpointing_and_any_precision(precision, keeps_calls):
    def make(groups):
        return ADAMW.ours(groups, precision=precision)

    ours = trained(make, True, Network(checkpoints=True).bfloat16(), keeps_calls)
    assert ours == trained(make, False, Network().bfloat16())


def test_at_most_a_bucket_and_one_gradient_exist_at_once(monkeypatch):
    params, grads, held, steps = parameters(*[4] * 100, 300, *[4] * 30), [], [], []
    fusestep.zero_grad(params)

    def look(param):
        grads.append(weakref.ref(param.grad))
        held.append(sum(grad().nbytes for grad in grads if grad() is not None))

    for param in params:
        param.register_post_accumulate_grad_hook(look)
    step = buckets.step
    monkeypatch.setattr(buckets, "step", lambda *args: steps.append(1) or step(*args))
    with step_in_backward(SGD.ours(params)):
        sum((param * param).sum() for param in params).backward()
    assert len(held) == len(params)
    assert max(held) <= 200 + 1200
    assert len(steps) < 15


def test_other_ways_to_call_it():
    first, second, other = params = [torch.zeros(60, requires_grad=True) for _ in range(3)]
    one, two = (fusestep.optim.SGD([param], lr=1) for param in (first, second))
    with step_in_backward(one), step_in_backward(two):
        torch.autograd.grad(first.sum(), first)
        torch.autograd.backward([(first + other).sum() * torch.tensor(2.0)])
        second.sum().backward()
        one.zero_grad()
    assert [param[0].item() for param in params] == [-2, -1, 0]
    assert other.grad[0] == 2
    first.sum().backward()  # nothing lingers
    assert (first[0], first.grad[0]) == (-2, 1)


def test_a_sparse_gradient():
    results = []
    for context in (step_in_backward, lambda optimizer: torch.enable_grad()):
        torch.manual_seed(0)
        table = nn.Embedding(50, 4, sparse=True)
        optimizer = fusestep.optim.Adagrad(table.parameters())
        with context(optimizer):
            table(torch.tensor([1, 7, 1])).square().sum().backward()
        optimizer.step()
        results.append(bits(table.weight))
    assert results[0] == results[1]


class Wrapped(fusestep.optim.SGD):
    def step(self):
        super().step()


def hooked(optimizer):
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


def scaled(kind):
    scaler = kind(DEVICE)
    return lambda loss: (scaler.scale(loss) / 4).backward()


def scaled_in_a_list(loss):
    scaler = torch.amp.GradScaler(DEVICE, 1000.0)
    torch.autograd.backward(scaler.scale([loss]))


@pytest.mark.parametrize(
    ("make", "backward", "message"),
    [
        (lambda params: SGD.ours(params, max_grad_norm=1.0), None, "max_grad_norm needs the norm of all"),
        (lambda params: SGD.ours(params, nonfinite="skip"), None, "nonfinite='skip' needs to see all"),
        (lambda params: SGD.ours(params, nonfinite="raise"), None, "nonfinite='raise' needs to see all"),
        (lambda params: SGD.ours(params, differentiable=True), None, "differentiable"),
        (lambda params: SGD.ours([{"params": params, "momentum": -1}]), None, "momentum must be"),
        (lambda params: hooked(SGD.ours(params)), None, "a pre-hook"),
        (Wrapped, None, "a subclass"),
        (torch.optim.SGD, None, "must be one of fusestep's"),
        (SGD.ours, lambda loss: loss.backward(create_graph=True), "create_graph"),
        (SGD.ours, scaled(torch.amp.GradScaler), "scaled by a GradScaler"),
        (SGD.ours, scaled(fusestep.GradScaler), "scaled by a GradScaler"),
        (SGD.ours, scaled_in_a_list, "scaled by a GradScaler"),
    ],
)
def test_refusals_change_nothing(make, backward, message):
    model = Network()
    optimizer = make(list(model.parameters()))
    before, loss = snapshot(optimizer), model(torch.randn(4, 8))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message), step_in_backward(optimizer):
        (backward or torch.Tensor.backward)(loss)
    assert snapshot(optimizer) == before


def test_a_loss_that_was_scaled_before_the_block_is_refused_and_an_idle_scaler_is_not():
    (param,), scaler = parameters(3), torch.amp.GradScaler(DEVICE)
    optimizer = SGD.ours([param])
    with step_in_backward(optimizer):
        (param.sum() * torch.tensor(0.3)).backward()
    loss = scaler.scale(param.sum())
    with pytest.raises(RuntimeError, match="GradScaler"), step_in_backward(optimizer):
        loss.backward()
    with step_in_backward(optimizer):
        torch.amp.GradScaler(DEVICE, enabled=False).scale(param.sum()).backward()
    assert param.grad is None


@pytest.mark.cpu
def test_ddp_is_refused(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        with (
            pytest.raises(RuntimeError, match="DDP and the older FSDP"),
            step_in_backward(SGD.ours(model.parameters())),
        ):
            model(torch.ones(2)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()


def test_a_parameter_is_in_one_block_at_a_time():
    params = parameters(1)
    with step_in_backward(SGD.ours(params)), pytest.raises(RuntimeError, match="already"):
        step_in_backward(ADAMW.ours(params)).__enter__()


@pytest.mark.parametrize("size", [1, 100], ids=["waiting", "updated"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_gradient_is_refused(size, reentrant):
    param, x = (torch.ones(size, requires_grad=True) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"parameter 0.*use_reentrant"), step_in_backward(SGD.ours([param])):
        if reentrant:
            checkpoint(
                lambda x: x + param, checkpoint(lambda x: x + param, x, use_reentrant=True), use_reentrant=True
            ).sum().backward()
        else:
            for loss in [param.sum(), param.sum()]:
                loss.backward()
    assert type(param) is torch.Tensor


@pytest.mark.parametrize("stop", [torch.detach, lambda weight: weight.data], ids=["detach", "data"])
def test_a_weight_that_is_recomputed_with_after_its_update_is_an_error(stop):
    early, tied = (nn.Parameter(torch.ones(100)) for _ in range(2))
    hidden = checkpoint(lambda x: (x * stop(tied)).sin(), early, use_reentrant=False)
    with (
        pytest.raises(RuntimeError, match="updated parameter 1, and backward"),
        step_in_backward(SGD.ours([early, tied])),
    ):
        (hidden * tied).sum().backward()
    assert early.eq(1).all()


def both_ways(run):
    """`run(block)` gives the same tensors with an ordinary step."""
    results = []
    for block in (step_in_backward, lambda optimizer: contextlib.nullcontext()):
        torch.manual_seed(0)
        results.append(list(map(bits, run(block))))
    assert results[0] == results[1]


def test_a_weight_that_waits_takes_the_sum_of_its_gradients():
    def run(block):
        param = nn.Parameter(torch.randn(200)[:100])
        optimizer = ADAMW.ours([param])
        other = param.detach()
        with block(optimizer):
            param.square().sum().backward()
            param.sin().sum().backward()
        optimizer.step()
        return other, optimizer.state[param]["exp_avg"]

    both_ways(run)


@pytest.mark.parametrize("alias", ["data", "detach", "closure", "chunks", "listed twice"])
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_another_tensor_shares_waits(alias):
    def run(block):
        early, late = (nn.Parameter(x if alias == "chunks" else x.clone()) for x in torch.randn(200).chunk(2))
        optimizer = ADAMW.ours([early, late, *[late] * (alias == "listed twice")])
        other = {"data": lambda: late.data, "detach": late.detach, "closure": late.detach}.get(alias, lambda: early)()
        hidden = checkpoint(lambda: (early * other).sin(), use_reentrant=False) if alias == "closure" else early * other
        with block(optimizer):
            (hidden * late).sum().backward()
        optimizer.step()
        return early, late

    both_ways(run)


INSIDE = {
    "step": lambda optimizer, model: optimizer.step(),
    "zero_grad": lambda optimizer, model: optimizer.zero_grad(),
    "zeros": lambda optimizer, model: optimizer.zero_grad(set_to_none=False),
    "the model's zero_grad": lambda optimizer, model: model.zero_grad(),
    "a new lr": lambda optimizer, model: optimizer.param_groups[0].update(lr=0.5),
    "an lr changed in place": lambda optimizer, model: optimizer.param_groups[0]["lr"].fill_(0.5),
    "the rest of a loop": lambda optimizer, model: (optimizer.step(), optimizer.zero_grad(set_to_none=False)),
}


def three_weights():
    """One is stepped at once, one waits for a `state_dict` that is kept, and one has a gradient from before."""
    model = nn.ParameterList(torch.ones(100) for _ in range(3))
    model[2].sum().backward()
    return model, fusestep.optim.SGD(model.parameters(), lr=torch.tensor(0.1)), model.state_dict()["1"]


@pytest.mark.parametrize("name", INSIDE)
def test_what_follows_backward_inside_the_block_does_not_change_the_step(name):
    model, optimizer, _kept = three_weights()
    with step_in_backward(optimizer):
        (model[0] + model[1]).sum().backward()
        INSIDE[name](optimizer, model)
        assert name != "step" or model[1][0] < 1
    assert [param[0].item() for param in model] == pytest.approx([0.9] * 3)
    has_zeros = name in ("zeros", "the rest of a loop")
    assert all(not param.grad.any() if has_zeros else param.grad is None for param in model)


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        (lambda optimizer, model: fusestep.clip_grad_norm_(model[1], 0.1), "cannot be clipped"),
        (lambda optimizer, model: (INSIDE["a new lr"](optimizer, model), optimizer.step()), "have changed"),
        (lambda optimizer, model: (optimizer.step(), model[1].sum().backward()), "second gradient for parameter 1"),
    ],
)
def test_a_weight_that_waits_is_refused_what_the_others_are(inside, message):
    model, optimizer, _kept = three_weights()
    with pytest.raises(RuntimeError, match=message), step_in_backward(optimizer):
        model[1].sum().backward()
        inside(optimizer, model)


def test_calls_inside_the_block_before_its_backward_mean_what_they_always_do():
    model, optimizer, _kept = three_weights()
    with step_in_backward(optimizer):
        torch.ones(1, requires_grad=True).backward()  # another network's
        optimizer.zero_grad()
        optimizer.step(lambda: model[1].sum().backward())
    assert [param[0].item() for param in model] == pytest.approx([1, 0.9, 1])
    model[0].sum().backward()
    with step_in_backward(optimizer):
        optimizer.step()
    assert [param[0].item() for param in model] == pytest.approx([0.9, 0.9, 1])


@contextlib.contextmanager
def interrupted_at(count):
    """Raises KeyboardInterrupt at that line, among those that set the block up, run it and take it down."""
    lines = itertools.count()
    folders = ("/backward/", "_torch_internals/modes", "_torch_internals/tensors", "/early.py", "torch/_tensor.py")

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt  # which also ends the tracing
        path = frame.f_code.co_filename.replace("\\", "/")
        return trace if any(folder in path for folder in folders) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


@pytest.mark.cpu
def test_nothing_outlives_a_block_that_is_interrupted_at_any_line():
    modes = torch._C._len_torch_function_stack()
    for count in itertools.count():
        model, optimizer, _kept = three_weights()
        loss = (model[0] + model[1]).sum()
        try:
            with interrupted_at(count), step_in_backward(optimizer):
                loss.backward()
        except KeyboardInterrupt as error:
            _traceback = error.__traceback__  # a notebook keeps it, and with it all frames
        else:
            break
        assert torch._C._len_torch_function_stack() == modes
        assert all(type(param) is nn.Parameter and not param._post_accumulate_grad_hooks for param in model)
        optimizer.zero_grad()
        before = model[0][0].item()
        model[0].sum().backward()
        assert model[0][0] == before
        optimizer.step()
        with step_in_backward(optimizer):
            pass
        assert model[0][0].item() == pytest.approx(before - 0.2)
    assert count > 200


def test_zeroed_gradients_keep_an_unused_parameter_moving():
    def run(block):
        model = Network()
        optimizer = ADAMW.ours([*model.parameters(), *nn.LazyLinear(1).parameters()])
        for step in range(3):
            with block(optimizer):
                model(torch.randn(4, 8), everything=step == 0).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return model.parameters()

    both_ways(run)


@pytest.mark.cpu
def test_inside_a_compiled_function():
    def run(block):
        model = Network()
        optimizer = ADAMW.ours(model.parameters())

        @torch.compile(backend="eager")
        def iterate(x):
            loss = model(x)
            with block(optimizer):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(2):
            iterate(torch.randn(4, 8))
        return model.parameters()

    both_ways(run)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda optimizer, param: param.sum().backward(), "parameter 0 has a second gradient"),
        (lambda optimizer, param: optimizer.param_groups[0].update(lr=7), "hyperparameters have changed"),
        (lambda optimizer, param: setattr(optimizer, "grad_scale", torch.ones(())), "could not unscale"),
    ],
)
def test_a_step_afterwards_that_was_meant_to_differ_is_an_error(between, message):
    (param,) = parameters(3)
    with step_in_backward(optimizer := SGD.ours([param])):
        param.sum().backward()
    between(optimizer, param)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_recomputation_may_ask_an_updated_weight_for_its_dtype_and_shape():
    early, late = (nn.Parameter(torch.ones(100)) for _ in range(2))
    twins = copy.deepcopy([early, late])
    for params, context in (([early, late], step_in_backward), (twins, lambda _: torch.enable_grad())):
        optimizer, last = SGD.ours(params), params[1]
        hidden = checkpoint(
            lambda x, w=last: x.to(w.device, w.dtype).type_as(w).add(w.new_zeros(1)).sin() * w.size(0),
            params[0],
            use_reentrant=False,
        )
        with context(optimizer):
            (hidden * last).sum().backward()
        optimizer.step()
    assert list(map(bits, twins)) == [bits(early), bits(late)]


def clip_with_norm(params, limit, clip=nn.utils.clip_grads_with_norm_):
    clip(iter(params), limit, torch.ones(()))


def clip_with_accelerate(params, limit):
    accelerate = pytest.importorskip("accelerate")
    try:
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.clip_grad_norm_(iter(params), limit)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


CLIPS = [fusestep.clip_grad_norm_, fusestep.clip_grad_value_, nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_]


@pytest.mark.parametrize("clip", [*CLIPS, clip_with_norm, clip_with_accelerate])
def test_clipping_afterwards_is_an_error(clip):
    params = parameters(3)
    if clip is clip_with_accelerate:
        pytest.importorskip("accelerate")  # which a script does before its first block
    with step_in_backward(optimizer := SGD.ours(params)):
        params[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"step_in_backward has applied.*max_tensor_norm"):
        clip(params, 1.0)
    optimizer.zero_grad()
    (10 * params[0]).sum().backward()
    clip(params, 1.0)
    assert clip is clip_with_norm or params[0].grad.max() <= 1


@pytest.mark.parametrize("ending", ["step", "zero_grad", "collection"])
def test_clipping_is_guarded_only_until_the_step_is_confirmed(ending):
    accelerate = pytest.importorskip("accelerate")

    def functions():
        cells = nn.utils.clip_grad_value_.__closure__
        return [accelerate.Accelerator.clip_grad_norm_, *(cell.cell_contents for cell in cells)]

    gc.collect()  # other tests' optimizers
    before, params = functions(), parameters(3)
    with step_in_backward(optimizer := SGD.ours(params)):
        params[0].sum().backward()
    assert functions() != before
    if ending == "collection":
        del optimizer
        gc.collect()
    else:
        getattr(optimizer, ending)()
    assert functions() == before and not hasattr(before[0], "__wrapped__")


def test_a_block_around_each_backward_of_an_accumulation_is_an_error():
    first, second = parameters(3, 3)
    optimizer = SGD.ours([first, second])

    def blocks(*params):
        optimizer.zero_grad()
        for param in params:
            with step_in_backward(optimizer):
                param.sum().backward()

    blocks(first, second)  # each parameter takes one step
    optimizer.step()
    for order in ([first] * 4, [first, first, second], [first, second, first]):
        blocks(*order)
        with pytest.raises(RuntimeError, match=r"around the last backward\(\) alone"):
            optimizer.step()


@pytest.mark.parametrize("case", [ADAMW, SCHEDULE_FREE], ids=str)
@pytest.mark.parametrize("retries_in_a_block", [True, False])
@pytest.mark.parametrize("failures", [1, 2])
def test_a_retry_after_backward_ran_out_of_memory_steps_each_parameter_once(case, retries_in_a_block, failures):
    def fail(_):
        raise torch.OutOfMemoryError

    def loss_of(params, fails_after=None):
        loss = torch.zeros(())
        for position, param in enumerate(params):
            if position == fails_after:
                loss.register_hook(fail)
            loss = loss + (param * slope).sum()
        return loss

    slope, ours = torch.randn(100), parameters(*[100] * 4)
    twins = [param.detach().clone().requires_grad_() for param in ours]
    optimizer, reference = case.ours(ours), case.ours(twins)
    for _ in range(2):
        for attempt in range(failures):
            optimizer.zero_grad()
            before = list(map(bits, ours))
            with pytest.raises(torch.OutOfMemoryError), step_in_backward(optimizer):
                loss_of(ours, 2 - attempt).backward()
            assert bits(ours[0]) == before[0]
            assert bits(ours[2 - attempt]) != before[2 - attempt]
        optimizer.zero_grad()
        with step_in_backward(optimizer) if retries_in_a_block else contextlib.nullcontext():
            loss_of(ours).backward()
        optimizer.step()
        reference.zero_grad()
        loss_of(twins).backward()
        reference.step()
        assert snapshot(optimizer) == snapshot(reference)
        assert optimizer.state_dict()["param_groups"] == reference.state_dict()["param_groups"]


def test_max_tensor_norm_clips_each_gradient_by_its_own_norm(ran):
    def loss_of(first, small, table, last):
        rows = nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True)
        # The gradient of `last` is a view of the one that goes on to `first`.
        return ((first * 1e-3 + last.view(10, 10)) * slope).sum() + 0.01 * small.sum() + 5 * rows.sum()

    slope, ours = torch.randn(10, 10), parameters((10, 10), 4, (3, 2), 100)
    twins = [param.detach().clone().requires_grad_() for param in ours]
    (optimizer := fusestep.optim.SGD(ours, lr=1)).zero_grad()
    with step_in_backward(optimizer, max_tensor_norm=0.5):
        loss_of(*ours).backward()
    assert ran["kernel"] >= 4
    loss_of(*twins).backward()
    grads = [twin.grad.to_dense() for twin in twins]
    expected = [twin - grad * (0.5 / grad.norm()).clamp(max=1) for twin, grad in zip(twins, grads, strict=True)]
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (float("nan"), ValueError), ([1, 2], TypeError)])
def test_a_bad_max_tensor_norm_is_refused(limit, error):
    with pytest.raises(error, match="max_tensor_norm"), step_in_backward(SGD.ours(parameters(3)), limit):
        pass


def test_pytorchs_clipping_still_compiles_whole_after_a_block():
    with step_in_backward(SGD.ours(parameters(3))):
        pass
    (param,) = parameters(100)
    torch.compile(lambda: nn.utils.clip_grad_norm_([param], 1.0), backend="eager", fullgraph=True)()
    assert param.grad.norm().item() == pytest.approx(1, rel=1e-5)
