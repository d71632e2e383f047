"""The kinds of value that config keys take."""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardline._util.paths import expand

# A reader returns the value to use, or raises ValueError with what it expected.
Reader = Callable[[Any], Any]

MAX_SIZE = 2**62
MOST_CHARACTERS = 4096  # No path is longer.

_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n"), False),
}
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120

_DTYPES = {
    torch.float32: ("fp32", "float32", "float"),
    torch.bfloat16: ("bf16", "bfloat16", "bfp16"),
    torch.float16: ("fp16", "float16", "half"),
}


def checked(name: str, read: Reader, value: Any) -> Any:
    """`read(value)`, or a ValueError that starts with `name`."""
    try:
        if isinstance(value, str) and len(value) > MOST_CHARACTERS:
            raise ValueError(f"at most {MOST_CHARACTERS} characters long")
        return read(value)
    except ValueError as expected:
        raise ValueError(f"{name} must be {expected}, not {shown(value)}") from None


def shown(value: Any) -> str:
    """Its `repr`, cut to a length that suits a message."""
    try:
        return _SHORT.repr(value)
    except ValueError:
        return "a number with thousands of digits"


def unquoted(value: Any) -> Any:
    """The flag or the number that a string spells, as pydantic would read it, or else `value`."""
    if not isinstance(value, str) or len(value) > MOST_CHARACTERS:
        return value
    try:
        return _WORDS[value.lower()] if value.lower() in _WORDS else float(value)
    except ValueError:
        return value


def or_quoted(read: Reader) -> Reader:
    """Also takes a flag or a number in quotes."""

    def lenient(value: Any) -> Any:
        try:
            return read(value)
        except ValueError:
            return read(unquoted(value))

    return lenient


def flag(value: Any) -> bool:
    is_bool = type(value).__name__ in ("bool", "bool_")  # Python's or NumPy's.
    if not (is_bool or (_is_number(value) and value in (0, 1))):
        raise ValueError("true or false")
    return bool(value)


def _is_number(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and bool(-1e38 < value < 1e38)


def number(least: float = 0, below: float = math.inf, *, above: bool = False) -> Reader:
    def read(value: Any) -> float:
        if not _is_number(value) or not least <= value < below or (above and value == least):
            bound = "" if below == math.inf else f" and below {below}"
            start = f" {'above' if above else 'of at least'} {least}" * (least > -math.inf)
            raise ValueError(f"a number{start}{bound}")
        return float(value)

    return read


def whole(least: int, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int:
        if not _is_number(value) or value != int(value) or not least <= value <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(value)

    return read


def size(least: int = 0) -> Reader:
    """A count of elements. People compute these, so fractions are dropped."""
    return lambda value: min(int(number(least)(value)), MAX_SIZE)


def one_of(*names: str) -> Reader:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in map(str.lower, names):
            raise ValueError(f"one of {', '.join(names)}")
        return value.lower()

    return read


def stage(value: Any) -> int | str:
    try:
        return "auto" if value == "auto" else int(whole(0, 3)(value))
    except ValueError as expected:
        raise ValueError(f'{expected}, or "auto"') from None


def steps_or_auto(value: Any) -> int | str:
    try:
        return "auto" if value == "auto" else int(whole(1)(value))
    except ValueError as expected:
        raise ValueError(f'{expected}, or "auto"') from None


def shard_size(value: Any) -> int | str:
    try:
        return "host" if isinstance(value, str) and value.lower() == "host" else whole(1)(value)
    except ValueError as expected:
        raise ValueError(f'{expected}, or "host"') from None


def state_bits(value: Any) -> str:
    """People also write 8, "8-bit", "int8" and "fp32"."""
    spelt = str(value).lower() if isinstance(value, str) or _is_number(value) else ""
    match = re.fullmatch(r"(8|32)[-_ ]?(?:bits?)?|int(8)|(?:fp|float)(32)", spelt.strip())
    if not match:
        raise ValueError('"8bit" or "32bit"')
    return f"{''.join(match.groups(''))}bit"


def some_of(*names: str) -> Reader:
    def read(value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple) or any(name not in names for name in value):
            raise ValueError(f"a list of some of {', '.join(names)}")
        return tuple(name for name in names if name in value)

    return read


def betas(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("a list of two numbers")
    try:
        return number(0, 1)(value[0]), number(0, 1)(value[1])
    except ValueError as expected:
        raise ValueError(f"a list of two numbers, each {expected}") from None


def section(**members: Reader) -> Reader:
    """An object that nothing reads. It may hold more than `members`."""

    def read(value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("an object")
        for name, member in ({"enabled": flag} | members).items():
            try:
                if value.get(name) not in (None, "auto"):
                    or_quoted(member)(value[name])
            except ValueError as expected:
                raise ValueError(f"an object whose {name!r} is {expected}") from None
        return value

    return read


def directory(value: Any) -> str | None:
    if value is None:
        return None
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or not path.isprintable():
        raise ValueError("the path of a directory")
    try:
        return os.path.abspath(expand(path))
    except ValueError:
        raise ValueError("a directory's path, without a URL or an unknown user's home") from None


def byte_count(value: Any) -> int:
    pattern = r"(\d+(?:\.\d*)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?)b|b)?"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.strip().lower())):
        power = " kmgt".index(match[2] or " ")
        value = float(match[1]) * (1024 if match[3] else 1000) ** power
    if not _is_number(value) or value < 0:
        raise ValueError('a number of bytes, or a size such as "20GiB" or "500MB"')
    return min(int(value), MAX_SIZE)


def level(value: Any) -> str | int:
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise ValueError("the name or the number of a logging level")
    return value


def list_of_text(value: Any) -> list[str]:
    """One string counts as a list of one."""
    value = [value] if isinstance(value, str) else value
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError("a list of strings")
    return list(value)


def anything(value: Any) -> Any:
    return value


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a string")
    return str(value)


def dtype(*allowed: torch.dtype) -> Reader:
    def read(value: Any) -> torch.dtype:
        name = str(value).lower() if isinstance(value, str | torch.dtype) else ""
        for kind in allowed:
            if name.removeprefix("torch.") in _DTYPES[kind]:
                return kind
        raise ValueError(f"one of {', '.join(_DTYPES[kind][0] for kind in allowed)}")

    return read
