"""Opacus, timm's optimizer factory, Lightning Fabric and transformers' Adafactor, as the real packages."""

import pickle

import accelerate
import lightning
import opacus
import pytest
import torch
import transformers
from support import left_alone, parameters
from torch import nn

import fusestep
from benchmarks.references import timm_optimizers
from fusestep import optim


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def train_privately(kind, prepare=lambda optimizer: None):
    model = network()
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(12, 4)), batch_size=4)
    model, optimizer, batches = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=kind(model.parameters(), lr=0.1, eps=0.01),
        data_loader=batches,
        noise_multiplier=0.5,
        max_grad_norm=0.3,
        poisson_sampling=False,
    )
    prepare(optimizer)
    for (batch,) in batches:
        model.zero_grad()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    return list(model.parameters()), optimizer


@pytest.mark.parametrize("way", ["import", "patch", "convert", "take_over"])
def test_opacus_trains_as_it_would(way, recwarn, ran):
    theirs, _ = train_privately(torch.optim.AdamW)
    prepare = {
        "convert": lambda optimizer: fusestep.convert(optimizer.original_optimizer),
        "take_over": lambda optimizer: fusestep.take_over(accelerate.Accelerator(cpu=True)).prepare(optimizer),
    }.get(way, lambda optimizer: None)
    with fusestep.patch() if way == "patch" else torch.enable_grad():
        ours, optimizer = train_privately(optim.AdamW if way == "import" else torch.optim.AdamW, prepare)
    torch.testing.assert_close(ours, theirs)
    # The steps, and zeroing in place after the first two: the optimizer's, and under the patch the model's too.
    assert ran == {"kernel": (3 + (4 if way == "patch" else 2)) * 6}
    assert optimizer.max_grad_norm == 0.3
    assert fusestep.explain(optimizer).startswith("AdamW: 6 of 6 parameters take kernels")
    assert not left_alone(recwarn)


@pytest.fixture(scope="module")
def timm_optim():
    with timm_optimizers() as package:
        yield package


TAKEN = ["sgd", "momentum", "adam", "adamw", "nadam", "radamw", "adamax", "adadelta", "adagrad", "rmsprop"]
RECORDED = ["lamb", "lion", "lookahead_lars"]  # on so few tensors their own step is as fast


@pytest.mark.parametrize("name", [*TAKEN, "lookahead_adamw", *RECORDED])
def test_timms_factory_under_patch(name, timm_optim, recwarn, ran):
    results = []
    for context in (fusestep.patch, torch.enable_grad):
        with context():
            model = network()
            optimizer = timm_optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
            for _ in range(7):  # Lookahead moves at the sixth
                for param in model.parameters():
                    param.grad = torch.randn_like(param)
                optimizer.step()
        results.append([list(model.parameters()), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results)
    assert not left_alone(recwarn)
    assert ran == ({} if name in RECORDED else {"kernel": 7 * 6})


def test_timms_factory_takes_fusesteps_classes_and_options(timm_optim, ran):
    model = network()
    registry = timm_optim.OptimizerRegistry()
    registry.register(timm_optim.OptimInfo("fusestep", optim.AdamW))
    optimizer = registry.create_optimizer(model, "fusestep", weight_decay=0.1, max_grad_norm=1.0)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    assert ran == {"kernel": 6, "kernel norm": 6}


def test_fabrics_wrapper_has_the_optimizer_inside_it_converted(ran):
    fabric, model = lightning.Fabric(accelerator="cpu"), network()
    before = nn.utils.parameters_to_vector(model.parameters())
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1))
    fusestep.convert(optimizer, max_grad_norm=0.25)
    fabric.backward(model(torch.ones(4)).sum())
    optimizer.step()
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.25, rel=1e-4)
    assert ran == {"kernel": 6, "kernel norm": 6}


def test_transformers_adafactor_under_patch(recwarn, ran):
    results = []
    for context in (fusestep.patch, torch.enable_grad):
        torch.manual_seed(0)
        with context():
            optimizer = transformers.Adafactor(params := parameters((3, 4), 5))
            optimizer.step()
            optimizer.step()
            schedule = transformers.optimization.AdafactorSchedule(optimizer)  # which reads the state
        assert type(optimizer) == transformers.Adafactor and not hasattr(optimizer, "precision")  # noqa: E721
        assert type(pickle.loads(pickle.dumps(optimizer))) is transformers.Adafactor
        results.append([params, list(map(float, schedule.get_last_lr()))])
        assert fusestep.convert(optimizer, max_grad_norm=2.0).max_grad_norm == 2
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)
    assert ran == {"kernel": 4}
    assert not left_alone(recwarn)


def test_a_subclass_with_its_own_part_of_the_step_is_not_put_on_the_rule():
    class Constant(transformers.Adafactor):
        _get_lr = staticmethod(lambda group, state: 0.1)

    assert not isinstance(fusestep.convert(Constant(parameters(3))), optim.Base)
