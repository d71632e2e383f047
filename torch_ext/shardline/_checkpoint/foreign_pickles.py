"""Reads other programs' pickles without running the code that they name."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch


class Inert:
    """Takes the place of every class and function that a pickle names and that is not trusted."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __new__(cls, *arguments: Any) -> "Inert":
        return super().__new__(cls)


def load_archive(file: Path | IO[bytes], what: str) -> Any:
    """Reads what `torch.save` wrote. A path's tensors are mapped. A fault is a ValueError."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stubs = [(type(name, (Inert,), {}), name) for name in names]
        if not (mapped := isinstance(file, Path)):
            file.seek(0)
        with torch.serialization.safe_globals(list(stubs)):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError) as error:
        # torch wraps its unpickler's error in advice on options that the user does not have here.
        wrapped = isinstance(error.__context__, pickle.UnpicklingError)
        reason = error.__context__ if wrapped else error
        raise ValueError(f"cannot read {what!r}: {reason}") from None


def load_pickle(path: Path, trusted: Mapping[str, Any]) -> Any:
    """Reads what `pickle.dump` wrote. `trusted` has what may be called, by its dotted name."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return trusted.get(f"{module}.{name}") or type(name, (Inert,), {})

    with path.open("rb") as file:
        try:
            return Unpickler(file).load()
        except Exception as error:  # Damaged bytes can make pickle raise anything.
            raise ValueError(f"cannot read {path.name!r}: {error!r}") from None
