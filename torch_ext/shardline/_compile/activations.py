"""Passes what a forward pass saves through the engine, which offloads as much as its plan says."""

import collections

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from shardline._compile.graph_ops import ops
from shardline._compile.graphs import add, aten, is_tensor, root, value

LEAST_BYTES = 64 << 10


def insert(
    forward: fx.Graph, backward: fx.Graph, results: int, engine: int, device: torch.device
) -> None:
    """The forward graph's first `results` outputs are the caller's, and the rest are saved."""
    output = forward.output_node()
    outputs = list(output.args[0])  # type: ignore[arg-type]
    sharers = collections.Counter(root(node) for node in outputs if is_tensor(node))
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder") if node.users}
    chosen = {
        node: order
        for node in outputs[results:]
        if is_tensor(node) and node.name in inputs and sharers[root(node)] == 1
        if root(node).op == "call_function" and (order := _dense_order(value(node), device))
    }
    tickets = _offload(forward, chosen, engine)
    output.args = (tuple(tickets.get(node, node) for node in outputs),)
    _reload(backward, {inputs[n.name]: (value(tickets[n]), order) for n, order in chosen.items()})


def _dense_order(tensor: torch.Tensor, device: torch.device) -> list[int]:
    """The dimensions from the outermost, if it is worth offloading."""
    if tensor.device != device or tensor.layout != torch.strided or free_unbacked_symbols(tensor):
        return []
    sizes, strides = ([_hint(n) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    count = 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != count:
            return []
        count *= sizes[dim]
    return order if count * tensor.itemsize >= max(LEAST_BYTES, 1) else []


def _hint(number: int | torch.SymInt) -> int:
    return int(number.node.hint) if isinstance(number, torch.SymInt) else number


def _offload(
    graph: fx.Graph, chosen: dict[fx.Node, list[int]], engine: int
) -> dict[fx.Node, fx.Node]:
    """Each leaves after its last use, and is waited for when the next leaves."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_uses = {
        node: max((n for n in (node, *node.users) if n.op != "output"), key=places.__getitem__)
        for node in chosen
    }
    leaving = sorted(chosen, key=lambda node: places[last_uses[node]])
    befores = [*(last_uses[node].next for node in leaving), graph.output_node()]
    tickets = {}
    for node, before, later in zip(leaving, befores, befores[1:], strict=False):
        dense = add(before, aten.permute.default, node, chosen[node])
        ticket = add(before, ops.offload_tensor.default, dense, engine)
        tickets[node] = add(later, ops.wait_offload.default, ticket)
    return tickets


def _reload(graph: fx.Graph, saved: dict[fx.Node, tuple[torch.Tensor, list[int]]]) -> None:
    """Each starts to come back when the one before is first used."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    first_uses = {node: min(node.users, key=places.__getitem__) for node in saved}
    earlier = None
    for node in sorted(saved, key=lambda node: places[first_uses[node]]):
        (ticket, order), original, users = saved[node], value(node), list(node.users)
        use = first_uses[node]
        node.meta = {key: v for key, v in node.meta.items() if key != "tensor_meta"} | {
            "val": ticket
        }
        coming = add(
            earlier or use, ops.reload_tensor.default, node, original.dtype, original.device
        )
        dense = add(use, ops.wait_reload.default, coming, node)
        add(use, ops.free_tensors.default, [node], [dense])
        restored = add(
            use, aten.permute.default, dense, [order.index(d) for d in range(len(order))]
        )
        for user in users:
            user.replace_input_with(node, restored)
        earlier = use
