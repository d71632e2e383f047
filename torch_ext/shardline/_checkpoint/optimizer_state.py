"""All of an optimizer's state that the engine does not hold, for any mesh.

A parameter's state that is sharded is stored under the parameter's name, by the ranks that have it.
All the rest is alike on every rank, and rank 0 stores it as one graph: `state`, the groups, the
attributes, wrapped optimizers, and what the optimizer's own `state_dict` returns. If pipeline
stages differ in that, each stores its own.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._checkpoint import parameter_state
from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.document import bytes_of
from shardline._checkpoint.open_checkpoint import OpenCheckpoint, Piece, as_array
from shardline._checkpoint.parameter_state import TENSOR, graph_of, require_data
from shardline._checkpoint.spool import spooling
from shardline._optim.managed import ManagedOptimizer
from shardline._optim.object_graph import (
    MISSING,
    Decoder,
    Encoder,
    Graph,
    attributes,
    check_names,
    is_leaf,
    set_attributes,
)
from shardline._optim.state_stores import EngineStore, OwnStore, ShardStore
from shardline._optim.state_view import Entry
from shardline._params.handle import ParamHandle, find_handle
from shardline._params.tensors import is_distributed
from shardline._runtime.runtime import Runtime
from shardline._util.checksum import checksum

OBJECT, _STORAGE = "state/optimizer", "optimizer_storage/"
_MOST_INLINE_BYTES = 1024
_LABEL = "the saving of the optimizer's state"
_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def is_plain(value: Any) -> bool:
    """Whether a group's value is one for the common document. The graph has them all."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return is_leaf(value) or (type(value) is torch.Tensor and value.numel() == 1)


def pieces(
    managed: ManagedOptimizer | None, handles: dict[str, ParamHandle], runtime: Runtime, copy: bool
) -> dict[str, Piece]:
    """Collective. What this rank stores, by key. With `copy` the user may change it meanwhile."""
    ranks = AllRanks(runtime, _LABEL)
    found: dict[str, Piece] = {}
    spooled: dict[str, Piece] = {}
    is_stage_first = ranks.rank in ranks.stage_firsts
    described: dict[str, Any] = {}
    with ranks.together():
        if managed is not None:
            entries = _own_entries(managed, runtime)
            added, found = parameter_state.added_tensors(managed, handles, runtime)
            store, swap = managed.view and managed.view.store, runtime.options.offload_state
            rests = isinstance(store, ShardStore) and store.disk is not None
            in_memory = contextlib.nullcontext(found.update)
            with spooling(swap.directory, spooled) if rests else in_memory as take:
                parameter_state.give_pieces(managed, handles, entries, runtime, take)
            described, storages = _whole_object(managed, handles, entries, added, is_stage_first)
        digest = (as_array(described), *storages) if described and ranks.mesh.stages > 1 else ()
        sums = [checksum(raw) for raw in digest]
    differs = len({tuple(stage) for stage in ranks.of_stages(sums)}) > 1
    with ranks.together():
        if described and (differs or ranks.is_first):
            suffix = f"/stage{ranks.mesh.stage}" * differs
            described |= {"parameters": sorted(handles)} if differs else {}
            found |= _object_pieces(described, storages, suffix)
        return spooled | {
            key: dataclasses.replace(piece, values=piece.values.to("cpu", copy=copy))
            for key, piece in found.items()
        }


def _own_entries(managed: ManagedOptimizer, runtime: Runtime) -> dict[ParamHandle, Entry]:
    """The state that is stored by parameter. A pipeline stage's is, even if it is not sharded."""
    if (update := managed.update) is None:
        return {}
    if managed.view is not None:
        return managed.view.store.entries if isinstance(managed.view.store, OwnStore) else {}
    if runtime.mesh.stages == 1 or not update.can_shard:
        return {}
    state = managed.optimizer.state
    return {handle: state[handle.param] for handle in update.parts if handle.param in state}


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


def _whole_object(
    managed: ManagedOptimizer,
    handles: dict[str, ParamHandle],
    entries: dict[ParamHandle, Entry],
    added: dict[int, Any],
    stores: bool,
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Without `entries` and `added`. A rank that `stores` it gets the document and its storages."""
    managed.settings.given()
    _require_no_foreign_state(managed)
    optimizer, contents = managed.optimizer, _contents(managed)
    if managed.view is None and entries:
        apart = {id(handle.param) for handle in entries}
        rest = {key: entry for key, entry in optimizer.state.items() if id(key) not in apart}
        contents[0]["state"] = collections.defaultdict(dict, rest)
    own = optimizer.state_dict() if _customises_saving(optimizer) else None
    if managed.update is None and own is None and not contents[0]["state"]:
        settings = (v for g in optimizer.param_groups for k, v in g.items() if k != "params")
        if contents[0].keys() == {"state", "param_groups"} and all(map(is_plain, settings)):
            return {}, []

    keys = added | {id(handle.param): ["param", name] for name, handle in handles.items()}
    keys |= {id(member): ["optimizer", place] for place, member in enumerate(managed.optimizers)}
    if managed.view is not None and own is not None:
        extras = contents[0]["state"]
        for name, handle in handles.items():
            for key, value in optimizer.state.get(handle.param, {}).items():
                if torch.is_tensor(value) and key not in extras.get(handle.param, ()):
                    keys[id(value)] = ["state", name, key]

    def outside(value: Any) -> Any:
        if id(value) in keys or not torch.is_tensor(value):
            return keys.get(id(value))
        # A parameter of which this rank has no element has no handle.
        if find_handle(id(value)) or (is_distributed(value) and isinstance(value, nn.Parameter)):
            return ["param", None]
        if is_distributed(value):
            raise ValueError(
                "cannot save the optimizer, which has a DTensor outside a parameter's entry in its "
                "`state`. Keep the tensor in such an entry, or make it a buffer of the model"
            )
        return None

    encoder = Encoder(managed.classes, outside, managed.device)
    encoder.add([content.get("state") for content in contents])
    require_data(encoder)
    root = {"state_dict": encoder.add(own)}
    _require_no_foreign_state(managed, encoder.kept)
    root["contents"] = [encoder.add(content) for content in contents]
    if managed.update is not None and managed.view is None:
        root["shared"] = encoder.add({h.param: v for h, v in managed.update.shared.items()})
    if not stores:
        return {}, []
    graph = encoder.graph(None)
    described = {
        "types": _types(managed),
        "settings": [managed.settings.unchanged(place) for place in range(len(contents))],
    }
    return described | root | {"nodes": graph.nodes}, graph.storages


def _object_pieces(
    described: dict[str, Any], storages: list[torch.Tensor], suffix: str
) -> dict[str, Piece]:
    found: dict[str, Piece] = {}
    items: list[bytes | str] = []
    for number, raw in enumerate(storages):
        if raw.numel() > _MOST_INLINE_BYTES:
            found[key := f"{_STORAGE}{number}{suffix}"] = Piece.of(raw)
        items.append(key if raw.numel() > _MOST_INLINE_BYTES else bytes_of(raw))
    return found | {OBJECT + suffix: Piece.of(as_array(described | {"storages": items}))}


def _types(managed: ManagedOptimizer) -> list[str]:
    return [type(member).__name__ for member in managed.optimizers]


def _find_object(checkpoint: OpenCheckpoint, stage: int, handles: Iterable[str]) -> dict[str, Any]:
    if not any(key.startswith(OBJECT + "/") for key in checkpoint.arrays):
        return checkpoint.document(OBJECT)
    described = checkpoint.document(f"{OBJECT}/stage{stage}")
    if not described or not set(described["parameters"]).issuperset(handles):
        raise ValueError(
            f"{checkpoint.path!r} has an optimizer whose state as a whole differs between the "
            "pipeline's stages, so it needs the same stages. To load the rest, pass "
            "load_optimizer_states=False"
        )
    return described


def read(
    managed: ManagedOptimizer | None,
    checkpoint: OpenCheckpoint,
    names: dict[ParamHandle, str],
    stage: int,
) -> Callable[[], None]:
    """Changes nothing, and returns the collective function that does.

    `names` has the parameters whose state is to be restored, with their names in the checkpoint.
    """
    if managed is None:
        return lambda: None
    _require_no_foreign_state(managed)
    entries = _read_entries(managed, checkpoint, names)
    described = _find_object(checkpoint, stage, names.values())
    if described and described["types"][1:] != _types(managed)[1:]:
        theirs, ours = (" around ".join(types) for types in (described["types"], _types(managed)))
        raise ValueError(
            f"{checkpoint.path!r} has the state of {theirs}, not of {ours}. To load the rest, pass "
            "load_optimizer_states=False"
        )
    for member, content in zip(managed.optimizers, described.get("contents", ()), strict=False):
        check_names(member, described["nodes"][content[0]])
    graph = graph_of(checkpoint, described) if described else None
    return lambda: _restore(managed, checkpoint, names, entries, described, graph)


def _read_entries(
    managed: ManagedOptimizer, checkpoint: OpenCheckpoint, names: dict[ParamHandle, str]
) -> dict[ParamHandle, Entry]:
    """Those that belong on the disk go there one by one."""
    entries: dict[ParamHandle, Entry] = {}
    for handle, read_entry in parameter_state.read(managed, checkpoint, names):
        entries[handle] = read_entry()
        if managed.view is not None and isinstance(store := managed.view.store, ShardStore):
            store.rest([handle], entries)
    return entries


def _restore(
    managed: ManagedOptimizer,
    checkpoint: OpenCheckpoint,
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
        if key[0] == "tensor":
            value = checkpoint.read(f"{TENSOR}{key[2]}/{key[1]}", region=handle.region)
            return value.to(managed.device) if key[3] else value
        return handle.param if key[0] == "param" else optimizer.state[handle.param][key[2]]

    def stays(key: Any) -> bool:
        """The state of a parameter that the checkpoint lacks."""
        return torch.is_tensor(key) and id(key) not in restored and bool(find_handle(id(key)))

    given = managed.settings.given()
    if view is not None:
        view.store.forget(list(names))
    if view is not None and isinstance(view.store, OwnStore):  # Attributes may refer to these.
        view.store.entries |= entries
        view.refresh()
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
        view.store.note_used(list(names))
    else:
        view.store.restore(entries)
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
        state: Any = saved.get("state")
        for key, entry in state.items() if isinstance(state, dict) else ():
            if handle := find_handle(id(key)):
                parameter_state.placed(managed, handle, entry)
        if place == 0 and (view := managed.view) is not None:
            del saved["state"]
            whole = {h: state.pop(k) for k in list(state) if (h := find_handle(id(k)))}
            view.store.restore({h: parameter_state.local(h, entry) for h, entry in whole.items()})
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
