"""Builds the class that a config's section names with `type`, from its `params`."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from shardline._config.arguments import reader_of
from shardline._config.keys import EIGHT_BITS, EIGHT_BITS_HINT, unfilled, unknown_key
from shardline._config.value_types import checked, shown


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
    if section == "optimizer" and EIGHT_BITS.search(name):
        hint = f"{EIGHT_BITS_HINT}, with the type Adam, AdamW, Lion or SGD"
    raise ValueError(
        f"config key '{section}.type' must be one of {', '.join(classes)}, "
        f"not {shown(name)}; {hint}"
    )


def build(
    section: str, kind: type, first: Any, settings: dict[str, Any], auto: Iterable[str]
) -> Any:
    """`auto` has the paths that were "auto". They get their defaults, unless they set the rate."""
    arguments = {
        f"{section}.params.{argument.name}": argument
        for argument in list(inspect.signature(kind).parameters.values())[1:]
    }
    for path in auto:
        if path.startswith(f"{section}.") and _sets_rate(path):
            raise unfilled(path)
    values = {}
    for name, value in settings.items():
        if (path := f"{section}.params.{name}") not in arguments:
            raise ValueError(f"{unknown_key(path, arguments)} ({kind.__name__} does not take it)")
        values[name] = checked(f"config key {path!r}", reader_of(kind, arguments[path]), value)
    for path, argument in arguments.items():
        if argument.default is argument.empty and argument.name not in settings:
            raise ValueError(f"config key {path!r} is missing, and {kind.__name__} needs it")
    try:
        return kind(first, **values)
    except (
        ArithmeticError,
        AssertionError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"config key '{section}.params' does not fit: {error}") from None


def _sets_rate(path: str) -> bool:
    """A Trainer, too, would start the warm-up from its default."""
    scheduled = path.startswith("scheduler.") and path != "scheduler.params.warmup_min_lr"
    return scheduled or path == "optimizer.params.lr"
