"""Recognises a framework's objects without importing it."""

import sys


def is_instance(value: object, *paths: str) -> bool:
    """Each path is a module's name, a dot and a class's."""
    for path in paths:
        module, _, name = path.rpartition(".")
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], name)):
            return True
    return False
