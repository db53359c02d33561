"""The optimizers of prodigyopt, bitsandbytes and torchao on fusestep's rules, beside the real packages."""

import copy
import io
import pickle
import sys
from functools import partial

import prodigyopt
import pytest
import torch
import torchao.optim
from support import left_alone, parameters, params_of, snapshot
from test_trainers import logged, trainer_in

import fusestep

with pytest.MonkeyPatch.context() as patcher:
    patcher.setitem(sys.modules, "kernels", None)  # or it would look for kernels to download
    from bitsandbytes import optim as bnb

SHAPES = (64, 128), (70, 61), 9  # whole blocks, a partial block, and a tensor that stays at full size


@pytest.fixture(autouse=True)
def no_overrides_and_no_compiling(monkeypatch):
    bnb.GlobalOptimManager.get_instance().initialize()
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # torchao's step would take a minute


def new_parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return parameters(*SHAPES, dtype=dtype)


def train(optimizer, steps):
    """Gradients keep a common part, so that moments matter. Returns how far the weights moved."""
    params = params_of(optimizer)
    start = torch.cat([param.detach().flatten().float() for param in params])
    for step in steps:
        for param in params:
            draws = [torch.randn(param.shape, generator=torch.Generator().manual_seed(seed)) for seed in (99, step)]
            param.grad = sum(draws).to(param.dtype)
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params]) - start


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def bits_of(optimizer, key="exp_avg"):
    return [8 * optimizer.state[param][key].nbytes // param.numel() for param in params_of(optimizer)]


def patched(make, **options):
    with fusestep.patch(**options):
        return make()


# Prodigy


def prodigy(**options):
    first, *rest = new_parameters(torch.float64)
    rest[-1].detach().zero_()  # whose first weights prodigyopt keeps as one number
    return prodigyopt.Prodigy([{"params": [first], "weight_decay": 0.1}, {"params": rest}], d0=1e-3, **options)


@pytest.mark.parametrize("options", [{}, {"decouple": False, "use_bias_correction": True, "betas": (0, 0.9)}], ids=str)
def test_prodigy_has_its_results_under_a_warm_up(options, recwarn, ran):
    results = []
    for optimizer in patched(partial(prodigy, **options)), prodigy(**options):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))
        for step in range(8):
            train(optimizer, [step])
            scheduler.step()
        assert type(optimizer) == prodigyopt.Prodigy  # noqa: E721
        results.append([params_of(optimizer), [optimizer.param_groups[1][key] for key in ("d", "d_numerator", "k")]])
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)
    assert results[0][1][0] > 1e-3
    assert ran.updates() == {"kernel": 8 * 3}
    assert not left_alone(recwarn)


def test_prodigy_changes_hands_in_a_run_by_conversion_checkpoint_and_pickle(ran):
    train(expected := prodigy(), range(10))
    train(optimizer := prodigy(), range(2))
    train(fusestep.convert(optimizer), range(2, 4))
    for steps, following in (range(4, 6), prodigy()), (range(6, 8), patched(prodigy)):
        for new, old in zip(params_of(following), params_of(optimizer), strict=True):
            new.detach().copy_(old)
        following.load_state_dict(saved(optimizer))
        train(optimizer := following, steps)
    train(optimizer := pickle.loads(pickle.dumps(optimizer)), range(8, 10))
    assert type(optimizer) is prodigyopt.Prodigy
    torch.testing.assert_close(params_of(optimizer), params_of(expected), rtol=1e-10, atol=1e-12)
    assert ran.updates() == {"kernel": 4 * 3}


def test_prodigy_with_a_setting_that_the_rule_lacks_runs_its_own_step(recwarn):
    with fusestep.patch():
        moved = train(prodigy(slice_p=2), range(4))
    assert torch.equal(moved, train(prodigy(slice_p=2), range(4)))
    assert "slice_p" in str(recwarn.pop(UserWarning).message)


# bitsandbytes and torchao

OF_BITSANDBYTES = {
    "Adam": {},
    "AdamW": {},
    "PagedAdamW": {},
    "Lion": {},
    "AdEMAMix": {"t_alpha": 4, "t_beta3": 6},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"alpha": 0.9},
    "Adagrad": {},
}
SMALL = {f"{name}8bit": partial(getattr(bnb, f"{name}8bit"), **more) for name, more in OF_BITSANDBYTES.items()}
SMALL |= {"torchao Adam": torchao.optim.Adam8bit, "torchao AdamW": torchao.optim.AdamW8bit}
SMALL |= {"torchao Fp8": torchao.optim.AdamWFp8}
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


@pytest.mark.parametrize("name", OF_BITSANDBYTES)
def test_with_32_bit_state_the_results_are_bitsandbytes(name, ran):
    make = partial(getattr(bnb, name), lr=0.01, weight_decay=0.1, **OF_BITSANDBYTES[name])
    ours, theirs = make(new_parameters()), make(new_parameters())
    train(ours, range(2))
    train(theirs, range(2))
    assert distance(train(fusestep.convert(ours), range(2, 6)), train(theirs, range(2, 6))) < 1e-5
    assert ran == {"kernel": 4 * 3}


@pytest.mark.parametrize("name", SMALL)
def test_small_state_goes_on_from_its_moments_when_converted_or_loaded(name, ran):
    converted, theirs, afresh = (SMALL[name](new_parameters(), lr=0.01, weight_decay=0.1) for _ in range(3))
    loaded = patched(lambda: SMALL[name](new_parameters(), lr=0.01, weight_decay=0.1), state_bits=8)
    for optimizer in converted, theirs, afresh, loaded:
        train(optimizer, range(6))
    afresh.state.clear()
    loaded.load_state_dict(saved(theirs))
    fusestep.convert(converted)
    ran.clear()
    expected = train(theirs, [6])
    # Two 8-bit codes differ by a few percent. Lion's sign turns that into a few flips.
    tolerance = 0.2 if name == "Lion8bit" else 0.05
    for optimizer in converted, loaded:
        assert isinstance(optimizer, type(theirs)) and optimizer._step_options["state_bits"] == 8
        assert distance(train(optimizer, [6]), expected) < tolerance
    assert distance(train(afresh, [6]), expected) > 2 * tolerance
    assert ran == {"kernel": 2 * 3}


@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW"])
def test_its_own_checkpoints_and_copies_continue_bit_for_bit(name):
    optimizer, other = (fusestep.convert(SMALL[name](new_parameters(torch.bfloat16))) for _ in range(2))
    train(optimizer, range(2))
    assert bits_of(optimizer) == [8, 8, 32]
    for new, old in zip(params_of(other), params_of(optimizer), strict=True):
        new.detach().copy_(old)
    other.load_state_dict(saved(optimizer))
    twins = [other, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for each in optimizer, *twins:
        train(each, range(2, 4))
    assert [snapshot(twin) for twin in twins] == [snapshot(optimizer)] * 3


@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW"])
def test_without_state_bits_the_format_stays_and_the_flag_is_named(name, recwarn, ran):
    optimizer = patched(lambda: SMALL[name](new_parameters()))
    with fusestep.patch():
        assert torch.equal(train(optimizer, range(2)), train(SMALL[name](new_parameters()), range(2)))
    assert "--state-bits 8" in str(recwarn.pop(UserWarning).message)
    assert not ran


def test_parameters_that_were_kept_in_32_bits_stay_so(ran):
    def make(overrides=True):
        optimizer = bnb.AdamW8bit(params := new_parameters(torch.bfloat16))
        if overrides:
            bnb.GlobalOptimManager.get_instance().override_config(params[0], "optim_bits", 32)
        return optimizer

    train(theirs := make(), [0])
    checkpoint = saved(theirs)
    optimizers = [fusestep.convert(theirs), patched(make, state_bits=8)]
    train(optimizers[1], [0])
    bnb.GlobalOptimManager.get_instance().initialize()
    for each in checkpoint, saved(theirs):
        optimizers.append(fusestep.convert(make(overrides=False)))
        optimizers[-1].load_state_dict(each)
    ran.clear()
    for optimizer in *optimizers, copy.deepcopy(theirs):
        train(optimizer, [1])
        assert bits_of(optimizer) == bits_of(optimizer, "exp_avg_sq") == [32, 8, 32]
    assert ran == {"kernel": 5 * 3}
    train(larger := fusestep.convert(bnb.AdamW8bit(new_parameters(), min_8bit_size=5000)), [0])
    assert bits_of(larger) == [8, 32, 32]


def test_an_override_that_comes_late_and_has_no_counterpart_is_not_ignored():
    optimizer = patched(lambda: bnb.AdamW8bit(new_parameters()), state_bits=8)
    bnb.GlobalOptimManager.get_instance().override_config(params_of(optimizer)[0], "lr", 0.5)
    with pytest.raises(RuntimeError, match="overrides a parameter's lr"):
        optimizer.step()
    assert not optimizer.state


def test_another_optimizers_checkpoint_is_refused():
    train(lion := bnb.Lion8bit(new_parameters()), [0])
    train(optimizer := fusestep.convert(bnb.AdamW8bit(new_parameters())), [0])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="another of bitsandbytes' optimizers"):
        optimizer.load_state_dict(saved(lion))
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_lion_8bit"])
@pytest.mark.parametrize("way", ["take_over", "patch"])
def test_the_trainer_goes_on_from_a_checkpoint_of_bitsandbytes(name, way, tmp_path, ran):
    def trainer():
        return trainer_in(tmp_path, width=128, optim=name, learning_rate=1e-3, save_strategy="steps", save_steps=2)

    (theirs := trainer()).train()
    with fusestep.patch(state_bits=8) if way == "patch" else torch.enable_grad():
        ours = trainer() if way == "patch" else fusestep.take_over(trainer(), state_bits=8)
        ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(logged(ours), logged(theirs), rtol=0.01, atol=0)
    assert ran["kernel"] >= 2 * 16 and set(ran.updates()) == {"kernel"}
    states = {name: ours.optimizer.state[param]["exp_avg"] for name, param in ours.model.named_parameters()}
    assert states["transformer.wte.weight"].nbytes == 4 * 32 * 128
    assert states["transformer.h.0.mlp.c_fc.weight"].nbytes < 1.1 * 128 * 512


def test_take_over_alone_names_the_flag(tmp_path):
    with pytest.warns(UserWarning, match="leaves bitsandbytes.optim.adamw.AdamW as it is: .* state_bits=8"):
        fusestep.take_over(trainer_in(tmp_path, optim="adamw_8bit", max_steps=1)).train()


def test_an_8_bit_optimizer_skips_in_its_own_format_until_it_is_converted(ran):
    optimizer = patched(lambda: bnb.AdamW8bit(new_parameters()), nonfinite="skip")
    for steps, key in (range(2), "state1"), (range(2, 4), "exp_avg"):
        train(optimizer, steps)
        params_of(optimizer)[-1].grad[0] = torch.nan
        optimizer.step()
        assert all(key in state and state["step"] == steps.stop for state in optimizer.state.values())
        assert ("--state-bits 8" in fusestep.explain(optimizer)) == (key == "state1")
        assert ran["kernel"] == (0 if key == "state1" else 2 * 3)
        fusestep.convert(optimizer)
        ran.clear()


def test_an_option_that_needs_the_rule_names_the_flag(tmp_path):
    with pytest.raises(ValueError, match=r"cannot give bitsandbytes.* precision: .* pass state_bits=8"):
        fusestep.take_over(trainer_in(tmp_path, optim="adamw_8bit"), precision="auto").train()


def test_a_paged_optimizer_is_offloaded():
    assert [fusestep.convert(kind(new_parameters())).offload for kind in (bnb.PagedLion, bnb.Lion)] == [True, False]
