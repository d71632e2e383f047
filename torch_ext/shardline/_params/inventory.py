"""Surveys a model without changing it: which tensors the engine takes, and in what dtype."""

import collections
import dataclasses
import gc
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from shardline._job.mesh import Mesh
from shardline._options import Options, Tier
from shardline._params.handle import Entry, find_handle
from shardline._params.init_store import shared_memory_error
from shardline._params.module_dtypes import packed_params, uncast_params
from shardline._params.module_references import released_references, scripted_params
from shardline._params.parts import Places
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_dense, is_distributed, local_of
from shardline._util.bridge import PARAM_DTYPES


@dataclasses.dataclass(frozen=True)
class Inventory:
    entries: list[Entry]
    # Buffers, and parameters that neither train nor are sharded.
    # They stay as they are, with rank 0's values.
    others: dict[str, torch.Tensor]
    # What must be the same on all ranks.
    facts: dict[str, str]
    # Where the parameters were.
    devices: set[torch.device]
    # The names of the `others` that differ between the data ranks, as an expert's do.
    unshared: set[str] = dataclasses.field(default_factory=set)


def survey(
    model: nn.Module, options: Options, mesh: Mesh, replaced: Collection[object] = ()
) -> Inventory:
    """Its parameters may belong to no session but those in `replaced`."""
    cast, ranks, places = options.param_dtype, mesh.data_ranks, Places(mesh)
    uncast, packed = uncast_params(model), packed_params(model)
    scripted = scripted_params(model)
    layers = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    recurrent = {id(param) for layer in layers for param in layer.parameters()}

    inventory = Inventory([], {}, {}, {param.device for param in model.parameters()})
    names: dict[int, str] = {}
    swapped: dict[str, nn.Parameter] = {}
    named = list(model.named_parameters(remove_duplicate=False))
    name_counts = collections.Counter(id(param) for _, param in named)
    for name, param in named:
        if names.setdefault(id(param), name) != name:
            inventory.facts[f"parameter {name!r}"] = f"tied to {names[id(param)]!r}"
            continue
        _check_tensor(f"parameter {name!r}", param)
        _check_unclaimed(name, param, replaced)
        is_wrapper = isinstance(param, ShardedTensor) or is_distributed(param)
        if is_wrapper or (options.stage == 3 and id(param) not in scripted):
            swapped[name] = param
        dtype = cast if cast and id(param) not in uncast else param.dtype
        opaque = dtype not in PARAM_DTYPES or id(param) in packed
        if opaque and param.requires_grad and param.numel() > 0:
            raise ValueError(f"parameter {name!r} is {dtype}; only fp32, bf16 and fp16 can train")
        kinds = name_counts[id(param)] > 1, id(param) in recurrent, id(param) in scripted
        place = places.of(f"parameter {name!r}", param)
        entry = Entry(name, param, dtype, *kinds, opaque, **place._asdict())
        # A checkpoint has a region's place only if the engine has its values.
        is_taken = not opaque or place.region or _is_worth_sharding(entry, options, ranks)
        if local_of(param).numel() > 0 and is_taken:
            inventory.entries.append(entry)
        else:
            inventory.others[name] = param
        role = "trainable" if param.requires_grad else "frozen"
        inventory.facts[f"parameter {name!r}"] = f"{_describe(param)}, {role}"
    for name, buffer in model.named_buffers():
        _check_tensor(f"buffer {name!r}", buffer)
        inventory.others[name] = buffer
        if is_distributed(buffer) and places.of(f"buffer {name!r}", buffer).pieces:
            inventory.unshared.add(name)
        inventory.facts[f"buffer {name!r}"] = _describe(buffer)
    with released_references(model):
        for name, param in swapped.items():
            _check_swappable(name, param)
    _check_no_overlap(inventory.entries)
    return inventory


def _is_worth_sharding(entry: Entry, options: Options, ranks: int) -> bool:
    """For a weight that the engine could do nothing else with."""
    copies = options.always_copies(ranks)
    shards = ranks > 1 or copies or options.offload_weights.tier is not Tier.DEVICE
    is_large = entry.stored[1] > options.persistence_threshold
    return options.stage == 3 and shards and is_large and not entry.param.is_quantized


def _describe(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} {getattr(tensor, 'placements', '')}".rstrip()


def _check_tensor(what: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{what} is lazy; run one forward pass before initialize")
    if tensor.device.type not in ("cpu", "cuda"):
        remedy = ". To save memory, build the model inside shardline.zero.Init()" * tensor.is_meta
        raise ValueError(
            f"{what} is on {tensor.device}; only the CPU and CUDA are supported{remedy}"
        )
    if tensor.layout != torch.strided:
        raise ValueError(f"{what} has the layout {tensor.layout}; only dense tensors are supported")


def _check_unclaimed(name: str, param: nn.Parameter, replaced: Collection[object]) -> None:
    local = local_of(param)
    if not isinstance(local, ShardedTensor) and hasattr(local, "__tensor_flatten__"):
        raise ValueError(f"parameter {name!r} is a {type(local).__name__}, which is not supported")

    def claimed() -> bool:
        handle = find_handle(id(param))
        return handle is not None and handle.owner() not in (None, *replaced)

    if _even_without_garbage(claimed):
        raise ValueError(
            f"parameter {name!r} belongs to another engine; destroy() that first. With shard(), "
            "make one call for the whole model"
        )


def _check_swappable(name: str, param: Any) -> None:
    """Sharding swaps the tensor inside the parameter, which would strand whatever points at it."""

    def referred_to() -> bool:
        # The node that accumulates its gradient does no harm, and swap_tensors allows it.
        edge = torch.autograd.graph.get_gradient_edge(param) if param.requires_grad else None
        return bool(param._use_count() > (1 if edge is None else 2))

    if param._use_count() > 1 and _even_without_garbage(referred_to):
        raise ValueError(
            f"cannot shard parameter {name!r} while a view of it or an autograd graph refers to "
            "it. Delete those, or call initialize before making them"
        )


def _even_without_garbage(condition: Callable[[], bool]) -> bool:
    if not condition():
        return False
    gc.collect()
    return condition()


def _check_no_overlap(entries: list[Entry]) -> None:
    """Two parameters over the same memory would silently come apart."""
    named = ((entry.name, local_of(entry.param)) for entry in entries)
    ranges = sorted((_start(local), local.nbytes, name) for name, local in named if is_dense(local))
    for ((space, start), size, name), (following, _, other) in itertools.pairwise(ranges):
        if following < (space, start + size):
            raise shared_memory_error(name, other)


def _start(tensor: torch.Tensor) -> tuple[int, int]:
    """An address space, and the address in it."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor._binding), int(tensor.storage_offset()) * tensor.itemsize
    return 0, tensor.data_ptr()
