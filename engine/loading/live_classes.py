"""Classes that are given as objects, and that no other process could import: those of a notebook or of a function."""

import sys
from functools import reduce

from torch import nn

from ..errors import UserError

# By name: the class that was given, and the one that stood under that name in its module at the time.
given: dict[str, tuple[type, object]] = {}


def name_of(kind: type) -> str:
    """`module:Class`, as in an import path. From now on the name means this class."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    if is_live(name) or not is_importable(kind):
        given[name] = kind, defined(name)
    else:
        given.pop(name, None)
    return name


def is_importable(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return getattr(module, "__spec__", None) is not None and getattr(module, kind.__qualname__, None) is kind


def is_live(name: str) -> bool:
    module, _, path = name.rpartition(":")
    return module == "__main__" or is_fileless(module) or ("." in path and not module.endswith(".py"))


def is_fileless(module: str) -> bool:
    return module in sys.modules and not getattr(sys.modules[module], "__file__", None)


def defined(name: str) -> object:
    module, _, path = name.rpartition(":")
    return reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))


def live_class(key: str, name: str) -> object | None:
    """What the name means in this process, or None if it is an ordinary import path."""
    if name in given:
        kind, defined_then = given[name]
        if defined(name) is defined_then:  # else its cell has run again since
            return kind
    if not is_live(name):
        return None
    if (found := defined(name) or newest_module_class(name)) is None:
        raise UserError(
            f"{key}: the class {name} was defined in a notebook, a script or a function, and this process does not "
            "have it. Define it as it was and call Onward from the same Python, or move it to a file and train again "
            f"with {key}=file.py:Class."
        )
    return found


def newest_module_class(name: str) -> type | None:
    """Methods and backbones are all modules, so one that a function defined is among their subclasses."""
    kinds: list[type] = [nn.Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return next((kind for kind in reversed(kinds) if f"{kind.__module__}:{kind.__qualname__}" == name), None)
