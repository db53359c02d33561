"""The constructor of an optimizer that is declared by its rule alone."""

from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any

from fusestep._runtime.request import EXTRAS
from fusestep._runtime.rule import Rule

PATH_OPTIONS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


def signature_of(rule: Rule) -> Signature:
    """`params`, the rule's hyperparameters, then the choice of path and the extras."""
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    for option in rule.options:
        last = parameters[-1]
        is_out_of_order = option.default is Parameter.empty and last.default is not Parameter.empty
        is_keyword = option.is_flag or is_out_of_order or last.kind is Parameter.KEYWORD_ONLY
        kind = Parameter.KEYWORD_ONLY if is_keyword else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(option.name, kind, default=option.default))
    common = {**PATH_OPTIONS, **EXTRAS}
    return Signature(parameters + [Parameter(name, Parameter.KEYWORD_ONLY, default=common[name]) for name in common])


def arguments_of(rule: Rule, title: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by name. Hyperparameters may also come as PyTorch's `defaults`, which may hold other keys too."""
    signature, defaults = signature_of(rule), {}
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


def showing(signature: Signature, constructor: Callable[..., None]) -> Callable[..., None]:
    """The same constructor, for code that inspects one to see whether it takes `fused`, say."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        constructor(self, *args, **kwargs)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__
