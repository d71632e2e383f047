"""Builds the class that a config's section names with `type`, from its `params`."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from shardline._config.keys import unknown_key


def classes_of(module: ModuleType, base: type) -> dict[str, type]:
    found = vars(module).items()
    return {
        name: kind
        for name, kind in found
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base and name[0] != "_"
    }


def find_class(section: str, name: str, classes: Mapping[str, type], remedy: str) -> type:
    """In any letter case."""
    names = {known.lower(): known for known in classes}
    if name.lower() in names:
        return classes[names[name.lower()]]
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.8)
    hint = f"did you mean {names[close[0]]!r}?" if close else remedy
    raise ValueError(
        f"config key '{section}.type' must be one of {', '.join(classes)}, not {name!r}; {hint}"
    )


def build(
    section: str, kind: type, first: Any, settings: dict[str, Any], auto: Iterable[str]
) -> Any:
    """`auto` has the paths that were "auto"."""
    arguments = {
        f"{section}.params.{argument.name}": argument
        for argument in list(inspect.signature(kind).parameters.values())[1:]
    }
    for name in settings:
        if (path := f"{section}.params.{name}") not in arguments:
            raise ValueError(f"{unknown_key(path, arguments)} ({kind.__name__} does not take it)")
    for path, argument in arguments.items():
        if argument.default is argument.empty and argument.name not in settings:
            state = '"auto", which only hf.Trainer fills in' if path in auto else "missing"
            raise ValueError(f"config key {path!r} is {state}, and {kind.__name__} needs it")
    try:
        return kind(first, **settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"config key '{section}.params' does not fit: {error}") from None
