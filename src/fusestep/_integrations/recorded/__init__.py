"""Gives any optimizer kernels and step options, by recording its own `step`. Begin with `stepping.py`."""

import copy
import copyreg
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from inspect import isfunction
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from fusestep._integrations.lookalikes import lookalike
from fusestep._integrations.recorded import modes, offloading
from fusestep._integrations.recorded.rehearsals import OUR_ATTRIBUTES
from fusestep._integrations.recorded.stepping import Stepper
from fusestep._runtime.measuring import NO_RESULT, StepResult
from fusestep._runtime.offload.twins import Twins
from fusestep._runtime.options import AS_ADOPTED, check_options, read_options, without_auto_bits
from fusestep._runtime.state.storage import Storage, checked_storages
from fusestep._runtime.state.store import asked_in
from fusestep._torch_internals.checkpoints import casting_silently
from fusestep._torch_internals.optimizers import ScalerStepListener, hooked_on_demand, renew_step_wrapper
from fusestep.optim._attributes import Computed, Option
from fusestep.optim._offload import move_all_state, offload_refusal, seen_from_host
from fusestep.optim._scaler_skips import await_step

_SCALERS_ATTRIBUTES = "grad_scale", "found_inf"
_STORED = (*Storage._fields, "offload")  # the options that change existing state


class Recorded:
    """Is mixed into an optimizer's own class. It replaces `step`, and leaves all else to that class."""

    original: ClassVar[type[Optimizer]]
    param_groups: list[dict[str, Any]]
    _stepper: Stepper
    _step_options: dict[str, Any]
    _step_result: StepResult

    @hooked_on_demand
    def step(self, *args: Any, grad_norm: Tensor | float | None = None, **kwargs: Any) -> Any:
        """Takes the class's own step, on kernels where it can. `grad_norm` is a norm to clip and skip by."""
        attributes, chosen = vars(self), self._step_options
        attributes["_step_result"] = NO_RESULT
        scaling = {}
        if "found_inf" in attributes or "grad_scale" in attributes:  # a class that knows of them would unscale again
            scaling = {name: attributes.pop(name) for name in _SCALERS_ATTRIBUTES if name in attributes}
        try:
            options = read_options(
                chosen["max_grad_norm"], chosen["norm_type"], chosen["nonfinite"], grad_norm, **scaling
            )
            if not chosen["offload"]:
                return self._stepper.step(self, options, args, kwargs)
            return offloading.step(self, options, args, kwargs)
        finally:
            attributes.update(scaling)

    @Computed
    def _twins(self) -> Twins:
        return self._stepper.twins

    def _parameter_tables(self: Any) -> list[dict[Any, Any]]:
        return [self.state, self._stepper.keeper.counters, self._stepper.keeper.dtypes]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the class's own checkpoint, which has plain tensors under any `state_bits`."""
        optimizer: Any = self
        if not self._stepper.keeper.has_encoded:
            return self.original.state_dict(optimizer, *args, **kwargs)
        with optimizer.register_state_dict_post_hook(self._stepper.keeper.save, prepend=True):
            return self.original.state_dict(optimizer, *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Loads as the class does, but resumes with the saved `precision` and `state_bits`, without rounding."""
        optimizer: Any = self
        keeper, loaded = self._stepper.keeper, list[Any]()
        check_options(options := keeper.options_from(next(iter((*args, *kwargs.values())), None)))

        def after_loading(_: Any) -> None:
            keeper.has_encoded = False  # PyTorch has given all state the parameters' dtypes
            self._step_options.update(options)
            self._stepper.set_storage(self, keeper.storage._replace(**options))
            keeper.load(self, loaded[-1])

        with seen_from_host(self, has_values=True):  # state goes where they are
            if not (keeper.is_active or options):
                return self.original.load_state_dict(optimizer, *args, **kwargs)
            with (
                optimizer.register_load_state_dict_pre_hook(lambda _, checkpoint: loaded.append(checkpoint)),
                optimizer.register_load_state_dict_post_hook(after_loading),
                casting_silently(),
            ):
                return self.original.load_state_dict(optimizer, *args, **kwargs)

    def _has_options(self) -> bool:
        return any(self._step_options[name] != usual for name, usual in AS_ADOPTED.items())

    def _pickled(self) -> Any:
        state = self.__getstate__()
        return (
            {key: x for key, x in state.items() if key not in (*OUR_ATTRIBUTES, "step")}
            if type(state) is dict
            else state
        )

    def _rebuilt_from(self) -> tuple[Any, ...]:
        kept = {name: getattr(self._stepper.keeper, name) for name in ("asked", "counters", "dtypes", "has_encoded")}
        return self.original, vars(type(self))["_shown"], dict(self._step_options), kept

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._has_options():
            return _blank, self._rebuilt_from(), self._pickled()
        # So that it loads without fusestep.
        return copyreg._reconstructor, (self.original, object, None), self._pickled()  # type: ignore[attr-defined] # noqa: SLF001

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = _blank(*copy.deepcopy(self._rebuilt_from(), memo))
        twin.__setstate__(copy.deepcopy(self._pickled(), memo))
        return twin


def adopt(optimizer: Optimizer, options: Mapping[str, Any], *, in_disguise: bool = False) -> None:
    """Makes an optimizer `Recorded`, in place, or changes the step options of one that is.

    It raises ValueError for an option that cannot be honoured, and then changes nothing. `in_disguise` is for code that
    does not know of fusestep: the options do not become attributes, and one that cannot be honoured gives a warning.
    """
    check_options(options)
    adopted: Any = optimizer
    attributes, kind, is_new = vars(optimizer), type(optimizer), not isinstance(optimizer, Recorded)
    original: Any = kind if is_new else adopted.original
    chosen: dict[str, Any] = (AS_ADOPTED if is_new else adopted._step_options) | without_auto_bits(options)
    stepper, storage = Stepper() if is_new else adopted._stepper, Storage(chosen["precision"], chosen["state_bits"])
    if not in_disguise:
        if chosen["lazy"]:
            raise ValueError(f"lazy=True needs one of fusestep's own rules, but {original.__name__} has its own step")
        checked_storages([{"params": group["params"]} for group in optimizer.param_groups], chosen)
    if chosen["offload"] and (reason := offload_refusal(optimizer)):
        if not in_disguise:
            raise ValueError(reason)
        warnings.warn(reason, stacklevel=2)
        chosen["offload"] = False
    # The class may use these names for something else.
    shown = (
        () if in_disguise else tuple(name for name in AS_ADOPTED if not (name in attributes or hasattr(original, name)))
    )

    if is_new or not in_disguise:
        optimizer.__class__ = _recorded_class(original, shown)
    if is_new:
        attributes.update(_stepper=stepper, _step_options=dict(AS_ADOPTED), _step_result=NO_RESULT)
    if storage != Storage() and storage != stepper.keeper.storage and not in_disguise:
        try:
            stepper.check_storage(optimizer, storage)
        except BaseException:
            optimizer.__class__ = kind
            for name in OUR_ATTRIBUTES if is_new else ():
                del attributes[name]
            raise
    if chosen["offload"] != adopted._step_options["offload"]:
        move_all_state(optimizer.param_groups, optimizer.state, stepper.twins, chosen["offload"])
    stepper.set_storage(optimizer, storage)
    stepper.keeper.asked = stepper.keeper.asked - options.keys() | asked_in(options)
    attributes["_step_options"].update(chosen)
    if is_new:
        renew_step_wrapper(optimizer)


def release(optimizer: Any) -> dict[str, Any]:
    """Gives an optimizer its own class back, and returns the step options that it had."""
    optimizer._stepper.set_storage(optimizer, Storage())
    options: dict[str, Any] = optimizer._step_options
    optimizer.__class__ = optimizer.original
    for name in OUR_ATTRIBUTES:
        del vars(optimizer)[name]
    renew_step_wrapper(optimizer)
    return options


def on_giving_up(optimizer: Recorded, listener: Callable[[Any, str], None]) -> None:
    """Has `listener(optimizer, reason)` called when several steps in a row could not be recorded."""
    optimizer._stepper.on_giving_up = listener


def reason_of(optimizer: Recorded) -> str | None:
    """Returns why the last step was the class's own, or None if kernels took it."""
    return optimizer._stepper.reason


def foresee(optimizer: Recorded) -> str | None:
    """Returns why the next steps would be the class's own, or None. Some reasons show only once there are gradients."""
    return optimizer._stepper.foresee(optimizer)


class _StorageOption(Option[Any]):
    def __set__(self, instance: Any, value: Any) -> None:
        adopt(instance, {self.name: value})


_RESULTS = {
    "_step_supports_amp_scaling": ScalerStepListener(await_step),
    "grad_norm": Computed(lambda optimizer: optimizer._step_result.grad_norm()),
    "step_skipped": Computed(lambda optimizer: optimizer._step_result.skipped()),
}


@cache
def _recorded_class(original: Any, shown: tuple[str, ...]) -> Any:
    members: dict[str, Any] = {name: _StorageOption() if name in _STORED else Option() for name in shown}
    members |= {name: result for name, result in _RESULTS.items() if not hasattr(original, name)}
    members |= {
        mode: modes.switch(original, mode) for mode in ("train", "eval") if isfunction(getattr(original, mode, None))
    }
    # An object can change only to a class whose first base is laid out as its own, so the methods cannot be inherited.
    members |= {name: method for name, method in vars(Recorded).items() if callable(method)}
    return lookalike(original, (original, Recorded), members | {"_shown": shown})


def _blank(original: Any, shown: tuple[str, ...], options: dict[str, Any], kept: dict[str, Any]) -> Any:
    """Pickles call this by name, so it must stay in this module."""
    optimizer, stepper = object.__new__(_recorded_class(original, shown)), Stepper()
    stepper.set_storage(optimizer, Storage(options["precision"], options["state_bits"]))
    vars(stepper.keeper).update(kept)
    vars(optimizer).update(_stepper=stepper, _step_options=options, _step_result=NO_RESULT)
    return optimizer
