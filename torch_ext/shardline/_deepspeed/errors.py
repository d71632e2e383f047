"""Errors for scripts that were written against DeepSpeed."""

import dis
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

_LACKS = 'If DeepSpeed has it, Shardline lacks it: see "Coming from DeepSpeed" in its manual'


# DeepSpeed checks these cases with `assert`, so its scripts catch AssertionError.
class ArgumentError(ValueError, AssertionError):
    """An argument does not fit."""


class OrderError(RuntimeError, AssertionError):
    """A call does not fit the engine's mode, or the calls before it."""


def lacks_attribute(owner: str, name: str) -> AttributeError:
    return AttributeError(f"Shardline's {owner} has no attribute {name!r}. {_LACKS}")


def missing_names_of(module: ModuleType) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module."""

    def __getattr__(name: str) -> NoReturn:
        raise lacks_name(module.__name__, name)

    return __getattr__


def lacks_name(module: str, name: str) -> AttributeError | ImportError:
    """For a module's `__getattr__`.

    `from module import name` would replace an AttributeError by Python's own message.
    """
    frame = sys._getframe(1).f_back
    importing = frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"
    if importing and f"{module}.{name}" not in sys.modules:
        return ImportError(f"cannot import name {name!r} from {module!r}. {_LACKS}", name=module)
    return AttributeError(f"module {module!r} has no attribute {name!r}. {_LACKS}")
