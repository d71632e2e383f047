"""Finds the shared weights in a stage that torch's `pipeline` has cut from a traced model.

It gives each use of such a weight a copy, and may leave the original beside it, unused. The graphs
still say which input of the exported program each copy stands for.
"""

import re
from collections.abc import Iterator

from torch import fx, nn
from torch.optim import Optimizer


def origins(stage: nn.Module) -> dict[str, str]:
    """For each parameter's name, a key that it has in common with its copies on all stages."""
    if not isinstance(stage, fx.GraphModule):
        return {}
    from torch.export.unflatten import InterpreterModule

    # Graphs from elsewhere are of separate models, whose inputs may have equal names.
    if not any(isinstance(module, InterpreterModule) for module in stage.modules()):
        return {}
    params = dict(stage.named_parameters(remove_duplicate=False))
    found = {id(params[name]): origin for name, origin in _reads(stage) if name in params}
    shapes = {found[id(param)]: param.shape for param in params.values() if id(param) in found}
    for name, param in params.items():
        # Export calls the input for "lm_head.weight" "p_lm_head_weight".
        own = re.sub(r"[^a-z0-9]", "_", f"p_{name}".lower())
        if shapes.get(own) == param.shape:
            found.setdefault(id(param), own)
    return {
        name: f"the traced weight {found[id(p)]}" for name, p in params.items() if id(p) in found
    }


def _reads(stage: nn.Module) -> Iterator[tuple[str, str]]:
    for prefix, module in stage.named_modules():
        if isinstance(graph := vars(module).get("graph", vars(module).get("_graph")), fx.Graph):
            for node in graph.find_nodes(op="get_attr"):
                if sources := node.meta.get("from_node"):
                    yield f"{prefix}.{node.target}".lstrip("."), sources[0].name


def join_copies(stage: nn.Module, optimizer: Optimizer | None) -> None:
    """Ties the copies that lie on this stage, and takes the spare ones out of the optimizer."""
    kept: dict[str, nn.Parameter] = {}
    spare: dict[int, nn.Parameter] = {}
    for name, origin in origins(stage).items():
        param = stage.get_parameter(name)
        if kept.setdefault(origin, param) is not param:
            path, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(path), attribute, kept[origin])
            spare[id(param)] = param
    for group in optimizer.param_groups if optimizer is not None and spare else ():
        stays = [id(param) not in spare for param in group["params"]]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [item for item, keep in zip(group[key], stays, strict=True) if keep]
