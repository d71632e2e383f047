"""Finds the weights that are tied across the stages of a pipeline.

Cutting a model loses its ties, and neither equal names nor equal values prove one. So only the
user's word, a transformers model's list of ties and the graphs of a traced model count.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardline._job.rendezvous import Rendezvous
from shardline._params.handle import find_handle
from shardline._plain.traced_stages import origins
from shardline._session.inputs import Inputs
from shardline._util.logging import logger

_ATTRIBUTE = "_shardline_ties"
_DECLARE = "call shardline.tie_across_stages(layer, name) for both layers before shard()"

# What one part says of itself, as JSON.
_Report = dict[str, Any]


def tie_across_stages(layer: nn.Module, name: str, parameter: str = "weight") -> None:
    """Says that the layer's parameter is one weight with those that get the same `name`.

    Call it before `shard`, for each layer that has the weight: on the whole model before it is cut
    into pipeline stages, or on each stage for its own layer. The first stage's values win.
    """
    if not isinstance(layer, nn.Module) or layer._parameters.get(parameter) is None:
        raise ValueError(
            f"`layer` must be a module with a parameter {parameter!r} of its own, and this "
            f"{type(layer).__name__} is none"
        )
    if not isinstance(name, str):
        raise ValueError(f"`name` must be a string, not {type(name).__name__}")
    if (handle := find_handle(id(layer._parameters[parameter]))) and handle.owner():
        raise ValueError("this layer is sharded already: call tie_across_stages before shard()")
    vars(layer)[_ATTRIBUTE] = {**vars(layer).get(_ATTRIBUTE, {}), parameter: name}


@dataclasses.dataclass(frozen=True)
class Tie:
    index: int  # Of this stage's parameter.
    stages: list[int]  # Those that have the weight, in order.


class TieSearch:
    """Raises ValueError for a stage whose own ties are wrong."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        model, entries = inputs.model, inputs.inventory.entries
        names = {id(entry.param): entry.name for entry in entries}
        self._keys: dict[str, str] = {}
        for key, param in _keyed(model):
            if (name := names.get(id(param))) and self._keys.setdefault(key, name) != name:
                raise ValueError(
                    f"{self._keys[key]!r} and {name!r} are both {key}, but are two parameters of "
                    "this stage. Assign one to the other"
                )
        self._layers: dict[str, list[str]] = {"embeddings": [], "heads": []}
        for layer in model.modules():
            kind = "embeddings" if isinstance(layer, nn.Embedding) else "heads"
            if isinstance(layer, nn.Embedding | nn.Linear) and id(layer.weight) in names:
                self._layers[kind].append(names[id(layer.weight)])
        inputs.scoped_facts[f"part {inputs.mesh.part}"] |= self._keys

    def _report(self) -> _Report:
        inputs, params = self._inputs, {}
        for entry, spec in zip(inputs.inventory.entries, inputs.param_specs(), strict=True):
            can_train = entry.param.requires_grad and inputs.optimizer is not None
            role = "outside the optimizer" if can_train else "frozen"
            split = [str(each) for each in (entry.region, entry.pieces) if each]
            params[entry.name] = {
                "shape": list(entry.param.shape),
                "kind": ", ".join(
                    [str(entry.dtype), "trained" if spec["trainable"] else role, *split]
                ),
            }
        declared = (vars(module).get(_ATTRIBUTE, {}).values() for module in inputs.model.modules())
        return self._layers | {
            "part": inputs.mesh.part,
            "params": params,
            "keys": self._keys,
            "declared": list(itertools.chain.from_iterable(declared)),
            "config ties": any(map(_config_ties, inputs.model.modules())),
        }

    def agree(self, rendezvous: Rendezvous) -> list[Tie]:
        """Collective over the mesh. Marks the later stages' copies as duplicates.

        All stages list their ties in one order. Ties that cannot be right raise on all ranks.
        """
        mesh, entries = self._inputs.mesh, self._inputs.inventory.entries

        def match_all(reports: list[_Report]) -> dict[str, Any]:
            parts = sorted(filter(None, reports), key=lambda report: report["part"])
            try:
                ties = [_match(parts[at :: mesh.tensor_size]) for at in range(mesh.tensor_size)]
            except ValueError as error:
                return {"error": str(error)}
            return {"ties": ties, "clash": _clash(parts[:: mesh.tensor_size], ties[0])}

        own = self._report() if mesh.data_rank == 0 else None
        found = rendezvous.combine("ties", own, self._inputs.options.timeout_s, match_all)
        if "error" in found:
            rendezvous.leave()
            raise ValueError(found["error"])
        if found["clash"] and mesh.rank == 0:
            logger.warning("%s", found["clash"])
        ties, indices = [], {entry.name: index for index, entry in enumerate(entries)}
        for holders in found["ties"][mesh.tensor_rank]:
            if (name := dict(holders).get(mesh.stage)) is None:
                continue
            index, (first_stage, first_name) = indices[name], holders[0]
            if first_stage != mesh.stage:
                entries[index] = dataclasses.replace(
                    entries[index], duplicate=True, tied_to=first_name
                )
            ties.append(Tie(index, [stage for stage, _ in holders]))
        return ties


def _config_ties(module: nn.Module) -> bool:
    return getattr(vars(module).get("config"), "tie_word_embeddings", None) is True


def _keyed(model: nn.Module) -> Iterator[tuple[str, nn.Parameter | None]]:
    """Parameters with the same key are one weight. A parameter may have several keys."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for name, origin in origins(model).items():
        yield origin, params[name]
    covered = set()
    for prefix, module in model.named_modules():
        for parameter, name in vars(module).get(_ATTRIBUTE, {}).items():
            yield f"the tied weight {name!r}", module._parameters.get(parameter)
        if _config_ties(module) and id(module) not in covered:
            listed = vars(module).get("all_tied_weights_keys") or {}
            for target, source in listed.items():
                key = f"the weight {source!r} of the {type(module).__name__}"
                for name in (target, source):
                    yield key, params.get(f"{prefix}.{name}".lstrip("."))
            covered |= set(map(id, module.modules())) if listed else set()


def _match(stages: list[_Report]) -> list[list[tuple[int, str]]]:
    """For each tie, the stages that have it and their names for it."""
    by_key = collections.defaultdict(set)
    for stage, report in enumerate(stages):
        for key, name in report["keys"].items():
            by_key[key].add((stage, name))
    groups: dict[tuple[int, str], frozenset[tuple[int, str]]] = {}
    for members in by_key.values():
        joined = frozenset(members).union(*(groups.get(member, ()) for member in members))
        groups |= dict.fromkeys(joined, joined)
    ties = sorted(sorted(group) for group in set(groups.values()) if len(group) > 1)

    declared = collections.Counter(name for report in stages for name in report["declared"])
    for name, count in declared.items():
        if count == 1:
            raise ValueError(
                f"only one layer of the pipeline is tied under the name {name!r}. Call "
                "tie_across_stages with that name for the other too"
            )
    for tie in ties:
        _check_alike(stages, tie)
    _check_embeddings(stages, groups)
    return ties


def _label(holder: tuple[int, str]) -> str:
    return f"{holder[1]!r} on pipeline stage {holder[0]}"


def _check_alike(stages: list[_Report], tie: list[tuple[int, str]]) -> None:
    kinds = ["{shape} {kind}".format(**stages[stage]["params"][name]) for stage, name in tie]
    for (one, kind), (other, other_kind) in itertools.pairwise(zip(tie, kinds, strict=True)):
        both = f"{_label(one)} and {_label(other)} are tied"
        if one[0] == other[0]:
            raise ValueError(f"{both}, but are two parameters. Assign one to the other")
        if kind != other_kind:
            raise ValueError(f"{both}, but one is {kind} and the other is {other_kind}")
        if "outside the optimizer" in kind:
            raise ValueError(f"{both}, so they must be in the stages' optimizers, or be frozen")


def _check_embeddings(
    stages: list[_Report], groups: dict[tuple[int, str], frozenset[tuple[int, str]]]
) -> None:
    """Refuses the signs of a tie that the cut has lost. Untied, the model would train wrongly."""

    def layers(kind: str) -> list[tuple[int, str]]:
        return [(stage, name) for stage, report in enumerate(stages) for name in report[kind]]

    def could_be_one(one: tuple[int, str], other: tuple[int, str]) -> bool:
        first, second = (stages[stage]["params"][name] for stage, name in (one, other))
        trains = any("frozen" not in param["kind"] for param in (first, second))
        return one[0] != other[0] and first["shape"] == second["shape"] and trains

    embeddings, heads = layers("embeddings"), layers("heads")
    for one, other in itertools.combinations(embeddings, 2):
        if one[1] == other[1] and other not in groups.get(one, ()) and could_be_one(one, other):
            raise ValueError(
                f"the pipeline stages {one[0]} and {other[0]} both have an embedding {one[1]!r}. "
                f"If it is one weight, {_DECLARE}. If not, remove or rename one of them"
            )
    if not embeddings or not any(report["config ties"] for report in stages):
        return
    words = max(embeddings, key=lambda layer: stages[layer[0]]["params"][layer[1]]["shape"])
    head = next((head for head in reversed(heads) if could_be_one(words, head)), None)
    if head and set(groups.get(words, [words])).isdisjoint(heads):
        raise ValueError(
            f"the model's config has tie_word_embeddings, but nothing ties {_label(words)} to "
            f"{_label(head)}. To train them as one, {_DECLARE}. To untie them, set "
            "config.tie_word_embeddings to False"
        )


def _clash(stages: list[_Report], ties: list[list[tuple[int, str]]]) -> str:
    """A warning, if two stages have one name for different weights."""
    copies = {holder for tie in ties for holder in tie[1:]}
    seen: dict[str, int] = {}
    for stage, report in enumerate(stages):
        for name in report["params"]:
            if (stage, name) not in copies and seen.setdefault(name, stage) != stage:
                return (
                    f"the pipeline stages {seen[name]} and {stage} both have a parameter {name!r}. "
                    "These train as two weights, and a checkpoint cannot tell them apart: keep the "
                    f"whole model's names when you cut it. If they are one weight, {_DECLARE}"
                )
    return ""
