"""All of an optimizer's state that the engine does not hold, for any world size.

A parameter's state that is sharded is stored under the parameter's name, by the ranks that have it.
All the rest is alike on every rank, and rank 0 stores it as one graph: `state`, the groups, the
attributes, wrapped optimizers, and what the optimizer's own `state_dict` returns.
"""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.open_checkpoint import DTYPE_NAMES, OpenCheckpoint, as_array
from shardline._optim.classes import name_of
from shardline._optim.managed import ManagedOptimizer
from shardline._optim.object_graph import (
    MISSING,
    Decoder,
    Encoder,
    Graph,
    attributes,
    belongs_on,
    check_names,
    is_leaf,
    set_attributes,
)
from shardline._optim.state_stores import EngineStore, OwnStore
from shardline._optim.state_view import Entry
from shardline._optim.torch_update import Part
from shardline._params.handle import ParamHandle, find_handle
from shardline._runtime.runtime import Runtime
from shardline._util.fail_together import fail_together

DOCUMENT, PIECE = "optimizer/", "optimizer_piece/"
_OBJECT, _STORAGE = "state/optimizer", "optimizer_storage/"
_MOST_INLINE_BYTES = 1024
_LABEL = "the saving of the optimizer's state"
_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]

_Arrays = dict[str, torch.Tensor]


def is_plain(value: Any) -> bool:
    """Whether a group's value is one for the common document. The graph has them all."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return is_leaf(value) or (type(value) is torch.Tensor and value.numel() == 1)


def arrays(
    managed: ManagedOptimizer | None, handles: dict[str, ParamHandle], runtime: Runtime
) -> _Arrays:
    """Collective. What this rank stores, by key."""
    if managed is None:
        return {}
    with fail_together(runtime.native, _LABEL):
        found = _whole_object(managed, handles, runtime.rank)
        store = managed.view and managed.view.store
        if managed.update is not None and isinstance(store, OwnStore):
            for name, handle in handles.items():
                part, entry = managed.update.parts.get(handle), store.entries.get(handle)
                if entry and part is not None and part.owner == runtime.rank and part.count:
                    found |= _one_parameter(managed, name, handle, part, entry)
        # The user may change the state while a save goes on in the background.
        copy = runtime.options.async_save
        return {key: value.to("cpu", copy=copy) for key, value in found.items()}


def _require_data(encoder: Encoder) -> None:
    if encoder.kept:
        raise ValueError(
            f"cannot save the optimizer's state, which has a {name_of(type(encoder.kept[0]))}: "
            "loading it would run code. Use numbers, strings, tensors, containers and the "
            "optimizer's own classes"
        )


def _require_no_foreign_state(managed: ManagedOptimizer, kept: list[Any] | None = None) -> None:
    """Among `kept`, or else in the attributes, unless the optimizer's own methods see to those."""
    if kept is None and _customises_saving(managed.optimizer):
        return
    if kind := managed.settings.foreign_state(kept):
        raise ValueError(
            f"the optimizer keeps state in a {kind}, which a checkpoint cannot restore. Keep it in "
            "numbers, tensors, containers or the optimizer's own classes, or give the optimizer a "
            "state_dict and a load_state_dict that turn it into those and back"
        )


def _one_parameter(
    managed: ManagedOptimizer, name: str, handle: ParamHandle, part: Part, entry: Entry
) -> _Arrays:
    found: _Arrays = {}
    shapes: dict[str, list[int]] = {}

    def piece(value: Any) -> str | None:
        if type(value) is not torch.Tensor or value.dtype not in DTYPE_NAMES or value.is_sparse:
            return None
        if not (value.shape == (part.count,) if part.cut else value.dim() and value.numel()):
            return None
        if not part.cut and not belongs_on(value, managed.device):
            return None
        key = str(len(shapes))
        shapes[key] = list(handle.shape if part.cut else value.shape)
        found[f"{PIECE}{part.first}/{key}/{name}"] = value.reshape(-1)
        return key

    encoder = Encoder(managed.classes, piece, managed.device)
    graph = encoder.graph(entry)
    _require_data(encoder)
    if part.first == 0:
        storages = [bytes_of(raw) for raw in graph.storages]
        described = {"root": graph.root, "nodes": graph.nodes, "storages": storages}
        found[DOCUMENT + name] = as_array(described | {"shapes": shapes})
    return found


def _customises_saving(optimizer: Optimizer) -> bool:
    methods = ("state_dict", "load_state_dict")
    overrides = any(getattr(type(optimizer), m) is not getattr(Optimizer, m) for m in methods)
    assigned = any(hasattr(vars(optimizer).get(method), "__code__") for method in methods)
    return overrides or assigned or any(getattr(optimizer, hooks, None) for hooks in _HOOKS)


def _contents(managed: ManagedOptimizer) -> list[dict[str, Any]]:
    """The attributes of the optimizer and of each that it wraps, without sharded state."""
    contents = [attributes(member) for member in managed.optimizers]
    if (view := managed.view) is not None:
        extras = view.store.extras if isinstance(view.store, EngineStore) else {}
        own = view.others() | {handle.param: entry for handle, entry in extras.items()}
        contents[0]["state"] = collections.defaultdict(dict, own)
    return contents


def _whole_object(managed: ManagedOptimizer, handles: dict[str, ParamHandle], rank: int) -> _Arrays:
    managed.settings.given()
    _require_no_foreign_state(managed)
    optimizer, contents = managed.optimizer, _contents(managed)
    own = optimizer.state_dict() if _customises_saving(optimizer) else None
    if managed.update is None and own is None and not contents[0]["state"]:
        settings = (v for g in optimizer.param_groups for k, v in g.items() if k != "params")
        if contents[0].keys() == {"state", "param_groups"} and all(map(is_plain, settings)):
            return {}

    keys: dict[int, Any] = {id(handle.param): ["param", name] for name, handle in handles.items()}
    keys |= {id(member): ["optimizer", place] for place, member in enumerate(managed.optimizers)}
    if managed.view is not None and own is not None:
        extras = contents[0]["state"]
        for name, handle in handles.items():
            for key, value in optimizer.state.get(handle.param, {}).items():
                if torch.is_tensor(value) and key not in extras.get(handle.param, ()):
                    keys[id(value)] = ["state", name, key]

    def outside(value: Any) -> Any:
        is_left_out = id(value) not in keys and torch.is_tensor(value) and find_handle(id(value))
        return ["param", None] if is_left_out else keys.get(id(value))

    encoder = Encoder(managed.classes, outside, managed.device)
    encoder.add([content.get("state") for content in contents])
    _require_data(encoder)
    root = {"state_dict": encoder.add(own)}
    _require_no_foreign_state(managed, encoder.kept)
    root["contents"] = [encoder.add(content) for content in contents]
    if managed.update is not None and managed.view is None:
        root["shared"] = encoder.add({h.param: v for h, v in managed.update.shared.items()})
    if rank != 0:
        return {}
    graph, found = encoder.graph(None), {}
    storages: list[bytes | str] = []
    for number, raw in enumerate(graph.storages):
        if raw.numel() > _MOST_INLINE_BYTES:
            found[key := f"{_STORAGE}{number}"] = raw
        storages.append(key if raw.numel() > _MOST_INLINE_BYTES else bytes_of(raw))
    described = {
        "types": _types(managed),
        "settings": [managed.settings.unchanged(place) for place in range(len(contents))],
    }
    stored = described | root | {"nodes": graph.nodes, "storages": storages}
    return found | {_OBJECT: as_array(stored)}


def _types(managed: ManagedOptimizer) -> list[str]:
    return [type(member).__name__ for member in managed.optimizers]


def _graph(checkpoint: OpenCheckpoint, described: dict[str, Any]) -> Graph:
    storages = [
        checkpoint.read(item)
        if isinstance(item, str)
        else torch.tensor(list(item), dtype=torch.uint8, device="cpu")
        for item in described["storages"]
    ]
    return Graph(described.get("root"), described["nodes"], storages)


def read(
    managed: ManagedOptimizer | None, checkpoint: OpenCheckpoint, names: dict[ParamHandle, str]
) -> Callable[[], None]:
    """Changes nothing, and returns the collective function that does.

    `names` has the parameters whose state is to be restored, with their names in the checkpoint.
    """
    if managed is None:
        return lambda: None
    _require_no_foreign_state(managed)
    entries = dict(_read_parameters(managed, checkpoint, names))
    described = checkpoint.document(_OBJECT)
    if described and described["types"][1:] != _types(managed)[1:]:
        theirs, ours = (" around ".join(types) for types in (described["types"], _types(managed)))
        raise ValueError(
            f"{checkpoint.path!r} has the state of {theirs}, not of {ours}. To load the rest, pass "
            "load_optimizer_states=False"
        )
    for member, content in zip(managed.optimizers, described.get("contents", ()), strict=False):
        check_names(member, described["nodes"][content[0]])
    graph = _graph(checkpoint, described) if described else None
    return lambda: _restore(managed, names, entries, described, graph)


def _read_parameters(
    managed: ManagedOptimizer, checkpoint: OpenCheckpoint, names: dict[ParamHandle, str]
) -> Iterator[tuple[ParamHandle, Entry]]:
    if managed.update is None:
        return
    starts = collections.defaultdict(list)
    for key in checkpoint.arrays:
        if key.startswith(PIECE):
            first, _, rest = key.removeprefix(PIECE).partition("/")
            starts[rest].append(int(first))

    def join(rest: str, shape: list[int], handle: ParamHandle, part: Part) -> torch.Tensor:
        cut = part.cut and shape == list(handle.shape)
        begin, end = (part.first, part.first + part.count) if cut else (0, math.prod(shape))
        pieces = []
        for first in sorted(starts[rest]):
            key = f"{PIECE}{first}/{rest}"
            low, high = max(begin, first), min(end, first + checkpoint.arrays[key].numel)
            pieces.append(checkpoint.read(key, min(low, high) - first, max(high - low, 0)))
        return torch.cat(pieces).view(part.shape if cut else shape).to(managed.device)

    for handle, name in names.items():
        part = managed.update.parts[handle]
        if not (part.count or part.cut) or not (described := checkpoint.document(DOCUMENT + name)):
            continue
        pieces = {k: join(f"{k}/{name}", s, handle, part) for k, s in described["shapes"].items()}
        if "nodes" in described:
            graph = _graph(checkpoint, described)
            yield (
                handle,
                Decoder(graph, managed.classes, managed.device, pieces.get).decode(graph.root),
            )
        else:
            values = described["values"]
            moved = {key: values[key].to(managed.device) for key in described["on_device"]}
            yield handle, values | moved | pieces


def _restore(
    managed: ManagedOptimizer,
    names: dict[ParamHandle, str],
    entries: dict[ParamHandle, Entry],
    described: dict[str, Any],
    graph: Graph | None,
) -> None:
    optimizer, view = managed.optimizer, managed.view
    handles = {name: handle for handle, name in names.items()}
    restored = {id(handle.param) for handle in names}

    def outside(key: list[Any]) -> Any:
        if key[0] == "optimizer":
            return managed.optimizers[key[1]]
        if (handle := handles.get(key[1])) is None:
            return MISSING
        return handle.param if key[0] == "param" else optimizer.state[handle.param][key[2]]

    def stays(key: Any) -> bool:
        """The state of a parameter that the checkpoint lacks."""
        return torch.is_tensor(key) and id(key) not in restored and bool(find_handle(id(key)))

    given = managed.settings.given()
    if view is not None:
        view.store.forget(list(names))
    if graph is None:
        for member in managed.optimizers:
            set_attributes(member, {}, given[type(member)])
        if view is None:
            for handle in names:
                optimizer.state.pop(handle.param, None)
        elif managed.update is None:  # Its save would have written any other entry.
            view.set_others({key: entry for key, entry in view.others().items() if stays(key)})
    else:
        decoder = Decoder(graph, managed.classes, managed.device, outside, stays, given)
        _restore_attributes(managed, decoder, described)
        if managed.update is not None and view is None and "shared" in described:
            shared = decoder.decode(described["shared"]).items()
            managed.update.shared |= {h: v for p, v in shared if (h := find_handle(id(p)))}
    if view is None:
        optimizer.state.update({handle.param: entry for handle, entry in entries.items()})
    elif isinstance(view.store, OwnStore):
        view.store.entries |= entries
        view.store.note_used(list(names))
    managed.refresh()
    if graph is not None and described["state_dict"] is not None:
        _load_state_dict(managed, decoder.decode(described["state_dict"]))
    managed.accept_restored()


def _restore_attributes(
    managed: ManagedOptimizer, decoder: Decoder, described: dict[str, Any]
) -> None:
    for place, present in enumerate(_contents(managed)):
        member = managed.optimizers[place]
        settings = set(described["settings"][place]) & {*managed.settings.unchanged(place)}
        saved = decoder.items(described["contents"][place], present, without=settings)
        if place == 0 and (view := managed.view) is not None:
            state = saved.pop("state")
            view.store.restore({h: state.pop(k) for k in list(state) if (h := find_handle(id(k)))})
            view.set_others(state)
        set_attributes(member, saved, managed.settings.given()[type(member)])


def _load_state_dict(managed: ManagedOptimizer, state_dict: Any) -> None:
    """For what only the optimizer knows of.

    `state` and the groups are exact already, and torch would cast the one and copy the other.
    """
    members = [member for member in managed.optimizers if hasattr(member, "state")]
    exact = [
        {key: dict(value) if type(value) is dict else value for key, value in member.state.items()}
        for member in members
    ]
    groups = [(m, m.param_groups) for m in managed.optimizers if "param_groups" in vars(m)]
    managed.optimizer.load_state_dict(state_dict)
    for member, own in groups:
        member.param_groups = own
    for member, state in zip(members, exact, strict=True):
        member.state.clear()
        member.state.update(state)
    managed.settle()
