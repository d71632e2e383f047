"""`zero.load_safetensors`: rank 0 reads one tensor at a time, and all ranks store it."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from shardline._job.agreement import agree
from shardline._job.rendezvous import Rendezvous
from shardline._params.gathered import handle_of
from shardline._params.handle import BaseHandle, ParamHandle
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


def load_safetensors(
    model: nn.Module, path: str | os.PathLike[str], strict: bool
) -> IncompatibleKeys:
    """What `zero.load_safetensors` does, and documents."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    # Any handle's connection reaches all ranks. A model without one is this process's alone.
    handle = next(filter(None, map(handle_of, model.parameters())), None)
    if handle is None:
        targets = _targets(model)
        sources, keys = _plan(model, targets, local_path(path), strict)
        for name, location in sources.items():
            _write(targets[name], location, _read(name, location))
        return keys

    rendezvous = handle.connection.rendezvous.again("load_safetensors")
    timeout_s, plan = handle.connection.native.timeout(), None
    try:
        targets = _targets(model)
        if rendezvous.rank == 0:
            sources, keys = _plan(model, targets, local_path(path), strict)
            plan = {name: dataclasses.astuple(at) for name, at in sources.items()}, keys
    except Exception as error:
        agree(rendezvous, error, timeout_s)
        raise
    facts = {repr(name): f"{list(t.shape)} {t.dtype}" for name, t in targets.items()}
    agree(rendezvous, facts, timeout_s)
    locations, key_lists = rendezvous.exchange("plan", plan, timeout_s)[0]
    for name, fields in locations.items():
        location = TensorLocation(*fields)
        _write(targets[name], location, _fetch(handle, rendezvous, name, location))
    return_freed_memory(handle.device)
    return IncompatibleKeys(*key_lists)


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


def _write(target: torch.Tensor, location: TensorLocation, raw: torch.Tensor) -> None:
    value = raw.view(DTYPES[location.dtype]).view(location.shape)
    handle = handle_of(target)
    if isinstance(handle, ParamHandle) and handle.dtype != torch.float32 and handle.owner():
        # Or a master weight that rounds to the new value would stay.
        safe_set_full_fp32_param(target, value.to(handle.dtype))
        return
    target.detach().copy_(value)
    if handle is not None:
        handle.commit_writes()


def _targets(model: nn.Module) -> dict[str, torch.Tensor]:
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    state = model.state_dict(keep_vars=True)
    targets = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    for name, tensor in targets.items():
        if id(tensor) not in own:
            raise ValueError(f"{name!r} is no parameter or buffer; use load_state_dict for it")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name!r} is lazy or on the meta device; build it inside zero.Init")
    return targets


def _plan(model: nn.Module, targets: dict[str, torch.Tensor], path: Path, strict: bool) -> _Plan:
    found: dict[str, TensorLocation] = {}
    unexpected = []
    tensors = list_tensors(path)
    unsaved = {name for name, _ in model.named_buffers(remove_duplicate=False)} - targets.keys()
    for key, location in tensors.items():
        names = _spellings(model, key, tensors)
        if name := next((name for name in names if name in targets), None):
            found[name] = location
        elif unsaved.isdisjoint(names) and not _is_ignored(model, "unexpected", key):
            unexpected.append(key)
    # Of a tied weight's names the last wins, as in load_state_dict.
    names_by_id = {id(tensor): name for name, tensor in targets.items() if name in found}
    missing = [
        name
        for name, tensor in targets.items()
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
    if strict:
        problems += _listed("missing", map(repr, missing))
        problems += _listed("unexpected", map(repr, unexpected))
    if problems:
        raise ValueError("\n  ".join([f"{str(path)!r} does not fit the model:", *problems]))
    order = sorted(
        (name for name in names_by_id.values() if found[name].nbytes), key=found.__getitem__
    )
    return {name: found[name] for name in order}, IncompatibleKeys(missing, unexpected)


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
