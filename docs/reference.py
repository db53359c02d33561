"""Corrects what mkdocstrings reads from the source, which it does not import."""

import ast
from contextlib import suppress

import griffe


class AsUsersSeeIt(griffe.Extension):
    """Shows attributes as attributes and defaults as values, and hides the names of private types."""

    def __init__(self) -> None:
        self.constants: dict[str, str] = {}
        self.functions: list[griffe.Function] = []
        self.optimizers: list[griffe.Class] = []

    def on_module_instance(self, *, node: ast.Module, mod: griffe.Module, **_: object) -> None:
        for line in node.body:
            if isinstance(line, ast.Assign):
                with suppress(ValueError):  # only literals count
                    names, value = ast.unparse(line.targets[0]).strip("()").split(", "), ast.literal_eval(line.value)
                    for name, literal in zip(names, value if len(names) > 1 else [value], strict=True):
                        self.constants[f"{mod.path}.{name}"] = repr(literal)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        self.functions.append(func)

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        # Private ones would pass for dataclass fields. Inherited ones cannot be deleted here.
        for name in [name for name in cls.attributes if name.startswith("_") and name in cls.members]:
            cls.del_member(name)

        for function in list(cls.functions.values()):
            if any(str(decorator.value) == "Computed" for decorator in function.decorators):
                attribute = griffe.Attribute(function.name, docstring=function.docstring, annotation=function.returns)
                attribute.labels.add("attribute")
                cls.set_member(function.name, attribute)

        if "__init__" in cls.functions and cls.docstring and cls.path.startswith("fusestep.optim."):
            self.optimizers.append(cls)

        # A constructor that is made from the rule has only a stub, whose defaults are `...`.
        if {"__init__", "update_rule"} <= cls.functions.keys():
            for parameter in cls["__init__"].parameters:
                if parameter.default == "...":
                    parameter.default = cls["update_rule"].parameters[parameter.name].default

    def on_package(self, **_: object) -> None:
        for cls in self.optimizers:
            _describe_usual_arguments(cls, ast.literal_eval(self.constants["fusestep.optim._docstrings._USUAL"]))
        for function in self.functions:
            module = function.module
            for parameter in function.parameters:
                name = str(parameter.default)
                path = module.imports.get(name, f"{module.path}.{name}")
                parameter.default = self.constants.get(path, parameter.default)
                if isinstance(parameter.annotation, griffe.Expr) and _is_private(parameter.annotation):
                    parameter.annotation = None


def _describe_usual_arguments(cls: griffe.Class, usual: dict[str, str]) -> None:
    """Adds the lines that the package adds to an optimizer's docstring when it is imported."""
    before, heading, arguments = cls.docstring.value.partition("\nArgs:\n")
    if heading:
        missing = [name for name in usual if name in cls["__init__"].parameters and f"    {name}:" not in arguments]
        cls.docstring.value = before + heading + "".join(f"    {name}: {usual[name]}\n" for name in missing) + arguments


def _is_private(annotation: griffe.Expr) -> bool:
    return any("._" in getattr(part, "canonical_path", "") for part in annotation.iterate(flat=True))
