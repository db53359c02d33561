"""transformers, accelerate, Lightning and Stable-Baselines3, as the real packages."""

import copy
import dataclasses
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from support import bits, left_alone
from torch import nn

import fusestep
from fusestep import optim
from fusestep._ops import modules

ROOT = Path(__file__).parents[2]


def trainer_in(folder, dtype=torch.float32, callbacks=(), width=16, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=width, n_layer=1, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8)).tolist()]
    usual = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.3, "adam_epsilon": 1e-4, "save_strategy": "no"}
    quiet = {"logging_steps": 1, "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **usual | quiet | options)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    return transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))


def logged(trainer):
    return [[entry[key] for key in ("loss", "grad_norm", "learning_rate")] for entry in trainer.state.log_history[:-1]]


TENSORS = 16


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 0.0},
        {"max_grad_norm": 0.2, "gradient_accumulation_steps": 2, "optim": "adamw_torch", "warmup_steps": 2},
        {"optim": "rmsprop", "learning_rate": 1e-4},
    ],
    ids=str,
)
def test_the_trainer_trains_and_logs_as_it_would(options, tmp_path, monkeypatch, ran):
    theirs = trainer_in(tmp_path, **options)
    theirs.train()
    monkeypatch.delattr(torch, "_foreach_norm")
    ours = fusestep.take_over(fusestep.take_over(trainer_in(tmp_path, **options)))
    ours.train()
    assert ran == {"kernel": 4 * TENSORS, "kernel norm": 4 * TENSORS}  # measured once, and clipped in the step
    torch.testing.assert_close(logged(ours), logged(theirs), rtol=1e-4, atol=0)
    assert ours.optimizer.state_dict()["param_groups"] == theirs.optimizer.state_dict()["param_groups"]
    if options.get("optim") != "rmsprop":  # its tiny eps blows up the rounding errors of gradients that should be zero
        torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert f"{TENSORS} of {TENSORS} parameters take kernels" in fusestep.explain(ours.optimizer)


def combined(model, **options):
    matrices, others = optim.MuonAdamW.split(model)
    return optim.Combined([optim.Muon([matrices], lr=0.02), optim.AdamW([others], **options)])


@pytest.mark.parametrize("make", [optim.MuonAdamW, combined])
def test_the_trainer_takes_muon_and_adamw_as_one_optimizer_and_resumes_it(make, tmp_path, ran):
    def trainer(**options):
        plain = trainer_in(tmp_path, max_grad_norm=0.2, **options)
        optimizer = make(plain.model, lr=0.01, eps=1e-4)
        return transformers.Trainer(
            plain.model, plain.args, train_dataset=plain.train_dataset, optimizers=(optimizer, None)
        )

    alone = trainer()
    alone.train()
    ran.clear()
    ours = fusestep.take_over(trainer(save_strategy="steps", save_steps=2))
    ours.train()
    assert ran == {"kernel": 4 * (TENSORS + 4), "kernel norm": 4 * TENSORS}
    assert re.findall(r"(\w+)\.weight .* Muon", fusestep.explain(ours.optimizer)) == [
        "c_attn",
        "c_proj",
        "c_fc",
        "c_proj",
    ]
    torch.testing.assert_close(logged(ours), logged(alone), rtol=1e-3, atol=0)
    resumed = fusestep.take_over(trainer())
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert list(map(bits, resumed.model.parameters())) == list(map(bits, ours.model.parameters()))


def test_the_trainers_adafactor_takes_kernels_and_keeps_its_results_and_checkpoints(tmp_path, recwarn, ran):
    def trained(takes_over, saves_in=None, resumes=None):
        saving = {"save_strategy": "steps", "save_steps": 2} if saves_in else {}
        trainer = trainer_in(tmp_path / (saves_in or ""), optim="adafactor", **saving)
        # The keys' bias has rounding errors for a gradient, which Adafactor would scale up to whole steps.
        trainer.model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        (fusestep.take_over(trainer) if takes_over else trainer).train(resumes and tmp_path / resumes / "checkpoint-2")
        return trainer

    theirs, ours = trained(False, saves_in="theirs"), trained(True, saves_in="ours")
    assert ran == {"kernel": 4 * (TENSORS - 1), "kernel norm": 4 * (TENSORS - 1)}
    assert not left_alone(recwarn)
    torch.testing.assert_close(logged(ours), logged(theirs), rtol=1e-4, atol=0)
    saved, expected = (trainer.optimizer.state_dict() for trainer in (ours, theirs))
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-4, atol=0)

    resumed = trained(True, resumes="ours")
    assert list(map(bits, resumed.model.parameters())) == list(map(bits, ours.model.parameters()))
    for trainer in (ours, trained(True, resumes="theirs"), trained(False, resumes="ours")):
        torch.testing.assert_close(trainer.model.state_dict(), theirs.model.state_dict())


class OnLists(transformers.Trainer):
    """Its batches are lists of rows, as those of trl's GRPOTrainer are."""

    def _prepare_inputs(self, rows):
        return transformers.default_data_collator(rows)


def test_a_trainer_whose_batches_are_lists(tmp_path, ran):
    def trainer():
        plain = trainer_in(tmp_path)
        return OnLists(plain.model, plain.args, data_collator=list, train_dataset=plain.train_dataset)

    theirs = trainer()
    theirs.train()
    ours = fusestep.take_over(trainer())
    ours.train()
    assert ran == {"kernel": 4 * TENSORS, "kernel norm": 4 * TENSORS}
    assert ours.state.total_flos == theirs.state.total_flos
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


def with_lora(trainer):
    config = peft.LoraConfig(r=2, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return transformers.Trainer(
        peft.get_peft_model(trainer.model, config), trainer.args, train_dataset=trainer.train_dataset
    )


@pytest.mark.parametrize("way", ["take_over", "patch"])
def test_peft_trains_as_it_would(way, tmp_path, recwarn, ran):
    options = {"max_grad_norm": 0.01, "gradient_accumulation_steps": 2}
    theirs = with_lora(trainer_in(tmp_path, **options))
    theirs.train()
    ours = with_lora(trainer_in(tmp_path, **options))
    with fusestep.patch() if way == "patch" else torch.enable_grad():
        (fusestep.take_over(ours) if way == "take_over" else ours).train()
    assert ran == {"kernel": 4 * (4 if way == "take_over" else 8), "kernel norm": 4 * 4}
    torch.testing.assert_close(logged(ours), logged(theirs), rtol=1e-4, atol=0)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.state.total_flos == theirs.state.total_flos > 0
    assert all(param.grad is None for param in ours.model.parameters())
    assert "zero_grad" not in vars(ours.model)
    assert not left_alone(recwarn)


def test_a_usual_step_walks_no_module(tmp_path, monkeypatch):
    """The Trainer's own `model.train()` and forward pass aside."""
    walks, named_modules, training_step = [], nn.Module.named_modules, transformers.Trainer.training_step

    def forgetting_walks(*args, **kwargs):
        count, loss = len(walks), training_step(*args, **kwargs)
        del walks[count:]
        return loss

    class Marking(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            walks.append("step")

    monkeypatch.setattr(transformers.Trainer, "training_step", forgetting_walks)
    monkeypatch.setattr(nn.Module, "named_modules", lambda *a, **kw: walks.append("python") or named_modules(*a, **kw))
    monkeypatch.setattr(
        modules, "module_tensors", lambda *a, walk=modules.module_tensors: walks.append("c") or walk(*a)
    )
    trainer = fusestep.take_over(with_lora(trainer_in(tmp_path)))
    trainer.add_callback(Marking())
    trainer.train()
    assert {"python", "c"} <= set(walks[: walks.index("step")])
    assert walks[walks.index("step") :][:4] == ["step"] * 4


def test_a_parameter_that_is_replaced_in_a_run_is_clipped_and_freed(tmp_path):
    class Replacing(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            assert all(param.grad is None for param in model.parameters())
            model.transformer.ln_f.weight = nn.Parameter(torch.full((16,), 2.0))

    logs = []
    for wrap in (fusestep.take_over, lambda trainer: trainer):
        trainer = wrap(trainer_in(tmp_path, callbacks=[Replacing()], max_grad_norm=0.1))
        trainer.train()
        logs.append(logged(trainer))
    torch.testing.assert_close(*logs, rtol=1e-4, atol=0)


def test_a_models_own_zero_grad_is_called_and_an_error_leaves_it_fit_to_pickle(tmp_path):
    trainer, calls = fusestep.take_over(trainer_in(tmp_path)), []
    trainer.model.zero_grad = lambda: calls.append(nn.Module.zero_grad(trainer.model))
    trainer.train()
    assert len(calls) == 1 + 4
    del trainer.model.zero_grad
    trainer._get_learning_rate = lambda: 1 / 0  # between the step and `zero_grad`
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    twin = pickle.loads(pickle.dumps(trainer.model))
    twin.lm_head.weight.grad = torch.ones_like(twin.lm_head.weight)
    twin.zero_grad()
    assert twin.lm_head.weight.grad is None


def test_a_callback_before_the_step_still_sees_clipped_gradients(tmp_path, ran):
    norms = []

    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item())

    trainer = fusestep.take_over(trainer_in(tmp_path, callbacks=[Watching()], max_grad_norm=0.1))
    trainer.train()
    assert norms == pytest.approx([0.1] * 4, rel=1e-4)
    assert min(norm for _, norm, _ in logged(trainer)) > 0.2
    assert ran == {"kernel": 8 * TENSORS, "kernel norm": 4 * TENSORS}


def test_a_layer_that_thaws_outside_the_optimizer_counts_in_the_norm(tmp_path):
    class Thawing(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.requires_grad_(True)

    logs = []
    for wrap in (fusestep.take_over, lambda trainer: trainer):
        trainer = wrap(trainer_in(tmp_path, callbacks=[Thawing()], max_grad_norm=0.1))
        trainer.model.lm_head.requires_grad_(False)
        trainer.train()
        logs.append(logged(trainer))
    torch.testing.assert_close(*logs, rtol=1e-4, atol=0)


def test_a_run_after_a_step_that_raised_clips_from_its_first_step(tmp_path):
    trainer = fusestep.take_over(trainer_in(tmp_path, max_steps=1, max_grad_norm=0.1), nonfinite="raise")
    with (
        trainer.model.lm_head.weight.register_hook(lambda grad: grad / 0),
        pytest.raises(RuntimeError, match="non-finite"),
    ):
        trainer.train()
    trainer.optimizer, trainer.lr_scheduler = torch.optim.SGD(trainer.model.parameters(), lr=1), None
    before = nn.utils.parameters_to_vector(trainer.model.parameters())
    trainer.train()
    assert (nn.utils.parameters_to_vector(trainer.model.parameters()) - before).norm().item() == pytest.approx(
        0.1, rel=1e-4
    )


def test_methods_set_on_the_object_are_kept_and_an_accelerator_still_pickles():
    module = Regression(torch.optim.Adam)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters())
    assert type(fusestep.take_over(module).configure_optimizers()) is optim.SGD
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.clip_grad_value_ = print
    twin = pickle.loads(pickle.dumps(fusestep.take_over(accelerator)))
    assert twin.clip_grad_value_ is print
    assert type(twin.prepare(torch.optim.SGD(module.parameters())).optimizer) is optim.SGD


def test_an_optimizer_of_part_of_the_model_clips_by_all_of_it(tmp_path):
    trainers = []
    for wrap in (fusestep.take_over, lambda trainer: trainer):
        trainers.append(trainer := trainer_in(tmp_path, max_grad_norm=0.1))
        trainer.optimizer = torch.optim.SGD(list(trainer.model.parameters())[:5], lr=1)
        wrap(trainer).train()
    assert isinstance(trainers[0].optimizer.optimizer, optim.SGD)
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, None), (torch.bfloat16, "full")], ids=str)
def test_the_trainer_resumes(dtype, precision, tmp_path):
    def make():
        return fusestep.take_over(trainer_in(tmp_path, dtype, save_strategy="steps", save_steps=2), precision=precision)

    unbroken, resumed = make(), make()
    unbroken.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert list(map(bits, resumed.model.parameters())) == list(map(bits, unbroken.model.parameters()))
    if precision is None:
        stock = trainer_in(tmp_path)
        stock.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
        torch.testing.assert_close(stock.model.state_dict(), unbroken.model.state_dict())


def test_the_trainer_resumes_with_small_state(tmp_path):
    unbroken, resumed = (
        fusestep.take_over(trainer_in(tmp_path, width=32, save_strategy="steps", save_steps=2), state_bits=8)
        for _ in range(2)
    )
    unbroken.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert sum("exp_avg_codes" in state for state in resumed.optimizer.state_dict()["state"].values()) == 2
    assert list(map(bits, resumed.model.parameters())) == list(map(bits, unbroken.model.parameters()))


def test_an_accelerator_converts_what_it_can_and_warns_once_of_the_rest(recwarn):
    accelerator, params = fusestep.take_over(accelerate.Accelerator(cpu=True)), list(nn.Linear(2, 2).parameters())
    given = [torch.optim.SGD(params) for _ in range(3)]
    given[0].step = given[2].step = lambda: None
    kinds = [type(prepared.optimizer) for prepared in accelerator.prepare(*given)]
    assert kinds == [torch.optim.SGD, optim.SGD, torch.optim.SGD]
    assert left_alone(recwarn) == ["torch.optim.sgd.SGD"]


@pytest.mark.parametrize("options", [{"precision": "full"}, {"nonfinite": "skip"}], ids=str)
def test_what_would_be_ignored_is_refused(options, tmp_path, monkeypatch):
    trainer = trainer_in(tmp_path)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    trainer.optimizer.step = lambda: None
    with pytest.raises(ValueError, match=f"cannot give .*SGD {min(options)}: other code has replaced its `step`"):
        fusestep.take_over(trainer, **options).train()
    with pytest.raises(TypeError, match=r"use fusestep\.convert"):
        fusestep.take_over(torch.optim.SGD([torch.ones(1)]))
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerator.state, "distributed_type", accelerate.DistributedType.DEEPSPEED)
    with pytest.raises(RuntimeError, match=f"cannot take over under DEEPSPEED with {min(options)}="):
        fusestep.take_over(accelerator, **options)


def test_an_engine_keeps_its_clipping_and_finds_the_optimizers_type(monkeypatch, recwarn):
    """`make test-deepspeed` runs the engine itself."""
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerator.state, "distributed_type", accelerate.DistributedType.DEEPSPEED)
    accelerator.prepare = lambda optimizer: optimizer
    optimizer = fusestep.take_over(accelerator).prepare(torch.optim.AdamW([torch.ones(1)]))
    assert isinstance(optimizer, optim.AdamW) and type(optimizer) in [torch.optim.AdamW]
    assert "clip_grad_norm_" not in vars(accelerator)
    assert left_alone(recwarn) == ["clipping under DEEPSPEED"]


def with_scaler(accelerator):
    """As `mixed_precision="fp16"` leaves it on a GPU."""
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
    accelerator.state._mixed_precision = "fp16"


@pytest.mark.parametrize("when", ["before prepare", "after prepare"])
@pytest.mark.parametrize("scaled", [False, True])
def test_accelerate(when, scaled, ran):
    results = []
    for takes_over in (False, True):
        torch.manual_seed(0)
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), nn.Linear(4, 2)
        if scaled:
            with_scaler(accelerator)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        if takes_over and when == "before prepare":
            fusestep.take_over(accelerator)
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
        if takes_over and when == "after prepare":
            fusestep.take_over(accelerator)
        seen = []
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(4)).square().sum() * (math.inf if scaled and step == 2 else 1))
                if accelerator.sync_gradients:
                    seen += [accelerator.clip_grad_norm_(model.parameters(), 0.1).nan_to_num(-1, -1)]
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                seen += [torch.tensor(optimizer.step_was_skipped)]
        results.append([list(model.parameters()), seen, scheduler.get_last_lr()])
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*results)
    assert ran == {"kernel norm": 6, "kernel": 6 + (4 if scaled else 6)}


@pytest.mark.parametrize("kind", ["adamw_torch", "adamw_torch_fused"])
def test_the_trainer_under_a_scaler_that_overflows(kind, tmp_path):
    trainers = []
    for wrap in (lambda trainer: trainer, fusestep.take_over):
        trainer = wrap(trainer_in(tmp_path, optim=kind, max_grad_norm=0.2))
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        factors = iter([1, math.inf, 1, 1])
        trainer.model.lm_head.weight.register_hook(lambda grad, factors=factors: grad * next(factors))
        trainer.accelerator.unscale_gradients = lambda t=trainer: t.accelerator.scaler.unscale_(t.optimizer.optimizer)
        trainer.train()
        assert [math.isfinite(norm) for _, norm, _ in logged(trainer)] == [True, False, True, True]
        trainers.append(trainer)
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


class Regression(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.kind = nn.Linear(4, 2), kind

    def training_step(self, batch):
        return self.layer(batch).float().square().mean()

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=0.1, eps=0.01)
        return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def fit(module, precision="32", **options):
    if precision == "16":
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17))
        options["plugins"] = [plugin]
    else:
        options["precision"] = precision
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.linspace(-2, 3, 32).view(8, 4), batch_size=2))
    return module


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16"])
@pytest.mark.parametrize("algorithm", [None, "norm", "value"])
@pytest.mark.parametrize("way", ["as it is", "taken over"])
def test_lightning(precision, algorithm, way, ran):
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    theirs = fit(Regression(torch.optim.AdamW), precision, **options)
    module = Regression(optim.AdamW) if way == "as it is" else fusestep.take_over(Regression(torch.optim.AdamW))
    ours = fit(pickle.loads(pickle.dumps(module)), precision, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    steps = int(next(iter(theirs.optimizers().state.values()))["step"])
    assert (steps < 8) == (precision == "16")  # the first steps overflow
    in_the_step = way == "taken over" and algorithm != "value"
    assert ran == {"kernel": 2 * steps} | ({"kernel norm": 2 * steps} if in_the_step else {})


class WithMuon(Regression):
    def __init__(self, kind):
        super().__init__(kind)
        self.layer = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 2, bias=False))

    def configure_optimizers(self):
        return self.kind(self) if self.kind in (optim.MuonAdamW, combined) else self.kind(self.parameters())


@pytest.mark.parametrize(
    ("kind", "kernels"),
    [(optim.MuonAdamW, 3), (combined, 3), (torch.optim.Muon, 4)],
    ids=["one", "combined", "pytorchs"],
)
def test_lightning_with_muon(kind, kernels, ran):
    alone = fit(WithMuon(getattr(optim, kind.__name__, kind)), gradient_clip_val=0.05)
    ran.clear()
    ours = fit(fusestep.take_over(WithMuon(kind)), gradient_clip_val=0.05)
    assert ran == {"kernel": 8 * kernels, "kernel norm": 8 * 2}
    torch.testing.assert_close(ours.state_dict(), alone.state_dict(), rtol=0, atol=1e-3)  # bfloat16 products magnify


def test_lightning_clips_in_place_for_a_hook_and_not_at_all_once_told_so():
    module, norms = Regression(None), []
    optimizer = torch.optim.SGD(module.parameters())
    module.configure_optimizers = lambda: optimizer
    fit(fusestep.take_over(module), gradient_clip_val=0.01)
    assert optimizer.grad_norm > 0.01
    fit(module)
    assert optimizer.grad_norm is None
    optimizer.register_step_post_hook(
        lambda *_: norms.append(fusestep.get_total_norm(p.grad for p in module.parameters()))
    )
    fit(module, gradient_clip_val=0.01)
    assert norms == pytest.approx([0.01] * 8, rel=1e-4)


def test_lightnings_limit_ends_with_its_training():
    module = fit(fusestep.take_over(Regression(torch.optim.AdamW)), gradient_clip_val=0.01)
    (optimizer,) = module.trainer.optimizers
    assert optimizer.grad_norm > 0.01
    assert optimizer.max_grad_norm is None


def test_lightnings_wrapper_passes_options_on_and_own_clipping_stays():
    class Own(Regression):
        def on_train_start(self):
            self.optimizers().max_grad_norm = math.inf

        def configure_gradient_clipping(self, optimizer, **_):
            self.layer.weight.grad.zero_()
            self.layer.bias.grad.fill_(1)

    module = fit(copy.deepcopy(fusestep.take_over(Own(torch.optim.Adam))), gradient_clip_val=0.05)
    assert module.optimizers().optimizer.grad_norm == pytest.approx(2**0.5)


def test_the_manuals_recipes_run(tmp_path, ran):
    from stable_baselines3 import PPO

    names = {"torch": torch, "fusestep": fusestep, "PPO": PPO, "Accelerator": accelerate.Accelerator}
    names |= {"model": nn.Linear(1, 1), "trainer": trainer_in(tmp_path), "module": Regression(torch.optim.Adam)}
    exec("\n".join(re.findall("```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text("utf-8"), re.DOTALL)), names)
    for optimizer in (names["opt"], names["agent"].policy.optimizer, fit(names["module"]).optimizers()):
        assert isinstance(optimizer, optim.Base)
    assert set(ran) == {"kernel", "kernel norm"}


def example(*args):
    result = subprocess.run([sys.executable, *map(str, args)], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_ppo_learns_under_patch_with_its_own_eps():
    output = example("examples/train_ppo.py", "--rollouts", 4)
    for reward, eps in re.findall(r"^(?:stock|fusestep) +(\S+) +(\S+)", output, re.MULTILINE):
        assert float(reward) > 40  # random actions give 22
        assert eps == "1e-05"
    assert "Adam: 12 of 12 parameters take kernels" in output


def test_distilgpt2_has_the_stock_runs_losses():
    output = example("examples/finetune_distilgpt2.py", "--steps", 3, "--text", "README.md")
    assert float(re.search(r"largest difference in loss: (\S+)", output)[1]) < 1e-3


def test_importing_fusestep_imports_no_framework():
    frameworks = {"transformers", "accelerate", "lightning", "pytorch_lightning", "stable_baselines3"}
    example("-c", f"import sys, fusestep; assert not {frameworks} & sys.modules.keys()")


def schedule_free(params, **_):
    return optim.AdamWScheduleFree(params, lr=0.05, eps=1e-3)


def average_of(optimizer):
    """The averaged weights, by the formula, in whichever mode the optimizer is."""
    (group,) = optimizer.param_groups
    weight = 1 - 1 / group["betas"][0] if group["train_mode"] else 0
    return [param.detach().lerp(optimizer.state[param]["z"], weight) for param in group["params"]]


def schedule_free_trainer(folder, **options):
    plain = trainer_in(folder, lr_scheduler_type="constant")
    arguments = dataclasses.replace(plain.args, **options)
    rows, optimizers = plain.train_dataset, (schedule_free(plain.model.parameters()), None)
    return transformers.Trainer(plain.model, arguments, train_dataset=rows, eval_dataset=rows, optimizers=optimizers)


def weights_in(folder):
    return list(transformers.GPT2LMHeadModel.from_pretrained(folder).parameters())


def test_the_trainer_saves_and_ends_with_the_schedule_free_average(tmp_path):
    class SavesInAStep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 3:
                other.save_model(tmp_path / "in a step")

    averages = {}
    for steps in (3, 4):
        (alone := schedule_free_trainer(tmp_path, max_steps=steps)).train()
        averages[steps] = average_of(alone.optimizer.optimizer)
    assert (averages[4][0] - next(alone.model.parameters())).abs().max() > 1e-3

    ours = fusestep.take_over(schedule_free_trainer(tmp_path, save_strategy="steps", save_steps=3))
    ours.train()
    torch.testing.assert_close(weights_in(tmp_path / "checkpoint-3"), averages[3])
    torch.testing.assert_close(list(ours.model.parameters()), averages[4])
    resumed = fusestep.take_over(schedule_free_trainer(tmp_path))
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert list(map(bits, resumed.model.parameters())) == list(map(bits, ours.model.parameters()))

    other = fusestep.take_over(schedule_free_trainer(tmp_path))
    other.add_callback(SavesInAStep())
    other.train()
    torch.testing.assert_close(weights_in(tmp_path / "in a step"), averages[3])
    torch.testing.assert_close(list(other.model.parameters()), averages[4])


def test_the_best_schedule_free_model_is_loaded_as_it_was_saved(tmp_path):
    class StopsUnsaved(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    every_2 = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    trainer = fusestep.take_over(schedule_free_trainer(tmp_path, load_best_model_at_end=True, **every_2))
    trainer.add_callback(StopsUnsaved())
    trainer.train()
    assert list(map(bits, trainer.model.parameters())) == list(map(bits, weights_in(tmp_path / "checkpoint-2")))


class Validated(Regression):
    def configure_optimizers(self):
        self.validated = []
        return schedule_free(self.parameters())

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1, 4))

    def validation_step(self, batch):
        self.validated.append(copy.deepcopy(list(self.parameters())))

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.trainer.save_checkpoint(self.path)


@pytest.mark.parametrize("validates", [False, True])
def test_lightning_validates_saves_and_ends_with_the_schedule_free_average(validates, tmp_path):
    layer, averages = Regression(None).layer, []
    (optimizer := schedule_free(layer.parameters())).train()
    for batch in [*torch.linspace(-2, 3, 32).view(4, 2, 4)] * 2:
        layer(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        averages.append(average_of(optimizer))

    module = fusestep.take_over(Validated(None))
    module.path = tmp_path / "saved.ckpt"
    fit(module, limit_val_batches=int(validates))
    torch.testing.assert_close(list(module.parameters()), averages[7])
    torch.testing.assert_close(module.validated[1:], [averages[3], averages[7]] * validates)
    saved = torch.load(module.path, weights_only=False)
    torch.testing.assert_close(list(saved["state_dict"].values()), averages[2])
    assert not saved["optimizer_states"][0]["param_groups"][0]["train_mode"]


def test_lightning_finds_a_rate_for_a_schedule_free_optimizer(tmp_path):
    module = Regression(None)
    module.configure_optimizers = lambda: schedule_free(module.parameters())
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, default_root_dir=tmp_path)
    before, batches = list(map(bits, module.parameters())), torch.utils.data.DataLoader(torch.ones(8, 4))
    tuner = lightning.pytorch.tuner.Tuner(trainer)
    found = tuner.lr_find(fusestep.take_over(module), batches, max_lr=0.01, num_training=6, update_attr=False)
    assert len(found.results["lr"]) == 6
    assert list(map(bits, module.parameters())) == before
