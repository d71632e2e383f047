"""One parameter's entry in the `state` of an optimizer that runs its own step.

Its tensors are arrays, of which each rank stores its piece. The rest is a document.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.open_checkpoint import (
    DTYPE_NAMES,
    OpenCheckpoint,
    Piece,
    as_array,
    is_array,
)
from shardline._optim.classes import name_of
from shardline._optim.managed import ManagedOptimizer
from shardline._optim.object_graph import Decoder, Encoder, Graph, belongs_on
from shardline._optim.parts import Part
from shardline._optim.state_stores import EngineStore, ShardStore
from shardline._optim.state_view import Entry
from shardline._params.handle import ParamHandle
from shardline._runtime.runtime import Runtime

DOCUMENT, TENSOR = "optimizer/", "optimizer_tensor/"
_VERSION_1_PIECE = "optimizer_piece/"


def give_pieces(
    managed: ManagedOptimizer,
    handles: dict[str, ParamHandle],
    entries: dict[ParamHandle, Entry],
    runtime: Runtime,
    take: Callable[[dict[str, Piece]], None],
) -> None:
    """What this rank stores, by key. Of the ranks that have the same, that is only one.

    State from the disk goes back there after each parameter, unless `take` keeps its tensors.
    """
    shares, store = runtime.native.shares(), managed.view and managed.view.store
    in_memory = store.in_memory if isinstance(store, ShardStore) else contextlib.nullcontext
    for name, handle in handles.items():
        if managed.update is None or not entries.get(handle):
            continue
        part, (place, _, is_first_copy) = managed.update.parts[handle], shares[handle.index]
        if managed.update.needs == "tensors" and not part.cut:
            stores = part.owner == runtime.rank and not handle.duplicate
        else:
            stores = is_first_copy and (part.cut or place == 0)
        if stores and part.count:
            with in_memory([handle]):
                take(_one_parameter(managed, name, handle, part, place * part.cut, entries[handle]))


def added_tensors(
    managed: ManagedOptimizer, handles: dict[str, ParamHandle], runtime: Runtime
) -> tuple[dict[int, Any], dict[str, Piece]]:
    """Collective. Those that the user has put into a fused update's entries for split weights.

    Returns the keys that stand for them in a graph, by their ids, and what this rank stores.
    """
    keys: dict[int, Any] = {}
    found: dict[str, Piece] = {}
    if managed.view is None or not isinstance(store := managed.view.store, EngineStore):
        return keys, found
    shares = runtime.native.shares()
    for name, handle in handles.items():
        place, _, is_first_copy = shares[handle.index]
        for key, value in store.extras.get(handle, {}).items() if handle.region else ():
            if is_array(value) and value.shape == handle.shape:
                keys[id(value)] = ["tensor", name, str(key), belongs_on(value, managed.device)]
                values = value.detach().clone()  # It is collective for one that is sharded.
                if is_first_copy and place == 0:
                    found[f"{TENSOR}{key}/{name}"] = Piece.of(values, handle.region)
    return keys, found


def require_data(encoder: Encoder) -> None:
    if encoder.kept:
        raise ValueError(
            f"cannot save the optimizer's state, which has a {name_of(type(encoder.kept[0]))}: "
            "loading it would run code. Use numbers, strings, tensors, containers and the "
            "optimizer's own classes"
        )


def _one_parameter(
    managed: ManagedOptimizer, name: str, handle: ParamHandle, part: Part, place: int, entry: Entry
) -> dict[str, Piece]:
    found: dict[str, Piece] = {}
    shapes: dict[str, list[int]] = {}
    region = handle.region

    def piece(value: Any) -> str | None:
        if type(value) is not torch.Tensor or value.dtype not in DTYPE_NAMES or value.is_sparse:
            return None
        if not (value.shape == (part.count,) if part.cut else value.dim() and value.numel()):
            return None
        if not part.cut and not belongs_on(value, managed.device):
            return None
        shape = region.shape if region else tuple(handle.shape if part.cut else value.shape)
        shapes[key := str(len(shapes))] = list(shape)
        length = part.first // place if place else value.numel()
        found[f"{TENSOR}{key}/{name}"] = Piece(value.reshape(-1), shape, region, length, place)
        return key

    encoder = Encoder(managed.classes, piece, managed.device)
    graph = encoder.graph(entry)
    require_data(encoder)
    if part.first == 0 and (region is None or all(min(own)[0] == 0 for own in region.ranges)):
        storages = [bytes_of(raw) for raw in graph.storages]
        described = {"root": graph.root, "nodes": graph.nodes, "storages": storages}
        found[DOCUMENT + name] = Piece.of(as_array(described | {"shapes": shapes}))
    return found


def graph_of(checkpoint: OpenCheckpoint, described: dict[str, Any]) -> Graph:
    storages = [
        checkpoint.read(item)
        if isinstance(item, str)
        else torch.tensor(list(item), dtype=torch.uint8, device="cpu")
        for item in described["storages"]
    ]
    return Graph(described.get("root"), described["nodes"], storages)


def local(handle: ParamHandle, entry: Entry) -> Entry:
    """Of a stored entry, whose tensors may have the whole parameter's shape."""
    if (region := handle.region) is None:
        return entry
    return entry | {
        key: region.cut(value).contiguous()
        for key, value in entry.items()
        if torch.is_tensor(value) and value.shape == region.shape
    }


def placed(managed: ManagedOptimizer, handle: ParamHandle, entry: Entry) -> Entry:
    """Saved from the CPU, a scalar parameter's state looks like counters, which would stay there.

    As in torch's `load_state_dict`, only `step` does.
    """
    if handle.shape or managed.update is None or not isinstance(entry, dict):
        return entry
    for key, value in entry.items():
        if key != "step" and type(value) is torch.Tensor and value.dim() == 0:
            entry[key] = value.to(managed.device)
    return entry


def read(
    managed: ManagedOptimizer, checkpoint: OpenCheckpoint, names: dict[ParamHandle, str]
) -> Iterator[tuple[ParamHandle, Callable[[], Entry]]]:
    """What reads this rank's part of each entry. `names` are those in the checkpoint."""
    starts = collections.defaultdict(list)
    for key in checkpoint.arrays:
        if key.startswith(_VERSION_1_PIECE):
            first, _, rest = key.removeprefix(_VERSION_1_PIECE).partition("/")
            starts[rest].append(int(first))

    def join(rest: str, begin: int, end: int) -> torch.Tensor:
        found = []
        for first in sorted(starts[rest]):
            key, low = f"{_VERSION_1_PIECE}{first}/{rest}", max(begin, first)
            found.append(checkpoint.read(key, low - first, end - low))
        return torch.cat(found)

    def tensor(rest: str, shape: list[int], handle: ParamHandle, part: Part) -> torch.Tensor:
        fits = shape == list(handle.region.shape if handle.region else handle.shape)
        region = handle.region if fits else None
        wanted = part.shape if fits else shape
        begin, count = part.first if fits else 0, math.prod(wanted)
        if rest not in starts:
            flat = checkpoint.read(TENSOR + rest, begin, count, region)
        elif region is None:
            flat = join(rest, begin, begin + count)
        else:
            whole = join(rest, 0, math.prod(shape)).view(shape)
            flat = region.cut(whole).flatten()[begin : begin + count].clone()
        return flat.view(wanted).to(managed.device if managed.update else "cpu")

    def entry(name: str, described: dict[str, Any], handle: ParamHandle, part: Part) -> Entry:
        found = {k: tensor(f"{k}/{name}", s, handle, part) for k, s in described["shapes"].items()}
        if "nodes" in described:
            graph = graph_of(checkpoint, described)
            decoder = Decoder(graph, managed.classes, managed.device, found.get)
            decoded: Entry = decoder.decode(graph.root)
            return placed(managed, handle, decoded)
        values: Entry = described["values"]
        moved = {key: values[key].to(managed.device) for key in described["on_device"]}
        return values | moved | found

    for handle, name in names.items():
        if managed.update is None:  # The optimizer may have run its own step when it was saved.
            first, count = handle.native.own_elements(handle.index)
            part = Part(True, first, count, [count], 0)
        else:
            part = managed.update.parts[handle]
        if (part.count or part.cut) and (described := checkpoint.document(DOCUMENT + name)):
            yield handle, functools.partial(entry, name, described, handle, part)
