"""Refuses what cannot work with a model that is split over tensor or expert ranks."""

import re
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardline._job.gpu import Gpu
from shardline._job.mesh import Mesh
from shardline._optim.optimizers import needs_whole_error, takes_elements
from shardline._options import Options
from shardline._params.inventory import Inventory
from shardline._params.tensors import is_distributed


def check_split(
    model: nn.Module,
    inventory: Inventory,
    optimizer: Optimizer | None,
    options: Options,
    mesh: Mesh,
    gpu: Gpu | None,
) -> None:
    """Raises ValueError. It needs no other rank."""
    for module in model.modules():
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            raise ValueError(
                f"fully_shard has taken the {type(module).__name__}. Shardline takes its place: "
                "remove that call"
            )
    _check_local_shards(model)
    _check_lost_tie(model)
    distributed: dict[str, Any] = {
        name: p for name, p in model.named_parameters() if is_distributed(p)
    }
    split = distributed | {entry.name: entry.param for entry in inventory.entries if entry.region}
    if mesh.tensor_size > 1 and mesh.stages == 1 and not split:
        raise ValueError(
            f"the mesh has {mesh.tensor_size} tensor ranks, but no parameter is split over them. "
            "Call parallelize_module first, or mark the local shards with `tensor_model_parallel` "
            "and `partition_dim`"
        )
    device = gpu.device.type if gpu else "cpu"
    for name, param in distributed.items():
        if (kind := param.device_mesh.device_type) != device:
            raise ValueError(
                f"parameter {name!r} is a DTensor on {kind!r}, but the model would "
                f"train on {device!r}. Make its mesh for that device"
            )
        if options.graph_passes:
            raise ValueError(
                f"{options.name('graph_passes')} cannot be used with DTensors, such as {name!r}"
            )
    if split and optimizer is not None and not takes_elements(optimizer, options):
        trained = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if name := next((name for name, param in split.items() if id(param) in trained), ""):
            raise needs_whole_error(optimizer, name, options)


def _check_lost_tie(model: nn.Module) -> None:
    """`parallelize_module` gives each layer a parameter of its own."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for prefix, owner in model.named_modules():
        if getattr(vars(owner).get("config"), "tie_word_embeddings", None) is not True:
            continue
        for pair in (vars(owner).get("all_tied_weights_keys") or {}).items():
            target, source = (f"{prefix}.{name}".lstrip(".") for name in pair)
            found = [params[name] for name in (target, source) if name in params]
            if len(set(map(id, found))) == 2 and any(map(is_distributed, found)):
                raise ValueError(
                    f"the model's config has tie_word_embeddings, but splitting it has untied "
                    f"{target!r} from {source!r}. Split them alike and assign one to the other, "
                    "or set config.tie_word_embeddings to False"
                )


def _check_local_shards(model: nn.Module) -> None:
    """Raises ValueError if transformers has left shards that do not say what they are a part of."""
    for owner in model.modules():
        if (vars(owner).get("_tp_size") or 1) == 1 or hasattr(owner, "peft_config"):
            continue
        plan = getattr(owner, "_tp_plan", None) or {}
        for name, param in owner.named_parameters():
            general = re.sub(r"\b\d+\b", "*", name)
            style = plan.get(general) or plan.get(general.rpartition(".")[0]) or ""
            is_split = "colwise" in style or ("rowwise" in style and param.dim() > 1)
            if is_split and not is_distributed(param):
                raise ValueError(
                    f"transformers has split {name!r} in the style {style!r}, into plain tensors "
                    "that do not say where they belong. Use a release that makes DTensors of them, "
                    "such as 5.27"
                )
