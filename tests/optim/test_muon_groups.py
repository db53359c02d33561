"""Which of a model's parameters get Muon, and as which matrices."""

import copy
import re
import sys
from unittest import mock

import pytest
import torch
import transformers
from support import bits, randomise_grads, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from transformers.pytorch_utils import Conv1D

from fusestep import optim


def roles(model):
    """Returns what each tensor of several dimensions gets: "AdamW", or a word for each unusual way to read it."""
    hidden, others = optim.MuonAdamW.split(model)
    found = {name: "AdamW" for name, param in others["params"] if param.dim() > 1}
    for at, (name, param) in enumerate(hidden["params"]):
        flatten, splits, transposed = (
            hidden[key][at] if isinstance(hidden.get(key), list) else hidden.get(key)
            for key in ("flatten", "splits", "transposed")
        )
        is_stack = param.dim() > 2 and flatten is False
        found[name] = " ".join(
            ["stack"] * is_stack + ["split"] * (splits not in (None, 1)) + ["transposed"] * bool(transposed)
        )
    return found


def assert_roles(model, expected):
    """`expected` has a pattern for the names of each role. All others must get plain Muon."""
    found = roles(model)
    wanted = {name: next((role for role in expected if re.search(expected[role], name)), "") for name in found}
    assert found == wanted
    assert set(expected) <= set(found.values())
    optim.MuonAdamW(model)


OF_TRANSFORMERS = {
    "BertForPreTraining": {"AdamW": "embeddings|seq_relationship"},
    "RobertaForSequenceClassification": {"AdamW": "embeddings|classifier.out_proj"},
    "GPT2LMHeadModel": {"AdamW": "wte|wpe", "transposed": r"\.h\."},
    "LlamaModel": {"AdamW": "embed_tokens"},
    "LlamaForSequenceClassification": {"AdamW": "embed_tokens|score"},
    "MixtralForCausalLM": {"AdamW": "embed_tokens|lm_head", "stack": "experts"},
    "GptOssForCausalLM": {"AdamW": "embed_tokens|lm_head|bias", "stack transposed": "experts"},
    "Llama4ForCausalLM": {"AdamW": "embed_tokens|lm_head", "stack transposed": "experts"},
    "T5ForQuestionAnswering": {"AdamW": "shared|relative_attention_bias|qa_outputs"},
    "WhisperForConditionalGeneration": {"AdamW": "embed_"},
    "MambaForCausalLM": {"AdamW": "embeddings|A_log|conv1d"},
}


@pytest.mark.parametrize("name", OF_TRANSFORMERS)
def test_the_models_of_transformers(name):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        assert_roles(kind(kind.config_class(num_hidden_layers=1)), OF_TRANSFORMERS[name])


@pytest.fixture(scope="module")
def timm():
    """timm imports torchvision, which its models do not need."""
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    names = [f"torchvision{part}" for part in (*parts, ".models", ".models.feature_extraction")]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setitem(sys.modules, name, stand_in)
        import timm
    yield timm
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("resnet18", {}, {"AdamW": "^fc"}),
        ("resnet18", {"features_only": True}, {}),
        ("resnext50_32x4d", {}, {"AdamW": "^fc", "split": "conv2"}),
        ("mobilenetv3_small_050", {}, {"AdamW": "conv_dw|classifier"}),
        ("convnext_atto", {"num_classes": 0}, {"AdamW": "conv_dw"}),
        ("deit_tiny_distilled_patch16_224", {}, {"AdamW": "_token|pos_embed|^head"}),
    ],
    ids=str,
)
def test_the_models_of_timm(name, options, expected, timm):
    with torch.device("meta"):
        assert_roles(timm.create_model(name, **options), expected)


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))


@pytest.mark.parametrize(
    ("layers", "outputs"),
    [
        ({"lm_head": nn.Linear(4, 9), "mixer": nn.Linear(4, 4)}, "lm_head"),
        ({"table": nn.Embedding(9, 4), "out": nn.Linear(4, 9), "mixer": nn.Linear(4, 4)}, "table|out"),
        ({"body": block(), "policy_head": block(), "value_head": nn.Linear(4, 2)}, "policy_head.1|value_head"),
        ({"body": block(), "heads": nn.ModuleList([block(), block()])}, r"heads.\d.1"),
        ({"layers": nn.Sequential(block(), block())}, None),
        ({"encoder": nn.TransformerEncoderLayer(4, 2, 8)}, None),
        ({"layers": nn.Sequential(block(), block()), "last": nn.Linear(4, 4)}, "last"),
        ({"first": nn.Linear(4, 4), "last": nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))}, "last"),
        ({"body": block(), "actor": nn.Linear(4, 3), "critic": nn.Linear(4, 2)}, "actor|critic"),
        ({"qkv": nn.Linear(4, 12), "boxes": nn.Linear(4, 6), "classifier": nn.Linear(4, 9)}, "boxes|classifier"),
    ],
)
def test_heads_of_plain_models(layers, outputs):
    assert_roles(nn.ModuleDict(layers), {"AdamW": outputs} if outputs else {})


@pytest.mark.parametrize("kind", [optim.MuonAdamW, optim.NorMuon])
def test_a_map_takes_the_same_step_however_its_layer_stores_it(kind):
    layers = [nn.Linear(16, 64), Conv1D(64, 16), nn.ConvTranspose2d(16, 64, 1), nn.Conv1d(16, 64, 1)]
    model, grad = nn.Sequential(*layers, nn.Linear(64, 2)), torch.randn(64, 16)
    for layer, stored in zip(layers, [grad, grad.T, grad.T, grad], strict=True):
        layer.weight.detach().zero_()
        layer.weight.grad = stored.contiguous().view_as(layer.weight)
    kind(optim.MuonAdamW.split(model)[:1]).step()
    steps = [layer.weight.flatten(1) for layer in layers]
    torch.testing.assert_close([steps[1].T, steps[2].T, steps[3]], [steps[0]] * 3)
    assert len(optim.MuonAdamW(model).param_groups) == 2


@pytest.mark.parametrize("adjustment", [None, "match_rms_adamw"])
@pytest.mark.parametrize("channels", [(16, 16), (64, 4), (2, 32)], ids=str)
def test_a_transposed_convolution_steps_as_far_as_a_plain_one(channels, adjustment):
    layers = [nn.Conv2d(*channels, 3), nn.ConvTranspose2d(*channels, 3)]
    weights = randomise_grads([nn.init.zeros_(layer.weight) for layer in layers])
    model = nn.Sequential(*layers, nn.Linear(5, 2))
    optim.MuonAdamW(model, adjust_lr_fn=adjustment, ns_coefficients="polar_express", ns_steps=8).step()
    assert weights[1].norm().item() == pytest.approx(weights[0].norm().item(), rel=0.02)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 8, 4))


def as_release_0_2_split(model):
    """It gave Muon depthwise convolutions, and not the experts. It read every weight with its rows first."""
    named = dict(model.named_parameters())
    hidden = [(name, named.pop(name)) for name in ("0.weight", "1.weight")]
    groups = [{"params": hidden, "use_muon": True}, {"params": list(named.items()), "use_muon": False}]
    return optim.MuonAdamW(groups, flatten=True)


@pytest.mark.parametrize("way", ["state_dict", "torch.distributed.checkpoint"])
def test_a_checkpoint_of_0_2_resumes_with_the_split_that_saved_it(way):
    """`set_optimizer_state_dict` loses a group, and raises, if Muon is to give up a parameter."""
    convolution = nn.Conv1d(4, 4, 3, groups=4 if way == "state_dict" else 1)
    model = nn.Sequential(Conv1D(8, 4), convolution, Experts(), nn.Linear(4, 2))
    old = as_release_0_2_split(model)
    randomise_grads(list(model.parameters()))
    old.step()
    checkpoint = copy.deepcopy(old.state_dict() if way == "state_dict" else get_optimizer_state_dict(model, old))
    for group in checkpoint["param_groups"]:
        del group["flatten"]

    twin = copy.deepcopy(model)
    new = optim.MuonAdamW(twin)
    assert new.param_groups[0]["param_names"][-1] == "2.up"
    if way == "state_dict":
        with pytest.raises(ValueError, match="momentum_buffer"):
            new.load_state_dict(checkpoint | {"state": {0: {"momentum_buffer": torch.ones(1)}}})
        assert new.param_groups[0]["param_names"] == ["0.weight", "2.up"]
        new.load_state_dict(checkpoint)
    else:
        set_optimizer_state_dict(twin, new, checkpoint)
    for param, other in zip(randomise_grads(list(model.parameters())), twin.parameters(), strict=True):
        other.grad = param.grad
    old.step()
    new.step()
    assert snapshot(new) == snapshot(old)
    assert list(map(bits, twin.parameters())) == list(map(bits, model.parameters()))
