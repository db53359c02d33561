"""The constructor of an optimizer that is declared by its rule alone."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from inspect import signature as inspected
from typing import Any

from fusestep._compiler.frontend.rule import Rule
from fusestep._compiler.passes.precision import RESERVED_KEYS
from fusestep._native import Limit
from fusestep._runtime.options import DEFAULT_OPTIONS
from fusestep.optim._typing import StepOptions

_MAX_SLOTS, _MAX_SCALARS = 10, Limit.MAX_SCALARS - 8  # codecs and passes add some of their own

PATH_OPTIONS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


def check_declaration(rule: Rule) -> None:
    """Raises for a rule that uses a reserved name, or more state or hyperparameters than a kernel takes."""
    names = {hyperparameter.name for hyperparameter in rule.hyperparameters}
    if taken := RESERVED_KEYS & rule.slots.keys():
        raise ValueError(f"a state slot cannot be called {min(taken)}: `precision` uses that key")
    if reserved := {"self", "params", "defaults", *PATH_OPTIONS, *DEFAULT_OPTIONS} & names:
        raise ValueError(
            f"a hyperparameter cannot be called {min(reserved)}: every optimizer has an argument of that name"
        )
    if both := rule.group_slots.keys() & {"params", *PATH_OPTIONS, *names}:
        raise ValueError(f"state in the group cannot be called {min(both)}: the group has that key already")
    if len(rule.slots) > _MAX_SLOTS or len(rule.scalars) > _MAX_SCALARS:
        raise ValueError(f"a rule can have at most {_MAX_SLOTS} state slots and {_MAX_SCALARS} hyperparameters")


def signature_of(rule: Rule, options: Mapping[str, Any]) -> Signature:
    """Returns the signature: `params`, the rule's hyperparameters, then the choice of path and the step options."""
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    for option in rule.hyperparameters:
        last = parameters[-1]
        is_out_of_order = option.default is Parameter.empty and last.default is not Parameter.empty
        is_keyword = option.is_flag or is_out_of_order or last.kind is Parameter.KEYWORD_ONLY
        kind = Parameter.KEYWORD_ONLY if is_keyword else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(option.name, kind, default=option.default))
    common = {**PATH_OPTIONS, **DEFAULT_OPTIONS, **options}
    return Signature(parameters + [Parameter(name, Parameter.KEYWORD_ONLY, default=common[name]) for name in common])


def arguments_of(signature: Signature, title: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all arguments by name. Hyperparameters may also come as PyTorch's `defaults`, among other keys."""
    defaults = {}
    if len(args) == 2 and isinstance(args[1], Mapping):
        defaults, args = dict(args[1]), args[:1]
    defaults |= kwargs.pop("defaults", {})
    known = {name: defaults.pop(name) for name in signature.parameters if name in defaults}
    try:
        bound = signature.bind(None, *args, **known | kwargs)
    except TypeError as error:
        raise TypeError(f"{title}(): {error}") from None
    bound.apply_defaults()
    del bound.arguments["self"]
    return bound.arguments | defaults


def with_signature(signature: Signature, constructor: Callable[..., None]) -> Callable[..., None]:
    """Returns the constructor with a signature, for code that inspects one to see whether it takes `fused`, say."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__


def is_generated(constructor: Callable[..., None]) -> bool:
    """Returns whether `with_signature` made it, or it is a built-in optimizer's stub, whose defaults are `...`."""
    is_stub = constructor.__module__.startswith("fusestep.") and ... in (constructor.__defaults__ or ())
    return is_stub or constructor.__module__ == __name__


def spell_out_options(constructor: Any) -> None:
    """Lists each step option in the signature of a constructor that takes them as `**options`."""
    *parameters, last = inspected(constructor).parameters.values()
    if last.kind is Parameter.VAR_KEYWORD:
        for name, kind in StepOptions.__annotations__.items():
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=DEFAULT_OPTIONS[name], annotation=kind))
        constructor.__signature__ = Signature(parameters, return_annotation=None)


def with_defaults(cls: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all step options, given those that a constructor of `cls` got as `**options`."""
    if unknown := options.keys() - DEFAULT_OPTIONS.keys():
        raise TypeError(f"{cls.__name__}.__init__() got an unexpected keyword argument {min(unknown)!r}")
    return {**DEFAULT_OPTIONS, **options}


def counterpart_of(cls: Any) -> type | None:
    """Returns the optimizer of PyTorch's that one of fusestep's own rules was written to match."""
    if not (cls.__module__.startswith("fusestep.") and cls.update_rule.__module__ == cls.__module__):
        return None
    return next((base for base in cls.__bases__ if base.__module__.startswith("torch.optim")), None)
