"""A trainer's clipping moves into the step only where the result stays the same."""

import math
import types

import pytest
import torch
import transformers
from test_trainers import Regression, fit, logged, trainer_in

import fusestep
from fusestep import optim


def double_gradients(optimizer, closure):
    loss = closure and closure()
    for param in optimizer.param_groups[0]["params"]:
        param.grad *= 2
    optim.SGD.step(optimizer)
    return loss


class Doubling(optim.SGD):
    def step(self, closure=None):
        return double_gradients(self, closure)


def wrapped(params, **options):
    optimizer = optim.SGD(params, **options)
    optimizer.step = types.MethodType(lambda self, closure=None: double_gradients(self, closure), optimizer)
    return optimizer


def with_another_norm(params, **options):
    return optim.SGD(params, norm_type=math.inf, **options)


def as_it_is(owner):
    return owner


@pytest.mark.parametrize("make", [Doubling, wrapped, with_another_norm])
def test_the_trainer_clips_before_such_a_step(make, tmp_path):
    trainers = []
    for wrap in (fusestep.take_over, as_it_is):
        trainers.append(trainer := wrap(trainer_in(tmp_path, max_steps=2, max_grad_norm=0.1)))
        trainer.optimizer = make(trainer.model.parameters(), lr=1)
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))
    torch.testing.assert_close(*map(logged, trainers), rtol=1e-4, atol=0)


def test_a_trainers_own_code_gets_the_norm_at_once(tmp_path, monkeypatch, ran):
    def measuring(trainer, model, *args):
        loss = training_step(trainer, model, *args)
        norms.append(float(trainer._get_grad_norm(model)))
        return loss

    norms, training_step = [], transformers.Trainer.training_step
    monkeypatch.setattr(transformers.Trainer, "training_step", measuring)
    trainer = fusestep.take_over(trainer_in(tmp_path, max_steps=2, max_grad_norm=0.1))
    trainer.train()
    assert norms == [norm for _, norm, _ in logged(trainer)]
    assert ran == {"kernel": 2 * 16, "kernel norm": 4 * 16}  # still clipped in the step


class Plain(Regression):
    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=1)


class KeepingGradients(Plain):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 2:
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("module", "make"), [(Plain, Doubling), (Plain, wrapped), (Plain, with_another_norm), (KeepingGradients, optim.SGD)]
)
def test_lightning_clips_before_such_a_step(module, make):
    modules = [fit(wrap(module(make)), gradient_clip_val=0.05) for wrap in (fusestep.take_over, as_it_is)]
    torch.testing.assert_close(*(each.state_dict() for each in modules))
