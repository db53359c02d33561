"""bitsandbytes' optimizers. Their groups stay as they are, and their state gets fusestep's keys and 8-bit code.

As there, state that is not small is float32 whatever the weights are.
"""

import copy
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusestep import optim
from fusestep._compiler.frontend.slots import Count, Widened
from fusestep._integrations.counterparts.base import Counterpart, Quantized
from fusestep._native import Limit
from fusestep._runtime.state.storage import FULL_SIZE
from fusestep.optim.rules import Finite, Fraction, NonNegative, State, Value

_NESTED = "__bnb_optimizer_quant_state__"  # where its checkpoints have all tensors
_BLOCK = 256
# The settings that have no counterpart, and their neutral values. Only older versions have the last two.
_NEUTRAL = {"max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100, "block_wise": True}


class _Bitsandbytes(Counterpart):
    changes_format = True
    _keys: ClassVar[tuple[str, ...]]  # the rule's names for `state1` and `state2`
    _groups_seen = 0  # by `_follow_overrides`

    @staticmethod
    def refusal(optimizer: Any) -> str | None:
        for name, neutral in _NEUTRAL.items():
            if getattr(optimizer.args, name, neutral) != neutral:
                return f"fusestep has no counterpart of its {name}"
        for index in range(len(optimizer.param_groups)):
            if names := set().union(*_overrides(optimizer, index)) - {"optim_bits"}:
                return f"GlobalOptimManager overrides a parameter's {min(names)}, which here only a group can"
        return None

    @staticmethod
    def implied_options(optimizer: Any) -> dict[str, Any]:
        small = {"state_bits": 8} if optimizer.args.optim_bits == 8 else {}
        return small | ({"offload": True} if optimizer.is_paged else {})

    @staticmethod
    def group_additions(optimizer: Any, index: int) -> dict[str, Any]:
        group, overrides = optimizer.param_groups[index], _overrides(optimizer, index)
        states = [optimizer.state.get(param, {}) for param in group["params"]]
        positions = {at for at, override in enumerate(overrides) if override.get("optim_bits") == 32}
        positions |= {at for at, param in enumerate(group["params"]) if param.numel() < optimizer.args.min_8bit_size}
        return _at_full_size(group, positions | (_in_32_bits(states) if optimizer.args.optim_bits == 8 else set()))

    def _follow_overrides(self) -> None:
        """Overrides may be registered until the first step: the `Trainer` does so for embeddings."""
        if self._groups_seen != len(self.param_groups) and hasattr(self, "mng"):  # a copy has none, but has the keys
            if reason := self.refusal(self):
                raise RuntimeError(f"cannot step {type(self).__name__} on fusestep's kernels: {reason}")
            for index, group in enumerate(self.param_groups):
                group.update(self.group_additions(self, index))
            self._groups_seen = len(self.param_groups)

    def _follow_groups(self) -> None:
        self._follow_overrides()
        super()._follow_groups()

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        self._follow_overrides()
        checkpoint, states = copy.copy(state_dict), state_dict["state"]
        checkpoint["param_groups"] = groups = list(map(dict, state_dict["param_groups"]))
        is_small = any("qmap1" in state.get(_NESTED, state) for state in states.values())
        for saved, present in zip(groups, self.param_groups, strict=False):  # PyTorch checks their number
            wide = _in_32_bits([states.get(key, {}) for key in saved["params"]]) if is_small else set()
            saved.update(_at_full_size(present, wide | set(saved.get(FULL_SIZE, ()))))
        super().load_state_dict(checkpoint)

    @classmethod
    def _translate_state(cls, state: dict[str, Any], param: Tensor) -> dict[str, Any]:
        state |= state.pop(_NESTED, {})
        if "state1" not in state:
            return state
        moments = [moment for number in "12" if f"state{number}" in state for moment in _taken(state, number, param)]
        if len(moments) != len(cls._keys):
            raise ValueError("the checkpoint is of another of bitsandbytes' optimizers: load only the model's weights")
        if "step" not in cls.state_slots:
            state.pop("step", None)
        return state | dict(zip(cls._keys, moments, strict=True))


def _in_32_bits(states: list[dict[str, Any]]) -> set[int]:
    """Returns the positions of those of bitsandbytes' states that it has not quantized."""
    moments = (state.get(_NESTED, state).get("state1") for state in states)
    return {position for position, moment in enumerate(moments) if moment is not None and moment.is_floating_point()}


def _at_full_size(group: dict[str, Any], positions: set[int]) -> dict[str, Any]:
    """Returns the key that keeps these parameters' state, too, out of `state_bits`. Small ones need none."""
    large = {at for at, param in enumerate(group["params"]) if param.numel() >= Limit.LARGE_TENSOR}
    positions = large & positions.union(group.get(FULL_SIZE, ()))
    return {FULL_SIZE: tuple(sorted(positions))} if positions else {}


def _overrides(optimizer: Any, index: int) -> list[dict[str, Any]]:
    """Returns the settings that `GlobalOptimManager` has for each parameter of a group."""
    manager = optimizer.mng
    # Its tables by position and by identity outlive their optimizers. bitsandbytes obeys them all the same.
    by_identity = manager.pid2config | {
        id(getattr(*place)): each for *place, each in manager.module_weight_config_triple
    }
    params = enumerate(optimizer.param_groups[index]["params"])
    return [manager.index2config.get((index, at), {}) | by_identity.get(id(param), {}) for at, param in params]


def _taken(state: dict[str, Any], number: str, param: Tensor) -> list[Tensor]:
    """Removes `state1` or `state2` with all that belongs to it, and returns its moments: AdEMAMix stacks two."""
    values, levels, scales = (state.pop(name + number, None) for name in ("state", "qmap", "absmax"))
    parts = values.unbind() if values.dim() > param.dim() else [values]
    if values.is_floating_point():
        return list(parts)
    if levels is None or scales is None or scales.numel() != len(parts) * -(-parts[0].numel() // _BLOCK):
        raise ValueError(f"bitsandbytes' state{number} must come with a qmap, and an absmax for each {_BLOCK} elements")
    pairs = zip(parts, scales.reshape(len(parts), -1), strict=True)
    return [Quantized(partial(_decoded, codes, levels, scale), codes) for codes, scale in pairs]


def _decoded(codes: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    """A code is an index into the levels, which each block multiplies by its scale."""
    values = levels.to(codes.device, torch.float32).index_select(0, codes.flatten().int())
    return values.mul_(scales.repeat_interleave(_BLOCK)[: len(values)]).view(codes.shape)


class Adam(_Bitsandbytes):
    """Its Adam decouples the weight decay, as its AdamW does."""

    state_slots = {"step": Count(), "exp_avg": Widened(), "exp_avg_sq": Widened()}
    _keys = "exp_avg", "exp_avg_sq"

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Fraction],
        eps: NonNegative,
        weight_decay: NonNegative,
    ) -> Value:
        flags = {"decoupled_weight_decay": True, "amsgrad": False, "maximize": False}
        return optim.Adam.update_rule(
            param, grad, state, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **flags
        )


class AdEMAMix(_Bitsandbytes):
    state_slots = {"step": Count(), "m1": Widened(), "m2": Widened(min_bits=16), "nu": Widened()}
    _keys = "m1", "m2", "nu"
    update_rule = staticmethod(optim.AdEMAMix.update_rule)


class Lion(_Bitsandbytes):
    state_slots = {"exp_avg": Widened()}
    _keys = ("exp_avg",)
    update_rule = staticmethod(optim.Lion.update_rule)


class SGD(_Bitsandbytes):
    """`betas` holds the momentum, and a dampening that has no effect."""

    state_slots = {"momentum_buffer": Widened()}
    _keys = ("momentum_buffer",)

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Finite],
        weight_decay: NonNegative,
    ) -> Value:
        rest = {"momentum": betas[0], "dampening": 0, "nesterov": False, "maximize": False}
        return optim.SGD.update_rule(param, grad, state, lr=lr, weight_decay=weight_decay, **rest)


class RMSprop(_Bitsandbytes):
    """`betas` holds `alpha`, and a momentum that has no effect."""

    state_slots = {"step": Count(), "square_avg": Widened(nonnegative=True)}
    _keys = ("square_avg",)

    @staticmethod
    def update_rule(
        param: Value,
        grad: Value,
        state: State,
        *,
        lr: Finite,
        betas: tuple[Fraction, Finite],
        eps: NonNegative,
        weight_decay: NonNegative,
    ) -> Value:
        rest = {"alpha": betas[0], "momentum": 0, "centered": False, "maximize": False}
        return optim.RMSprop.update_rule(param, grad, state, lr=lr, eps=eps, weight_decay=weight_decay, **rest)


class Adagrad(_Bitsandbytes):
    state_slots = {"step": Count(), "sum": Widened()}
    _keys = ("sum",)

    @staticmethod
    def update_rule(
        param: Value, grad: Value, state: State, *, lr: Finite, eps: NonNegative, weight_decay: NonNegative
    ) -> Value:
        rest: dict[str, Any] = {"lr_decay": 0, "maximize": False}
        return optim.Adagrad.update_rule(param, grad, state, lr=lr, eps=eps, weight_decay=weight_decay, **rest)
