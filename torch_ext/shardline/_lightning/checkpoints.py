"""Lightning's checkpoints.

A full one is a directory in our format, with the rest of Lightning's dict in rank 0's client state.
So it is whole or absent. One of weights only is an ordinary file of Lightning's.
"""

import collections
import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline._checkpoint.export import export_live, write_saved
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._checkpoint.saved_model import SavedModel
from shardline._checkpoint.weights_file import replacing, state_dict_of
from shardline._plain.checkpoints import loop_of, save_checkpoint
from shardline._util.fail_together import fail_together
from shardline._util.paths import local_path

# It stands in Lightning's list of optimizers' states for the one that the engine holds.
SHARDED = "sharded"
_KEY, _WEIGHTS, _DROPPED = "lightning", "state_dict", "shardline_dropped"
_ARCHIVE = "pytorch_model.bin"
# As `CheckTag` in zero/checkpoint/. Any other name, such as the tuner's, gets a directory inside.
_TAG = re.compile(rb"(?![. ]|latest$).{1,200}(?<! )")
_LABEL = "Lightning's save_checkpoint"

_Path = str | os.PathLike[str]


class LazyWeights(collections.UserDict[str, Any]):
    """A checkpoint's `state_dict`, which is made only if one of the user's hooks looks at it."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._make = make
        self._made: dict[str, Any] = {}

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        weights = self._make()
        self._made = dict(weights)
        return weights

    @property
    def untouched(self) -> bool:
        return "data" not in vars(self)

    def changes(self, weights: Any) -> tuple[dict[str, Any], list[str]]:
        """The entries of `weights` that are not these as they were made, and the names it lacks."""
        if weights is self and self.untouched:
            return {}, []
        made = self._made  # Empty if a hook has replaced them unseen.
        changed = {k: v for k, v in weights.items() if k not in made or v is not made[k]}
        return changed, [name for name in made or self.data if name not in weights]

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return self.data | other

    def __ror__(self, other: Any) -> Any:
        return other | self.data


def save(model: nn.Module, checkpoint: dict[str, Any], own: LazyWeights, path: Path) -> None:
    """Collective. `own` is what `checkpoint` had for the weights before the hooks ran."""
    session = loop_of(model).session
    native, first = session.runtime.native, session.runtime.rank == 0
    with fail_together(native, _LABEL):
        changed, dropped = own.changes(checkpoint.get(_WEIGHTS, {}))
        # On every rank, since a hook may have added a sharded tensor, and saving that gathers it.
        torch.save(checkpoint | {_WEIGHTS: changed, _DROPPED: dropped}, rest := io.BytesIO())
    with contextlib.ExitStack() as stack:
        is_full = "optimizer_states" in checkpoint
        with fail_together(native, _LABEL):
            if first:
                stack.enter_context(_making_way(path, for_directory=is_full))
                scratch = None if is_full else stack.enter_context(_scratch_beside(path))
        if is_full:
            client_state = {_KEY: rest.getvalue()} if first else {}
            if _TAG.fullmatch(os.fsencode(path.name)):
                save_checkpoint(model, path.parent, path.name, client_state, save_latest=False)
            else:
                save_checkpoint(model, path, "checkpoint", client_state)
            return
        export_live(session, scratch if first else path.parent, _ARCHIVE, False)
        with fail_together(native, _LABEL):
            if first and scratch:
                _write_file(_unpack(rest.getvalue(), False), scratch / _ARCHIVE, path)


@contextlib.contextmanager
def _making_way(path: Path, for_directory: bool) -> Iterator[None]:
    """A file cannot replace a directory, nor the reverse, and a save must not follow a link."""
    if path.is_dir() and not path.is_symlink():
        if for_directory:
            yield
            return
        try:
            OpenCheckpoint.open(path)
        except RuntimeError:
            raise ValueError(
                f"{str(path)!r} is a directory, and no checkpoint to replace"
            ) from None
    elif not for_directory or not os.path.lexists(path):
        yield
        return
    aside = path.rename(path.with_name(f".{path.name}.old"))
    try:
        yield
    except BaseException:
        remove(path)
        aside.rename(path)
        raise
    remove(aside)


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as name:
        yield Path(name)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _unpack(data: bytes, weights_only: bool | None) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only))


def _write_file(rest: dict[str, Any], archive: Path, path: Path) -> None:
    """The weights are mapped from `archive`, so they need not fit in memory."""
    weights = torch.load(archive, map_location="cpu", weights_only=True, mmap=True)
    for name in rest.pop(_DROPPED):
        weights.pop(name, None)
    weights.update(rest[_WEIGHTS])
    with replacing(path) as file:
        torch.save(rest | {_WEIGHTS: weights}, file)


def _open(path: Path, weights_only: bool | None) -> tuple[SavedModel, dict[str, Any]]:
    checkpoint = OpenCheckpoint.open(path)
    own = checkpoint.of_rank(0)
    if (data := own.get("client_state", {}).get(_KEY)) is None:
        raise ValueError(
            f"{str(path)!r} was not saved by Lightning. Take its weights with "
            "`shardline checkpoint export`"
        )
    return SavedModel(checkpoint, own), _unpack(data, weights_only)


def read_directory(path: Path, weights_only: bool | None) -> tuple[Path, dict[str, Any]]:
    """The tag's directory, and Lightning's dict. Its weights are lazy unless a hook edited them."""
    saved, rest = _open(path, weights_only)
    changed, dropped = rest[_WEIGHTS], set(rest.pop(_DROPPED))

    def read(name: str, array: str | None) -> Any:
        if name in changed or array is None:
            return changed.get(name, saved.others.get(name))
        return saved.checkpoint.whole(array, saved.checkpoint.weights[array].dtype)

    def make() -> dict[str, Any]:
        entries = ((name, array) for name, array in saved.entries.items() if name not in dropped)
        weights = {name: read(name, array) for name, array in entries} | changed
        return state_dict_of(weights, saved.metadata or {})

    weights = make() if changed or dropped else LazyWeights(make)
    return Path(saved.checkpoint.path), rest | {_WEIGHTS: weights}


def is_archive(path: _Path) -> bool:
    return os.path.isfile(path) and zipfile.is_zipfile(path)


def consolidate_checkpoint(path: _Path, output: _Path, weights_only: bool | None = None) -> Path:
    """Writes a checkpoint's directory as one file for `load_from_checkpoint`, and returns that.

    One process calls it. The file has no state of the optimizers or schedulers, and needs no
    Shardline. `weights_only` is `torch.load`'s, for the hyperparameters and the like.
    """
    source, file = local_path(path, "`path`"), local_path(output, "`output`")
    if file.is_dir():
        raise ValueError(f"`output` must be a file, and {str(file)!r} is a directory")
    saved, rest = _open(source, weights_only)
    for key in ("optimizer_states", "lr_schedulers"):
        rest.pop(key, None)
    with _scratch_beside(file) as scratch:
        write_saved(saved.checkpoint, saved.contents(None), scratch / _ARCHIVE)
        _write_file(rest, scratch / _ARCHIVE, file)
    return file
