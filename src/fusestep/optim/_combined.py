"""Several optimizers as one.

The combination holds all groups and all state, and its parts see the same objects. Each group names its part, and so
its rule: one plan then steps them all. Only a part that has a step of its own is stepped apart, after that plan.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from torch.optim import Optimizer

from fusestep._compiler.frontend.rule_by_group import IDLE, RuleByGroup
from fusestep._native.interrupts import Uninterrupted
from fusestep._runtime.failed_steps import FailedStep
from fusestep._runtime.groups import params_of
from fusestep._runtime.measuring import NO_RESULT, is_set
from fusestep._runtime.offload.copies import Copies
from fusestep._runtime.options import PLAIN, StepOptions, without_auto_bits
from fusestep._runtime.state import conversion, loading
from fusestep._runtime.state.storage import Storage, checked_storages
from fusestep._runtime.state.store import Hidden, Store
from fusestep._torch_internals.optimizers import is_called_on_overflow, leave_overflows_to, note_step_for_schedulers
from fusestep.optim import _apart, _constructor, _parts
from fusestep.optim._base import Base
from fusestep.optim._offload import move_all_state, offload_refusal, seen_from_host, switching_to
from fusestep.optim._parts import PART
from fusestep.optim._typing import StepOptions as Keywords
from fusestep.optim._typing import Unpack


class Combined(Base):
    """Makes several optimizers one: with one gradient norm, one skip, one scaler, one scheduler and one checkpoint.

    Each parameter is updated as its own optimizer would update it, though stochastic rounding draws other bits.
    `param_groups` has all of their groups, in order, and `state` all of their state. From then on, step, save, load and
    add groups through the combination alone.

    fusestep's optimizers, your own on `Base`, and those that `convert` has put on a rule share one pass. Any other
    optimizer takes its own step after that, on gradients that were unscaled and clipped in place. So does one that has
    hooks when you combine it, or overrides `step`, `state_dict` or `load_state_dict`.

    A step option that you give here holds for all. Without it, each keeps its `precision`, `state_bits` and `lazy`,
    and a `max_grad_norm`, `norm_type`, `nonfinite` or `offload` that one of them has holds for all.

    Args:
        optimizers: of different parameters. They stay available as the attribute `optimizers`.
    """

    optimizers: tuple[Optimizer, ...]
    _apart: dict[int, Optimizer]  # those that take their own step, by their index

    def __init__(self, optimizers: Iterable[Optimizer], **options: Unpack[Keywords]) -> None:
        _constructor.with_defaults(type(self), options)  # raises for an unknown name
        parts = _parts.checked(optimizers)
        apart = _parts.stepping_apart(parts)
        given, shared = _parts.read_options(parts, apart, options)
        with Uninterrupted():
            for part in parts:
                _parts.set_options(part, given)
            asked = _parts.asked_of_all(parts)
            vars(self).update(_step_options=shared, _step_result=NO_RESULT, _hidden=Hidden(asked))
            Optimizer.__init__(self, [{"params": []}], _parts.common_defaults(parts))
            self.param_groups, self.state = [], defaultdict(dict)
            store = Store(IDLE, self.param_groups, self.state, shared, self._hidden)
            for index, part in enumerate(parts):
                _parts.hand_over(part, index, index in apart, store)
            self._link(parts, apart)
            conversion.remember(self._store(), checked_storages(self.param_groups, shared))
            if shared["offload"]:
                move_all_state(self.param_groups, self.state, self._twins, to_host=True)
        if all(map(is_called_on_overflow, parts)):
            leave_overflows_to(self)

    def _link(self, parts: Iterable[Optimizer], apart: Iterable[int]) -> None:
        self.optimizers = tuple(parts)
        self._apart = {index: self.optimizers[index] for index in apart}
        rules = {at: IDLE if at in self._apart else part._rule for at, part in enumerate(self.optimizers)}  # type: ignore[attr-defined]
        self._rule = RuleByGroup(PART, rules)
        for index, part in enumerate(self.optimizers):
            _parts.redirect(part, self, index in self._apart)
        self._share()

    def _share(self) -> None:
        """Points each part in the plan at its groups and at the state. Loading replaces both, so it calls this too."""
        for index, part in self._in_plan():
            part.param_groups, part.state = _parts.SharedGroups(self._groups_of(index)), self.state
            part._step_options = self._step_options
            note_step_for_schedulers(part)

    def _in_plan(self) -> list[tuple[int, Any]]:
        return [(index, part) for index, part in enumerate(self.optimizers) if index not in self._apart]

    def _groups_of(self, index: int) -> list[dict[str, Any]]:
        return [group for group in self.param_groups if group[PART] == index]

    def _update_on_host(self, options: StepOptions, includes_idle: bool = False) -> None:
        for reason in filter(None, map(offload_refusal, self._apart.values())):
            raise RuntimeError(reason)
        super()._update_on_host(options, includes_idle=bool(self._apart))

    def _parameter_tables(self) -> list[dict[Any, Any]]:
        tables = super()._parameter_tables()
        for part in self._apart.values():
            tables += part._parameter_tables() if hasattr(part, "_parameter_tables") else [part.state]
        return tables

    def _has_full_precision(self, group: dict[str, Any]) -> bool:
        return group[PART] not in self._apart and super()._has_full_precision(group)

    def _update(self, options: StepOptions, copies: Copies | None = None) -> None:
        if not self._apart:
            return super()._update(options, copies)
        if copies:
            copies.begin()
        result = NO_RESULT if options is PLAIN else _apart.measure_all(self.param_groups, options)
        with Uninterrupted():  # or only some parts would have stepped
            if not is_set(result.statistics.skips()):
                super()._update(_apart.with_measured_norm(options, result))
                try:
                    for part in self._apart.values():
                        _apart.unscale_and_clip(part.param_groups, options, result.statistics)
                        with _apart.holding_its_state(part, self.state):
                            part.step()
                except BaseException:
                    self._early_step = FailedStep(self.param_groups)
                    raise
            self._step_result = result

    def _set_option(self, name: str, value: Any) -> None:
        if name not in Storage._fields or not self._apart:
            return super()._set_option(name, value)
        _parts.check_storage(self._apart, values := without_auto_bits({name: value}))
        checked_storages(self.param_groups, self._step_options | values)
        with Uninterrupted(), seen_from_host(self, has_values=True):
            for part in self._apart.values():
                with _apart.holding_its_state(part, self.state):
                    _parts.set_options(part, values)
            super()._set_option(name, value)

    def _translate(self, group: dict[str, Any], states: dict[Any, Any]) -> None:
        if group[PART] not in self._apart:
            self.optimizers[group[PART]]._translate(group, states)

    def _check_groups(self) -> None:
        for _, part in self._in_plan():
            part._check_groups()

    def _warn_of_options(self, group: dict[str, Any]) -> None:
        if group[PART] not in self._apart:  # another package's groups may have their own `max_grad_norm`
            super()._warn_of_options(group)

    def _method_of(self, group: Mapping[str, Any]) -> str:
        part: Any = self.optimizers[group[PART]]
        return part._method_of(group) or type(part).__name__

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group to the optimizer whose index it has as `"part"`. It comes last in `param_groups`."""
        if "optimizers" not in vars(self):  # PyTorch's constructor needs a group
            return
        if not isinstance(param_group, dict) or param_group.get(PART) not in range(len(self.optimizers)):
            raise ValueError(f"a new group must say which of the {len(self.optimizers)} optimizers gets it, as 'part'")
        part, taken = self.optimizers[param_group[PART]], set(params_of(self.param_groups))
        with Uninterrupted():
            siblings, is_apart = self._groups_of(param_group[PART]), param_group[PART] in self._apart
            if not is_apart:
                part.param_groups = list(siblings)
                for name in siblings[0].keys() & Storage._fields:
                    if all(group.get(name) == siblings[0][name] for group in siblings):  # the part's own value
                        param_group.setdefault(name, siblings[0][name])
            try:
                part.add_param_group(param_group)
                if not taken.isdisjoint(param_group["params"]):
                    part.param_groups.pop()
                    raise ValueError("some parameters appear in more than one parameter group")
                self.param_groups.append(param_group)
            finally:
                self._share()

    def train(self) -> None:
        """Calls `train()` of the optimizers that have modes, as schedule-free ones do."""
        self._switch("train")

    def eval(self) -> None:
        """Calls `eval()` of the optimizers that have modes."""
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        with switching_to(self, mode) if any(hasattr(part, mode) for part in self._apart.values()) else nullcontext():
            for part in self.optimizers:
                getattr(part, mode, tuple)()

    def state_dict(self) -> dict[str, Any]:
        """Returns one checkpoint in PyTorch's format, with the groups and the state of all."""

        def add_others(_: Optimizer, checkpoint: dict[str, Any]) -> None:
            for index, part in self._apart.items():
                _apart.save(part, index, self.state, checkpoint)

        with self.register_state_dict_post_hook(add_others, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of the same combination. If loading fails, all optimizers stay as they were."""
        others: dict[int, dict[str, Any]] = {}

        def take_others(_: Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            checkpoint = checkpoint | {"state": dict(checkpoint["state"])}
            _parts.check_checkpoint(self.param_groups, checkpoint["param_groups"])
            others.update({index: _apart.pop_checkpoint(checkpoint, index) for index in self._apart})
            return checkpoint

        def load_others(_: Optimizer) -> None:
            with seen_from_host(self, has_values=True) if self._apart else nullcontext():
                for index, part in self._apart.items():
                    _apart.load(part, index, others[index], self.param_groups, self.state)

        try:
            with (
                loading.restoring_on_error(self._store(), self, *self._apart.values()),
                self.register_load_state_dict_pre_hook(take_others),
                self.register_load_state_dict_post_hook(load_others, prepend=True),
            ):
                super().load_state_dict(state_dict)
        finally:
            self._share()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers, "_apart": list(self._apart)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "optimizers" in state:
            state = dict(state)
            parts, apart = state.pop("optimizers"), state.pop("_apart")
            self._rule = RuleByGroup(PART, {at: part._rule for at, part in enumerate(parts) if at not in apart})
            super().__setstate__(state)
            self._link(parts, apart)
        else:
            super().__setstate__(state)
            self._share()
