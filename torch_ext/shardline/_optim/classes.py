"""Decides which classes' objects an optimizer's state may hold as data."""

import collections
import functools
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Classes:
    """The classes whose objects count as an optimizer's own: its package's, and the program's.

    The program's are imported from the directory that the script or the optimizer is imported
    from, or from the working directory, unless packages have been installed there.
    """

    def __init__(self, optimizers: Iterable[object]) -> None:
        kinds = (kind for optimizer in optimizers for kind in type(optimizer).__mro__)
        self._packages = {*map(package_of, kinds), "__main__"} - _NEVER_OWN
        self._verdicts = dict.fromkeys(self._packages, True)

    def owns(self, kind: type) -> bool:
        if kind is types.SimpleNamespace:
            return True
        if (package := package_of(kind)) not in self._verdicts:
            is_near = package not in _NEVER_OWN and _directory_of(package) in self._directories
            self._verdicts[package] = is_near
        return self._verdicts[package]

    def find(self, name: str, base: type = object) -> Any:
        """A subclass of `base`, among those that the program has defined or imported."""
        kind = self._defined.get(name)
        if kind is None or not self.owns(kind):
            raise ValueError(f"the optimizer's state has a {name}, which is not one of its classes")
        if not issubclass(kind, base):
            raise ValueError(f"the optimizer's state has a {name}, which is no {base.__name__}")
        return kind

    @functools.cached_property
    def _directories(self) -> set[Path]:
        found = {*map(_directory_of, self._packages), Path().resolve()}
        return {path for path in found if path and not any(path.glob("*.dist-info"))}

    @functools.cached_property
    def _defined(self) -> dict[str, type]:
        found: dict[str, type] = {}
        seen, waiting = set[int](), collections.deque[type]([object])
        while waiting:
            if id(kind := waiting.popleft()) not in seen:
                seen.add(id(kind))
                found[name_of(kind)] = kind
                waiting += type.__subclasses__(kind)
        return found


_NEVER_OWN = {"torch", "shardline", *sys.stdlib_module_names} - {"__main__"}


def _directory_of(package: str) -> Path | None:
    """The entry of the import path in which a top-level package or module was found."""
    module = sys.modules.get(package)
    if folders := list(getattr(module, "__path__", ())):
        return Path(folders[0]).parent.resolve()
    if not (file := getattr(module, "__file__", None)):
        return None
    depth = getattr(getattr(module, "__spec__", None), "name", "").count(".")  # For `python -m`.
    parents = Path(file).absolute().parents
    return parents[min(depth, len(parents) - 1)].resolve()


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def name_of(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}.{kind.__qualname__}"
