"""Turns each read of a sharded weight into a gather before its users and a release after them."""

import operator

import torch
from torch import fx

from shardline._compile import graphs
from shardline._compile.graph_ops import ops
from shardline._compile.graphs import add, calls, is_tensor, is_view, value
from shardline._params.graph_reads import read_param
from shardline._util.bridge import PARAM_DTYPES


def sink(graph: fx.Graph) -> None:
    """Moves the reads, and the views and casts of weights, down to their first users."""
    waiting = graphs.made_from_weights(graph)

    def bring_inputs(node: fx.Node, before: fx.Node) -> None:
        for source in node.all_input_nodes:
            if source in waiting:
                del waiting[source]
                bring_inputs(source, before)
                before.prepend(source)

    for node in [node for node in graph.nodes if node not in waiting]:
        bring_inputs(node, node)


def prefetch(graph: fx.Graph) -> None:
    """Tells the engine the graph's order, for as long as it has no plan."""
    tokens = [read.args[0] for read in calls(graph, read_param)]
    if len(tokens) > 1 and all(isinstance(t, fx.Node) and t.op == "placeholder" for t in tokens):
        first = next(node for node in graph.nodes if node.op != "placeholder")
        add(first, ops.prefetch_params_fused.default, tokens)


def insert(graph: fx.Graph) -> None:
    """A read stays, and copies, if its users cannot be followed or the engine lacks its dtype."""
    previous: list[fx.Node] = []
    for read, results in [(read, _results(read)) for read in calls(graph, read_param)]:
        token, numel, dtype, device, _ = read.args
        if not results or dtype not in PARAM_DTYPES:
            continue
        # Each waits for the last, so that no rank's compiler can put them in another order.
        gather = add(read, ops.allgather_param.default, token, numel, dtype, device, previous)
        read.replace_all_uses_with(add(read, ops.wait_allgather.default, gather, token))
        graph.erase_node(read)
        previous = [gather]
        for result in results:
            release = add(result.next, ops.release_param.default, result, token, len(results))
            graphs.redirect(result, release)


def _results(read: fx.Node) -> list[fx.Node]:
    """The tensors after whose making the weight is not needed, or none if that is not known."""
    views = [read]
    results: dict[fx.Node, None] = {}
    for view in views:
        for user in view.users:
            if is_view(user) and user.all_input_nodes[0] is view:
                views.append(user)
            elif isinstance(value(user), int | torch.SymInt):  # A size.
                continue
            elif not _only_reads(user):
                return []
            else:
                parts = [part for part in user.users if part.target is operator.getitem]
                if not (tensors := [user] if is_tensor(user) else list(filter(is_tensor, parts))):
                    return []
                results |= dict.fromkeys(tensors)
    return list(results)


def _only_reads(node: fx.Node) -> bool:
    """Inductor makes scatters write their input in place, and others' operators may return it."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    scatters = "scatter" in target.name() or "index_put" in target.name()
    return not target._schema.is_mutable and not scatters and bool(node.users)
