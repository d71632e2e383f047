"""`zero.load_safetensors`: rank 0 reads one tensor at a time, and all ranks store it."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from shardline._checkpoint.deferred import Recipe
from shardline._checkpoint.model_state import plain_name
from shardline._checkpoint.module_loading import (
    Loading,
    is_usual,
    loads_itself,
    takes_extra_state,
    usual_targets,
)
from shardline._job.agreement import agree
from shardline._job.rendezvous import Rendezvous
from shardline._params.base_handle import BaseHandle
from shardline._params.gathered import handle_of
from shardline._params.handle import ParamHandle
from shardline._params.parts import region_of
from shardline._params.tensors import local_of
from shardline._session.full_values import safe_set_full_fp32_param
from shardline._util.freed_memory import return_freed_memory
from shardline._util.paths import local_path
from shardline._util.safetensors import DTYPES, TensorLocation, list_tensors, read_into

_NAMES_IN_AN_ERROR = 10


class IncompatibleKeys(NamedTuple):
    """As `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


# The locations go by the model's names, in the files' order.
_Plan = tuple[dict[str, TensorLocation], IncompatibleKeys]
_Read = Callable[[str, TensorLocation], torch.Tensor]


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], strict: bool
) -> IncompatibleKeys:
    """What `zero.load_safetensors` does, and documents."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    # Each part of the mesh loads by itself. A model without a handle is this process's alone.
    handle = next(filter(None, map(handle_of, model.parameters())), None)
    own_loaders = _own_loaders(model)
    if handle is None:
        targets = _targets(model)
        sources, keys = _plan(model, targets, local_path(path), strict, own_loaders)
        read: _Read = _read
    else:
        part = handle.connection.rendezvous.among(handle.mesh.data_job_ranks)
        rendezvous = part.again("load_safetensors")
        timeout_s, plan = handle.connection.native.timeout(), None
        try:
            targets = _targets(model)
            if rendezvous.rank == 0:
                sources, keys = _plan(model, targets, local_path(path), strict, own_loaders)
                plan = {name: dataclasses.astuple(at) for name, at in sources.items()}, keys
        except Exception as error:
            agree(rendezvous, error, timeout_s)
            raise
        facts = {repr(name): f"{list(t.shape)} {t.dtype}" for name, t in targets.items()}
        agree(rendezvous, facts, timeout_s)
        locations, key_lists = rendezvous.exchange("plan", plan, timeout_s)[0]
        sources = {name: TensorLocation(*fields) for name, fields in locations.items()}
        keys, read = IncompatibleKeys(*key_lists), functools.partial(_fetch, handle, rendezvous)

    if own_loaders:
        keys = _load_through_modules(model, sources, read, strict)
        _refuse_problems(local_path(path), [], keys, strict)
    else:
        for name, location in sources.items():
            _write(targets[name], location, read(name, location))
    if handle is not None:
        return_freed_memory(handle.device)
    return keys


def _own_loaders(model: nn.Module) -> set[str]:
    """Batch norm's own loading only supplies a counter that old files lack, and is left out."""
    modules = {plain_name(name): m for name, m in model.named_modules(remove_duplicate=False)}
    norm = nn.modules.batchnorm._NormBase._load_from_state_dict
    return {name for name, module in modules.items() if takes_extra_state(module)} | {
        name
        for name in loads_itself(model)
        if type(modules[name])._load_from_state_dict is not norm
        or modules[name]._load_state_dict_pre_hooks
        or modules[name]._load_state_dict_post_hooks
    }


def _load_through_modules(
    model: nn.Module, sources: dict[str, TensorLocation], read: _Read, strict: bool
) -> IncompatibleKeys:
    def recipe(name: str, at: TensorLocation) -> Recipe:
        like = torch.empty(at.shape, dtype=DTYPES[at.dtype], device="meta")
        return Recipe(lambda: _shaped(read(name, at), at), like, torch.device("cpu"))

    params = dict(model.named_parameters(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    given = {id(param) for name, param in params.items() if name in sources}

    def significant(missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        missing = [name for name in missing if name in sources or id(params.get(name)) not in given]
        unexpected = [name for name in unexpected if name not in buffers]
        return (
            [name for name in missing if not _is_ignored(model, "missing", name)],
            [name for name in unexpected if not _is_ignored(model, "unexpected", name)],
        )

    entries = {name: recipe(name, location) for name, location in sources.items()}
    wrong = Loading(model, {}, ()).load_state_dict(entries, {}, strict, significant)
    return IncompatibleKeys(*(wrong or ([], [])))


def _common_spelling(
    model: nn.Module, keys: Collection[str], names: Collection[str]
) -> Callable[[str], str]:
    """As `_spellings`. A key that a module is going to rename is spelled as the others are."""
    if not getattr(model, "base_model_prefix", None):
        return str
    prefix = f"{model.base_model_prefix}."
    ways: list[Callable[[str], str]] = [str, prefix.__add__, lambda key: key.removeprefix(prefix)]
    best = max(ways, key=lambda way: sum(way(key) in names for key in keys))
    return lambda key: next((n for n in _spellings(model, key, keys) if n in names), best(key))


def _fetch(
    handle: BaseHandle, rendezvous: Rendezvous, name: str, location: TensorLocation
) -> torch.Tensor:
    """Collective. The last byte that travels says whether rank 0 could read the others."""
    raw, problem = _room_for(location, 1), None
    try:
        if rendezvous.rank == 0:
            read_into(location, raw)
    except ValueError as error:
        problem = str(error)
    raw[-1] = problem is not None
    raw = raw.to(handle.device)
    handle.broadcast(raw, 0, f"the stored value of {name!r}")
    if raw[-1]:
        problem = rendezvous.exchange("problem", problem, handle.connection.native.timeout())[0]
        rendezvous.leave()
        raise _partly_loaded(name, problem)
    return raw[:-1]


def _read(name: str, location: TensorLocation) -> torch.Tensor:
    raw = _room_for(location, 0)
    try:
        read_into(location, raw)
    except ValueError as error:
        raise _partly_loaded(name, error) from None
    return raw


def _room_for(location: TensorLocation, extra: int) -> torch.Tensor:
    return torch.empty(location.nbytes + extra, dtype=torch.uint8, device="cpu")


def _partly_loaded(name: str, problem: object) -> RuntimeError:
    return RuntimeError(f"{problem}. The model is loaded only in part, up to {name!r}")


def _shaped(raw: torch.Tensor, location: TensorLocation) -> torch.Tensor:
    return raw.view(DTYPES[location.dtype]).view(location.shape)


def _write(target: torch.Tensor, location: TensorLocation, raw: torch.Tensor) -> None:
    value = _shaped(raw, location)
    handle = handle_of(target)
    if isinstance(handle, ParamHandle) and handle.dtype != torch.float32 and handle.owner():
        # Or a master weight that rounds to the new value would stay.
        safe_set_full_fp32_param(target, value.to(handle.dtype))
        return
    region = region_of(target)
    local_of(target).detach().copy_(region.cut(value) if region else value)
    if handle is not None:
        handle.commit_writes()


def _targets(model: nn.Module) -> dict[str, torch.Tensor]:
    targets = usual_targets(model)
    for name, tensor in targets.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name!r} is lazy or on the meta device; build it inside zero.Init")
    return targets


def _plan(
    model: nn.Module, targets: dict[str, torch.Tensor], path: Path, strict: bool, loaders: set[str]
) -> _Plan:
    """The modules in `loaders` judge their own entries, and with any of them all are needed."""
    tensors = list_tensors(path)
    unsaved = {name for name, _ in model.named_buffers(remove_duplicate=False)} - targets.keys()
    spelled = _common_spelling(model, tensors, targets.keys() | unsaved)
    entries = {spelled(key): location for key, location in tensors.items()}
    usual = {name: target for name, target in targets.items() if is_usual(name, loaders)}
    found = {name: location for name, location in entries.items() if name in usual}
    unexpected = [
        key
        for key in tensors
        if (name := spelled(key)) not in targets and name not in unsaved and is_usual(name, loaders)
        if not _is_ignored(model, "unexpected", key)
    ]
    # Of a tied weight's names the last wins, as in load_state_dict.
    names_by_id = {id(tensor): name for name, tensor in targets.items() if name in entries}
    missing = [
        name
        for name, tensor in usual.items()
        if id(tensor) not in names_by_id and not _is_ignored(model, "missing", name)
    ]

    problems = _listed(
        "other shapes",
        [
            f"{name!r} is {location.shape} there and {list(targets[name].shape)} in the model"
            for name, location in found.items()
            if location.shape != list(targets[name].shape)
        ],
    )
    keys = IncompatibleKeys(missing, unexpected)
    _refuse_problems(path, problems, keys, strict)
    if loaders:
        return entries, keys
    order = sorted(
        (name for name in names_by_id.values() if found[name].nbytes), key=found.__getitem__
    )
    return {name: found[name] for name in order}, keys


def _refuse_problems(path: Path, problems: list[str], keys: IncompatibleKeys, strict: bool) -> None:
    if strict:
        problems += _listed("missing", map(repr, keys.missing_keys))
        problems += _listed("unexpected", map(repr, keys.unexpected_keys))
    if problems:
        raise ValueError("\n  ".join([f"{str(path)!r} does not fit the model:", *problems]))


def _spellings(model: nn.Module, key: str, keys: Collection[str]) -> list[str]:
    """What the model may call the files' `key`, unless the files have that name too."""
    if not (prefix := getattr(model, "base_model_prefix", None)):
        return [key]
    others = (f"{prefix}.{key}", key.removeprefix(f"{prefix}."))
    return [key, *(name for name in others if name not in keys)]


def _is_ignored(model: nn.Module, kind: str, name: str) -> bool:
    """Models of transformers list what their old checkpoints have or lack."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def _listed(title: str, items: Iterable[str]) -> list[str]:
    shown = list(items)
    if (more := len(shown) - _NAMES_IN_AN_ERROR) > 0:
        shown[_NAMES_IN_AN_ERROR:] = [f"and {more} more"]
    return [f"{title}: {', '.join(shown)}"] if shown else []
