"""Reduces each gradient where it is made, and not when the whole graph has returned."""

import collections
from collections.abc import Mapping

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors

from shardline._compile.graph_ops import ops
from shardline._compile.graphs import add, aten, calls, fix_strides, is_cast, is_view, root, value


def inputs_by_index(joint: fx.Graph) -> dict[int, fx.Node]:
    """By the place among Dynamo's inputs. For a sharded parameter it is the token."""
    nodes = {}
    for node in joint.find_nodes(op="placeholder"):
        origin = node.meta.get("desc")
        if isinstance(origin, descriptors.SubclassGetAttrAOTInput) and origin.attr == "_token":
            origin = origin.base
        if isinstance(origin, descriptors.PlainAOTInput):
            nodes[origin.idx] = node
    return nodes


def insert(joint: fx.Graph, params: Mapping[int, fx.Node]) -> None:
    """The gradients of `params` stop being outputs."""
    backward = {n for n in joint.find_nodes(op="placeholder") if "tangents" in n.name}
    for node in joint.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    output = joint.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    for place, origin in enumerate(output.meta.get("desc", ())):
        if not isinstance(origin, descriptors.GradAOTOutput) or results[place] not in backward:
            continue
        if isinstance(origin.grad_of, descriptors.PlainAOTInput) and origin.grad_of.idx in params:
            gradient, results[place] = results[place], None
            before = output if gradient.op == "placeholder" else gradient.next
            add(before, ops.reduce_grad.default, gradient, params[origin.grad_of.idx])
    output.args = (results,)


def isolate(graph: fx.Graph) -> None:
    """The engine keeps a gradient for a while, so it must have memory that nothing else touches."""
    # On a GPU, a later pass of Inductor's makes the casts of one tensor share their memory.
    casts = calls(graph, torch.ops.prims.convert_element_type.default)
    times_cast = collections.Counter(root(cast.all_input_nodes[0]) for cast in casts)
    for node in calls(graph, ops.reduce_grad.default):
        gradient = source = node.all_input_nodes[0]
        while len(source.users) == 1 and is_view(source):
            source = source.all_input_nodes[0]
        own = len(source.users) == 1 and source.op == "call_function"
        merges = source in casts and times_cast[root(source.all_input_nodes[0])] > 1
        if not own or merges or not value(gradient).is_contiguous():
            copy = add(node, aten.clone.default, gradient, memory_format=torch.contiguous_format)
            node.replace_input_with(gradient, copy)
        fix_strides(node)


def hoist(graph: fx.Graph) -> None:
    """Moves each reduction, with the views and casts before it, up to the gradient's making."""
    for node in calls(graph, ops.reduce_grad.default):
        chain, source = [node], node.all_input_nodes[0]
        while len(source.users) == len(source.all_input_nodes) == 1 and (
            is_view(source) or is_cast(source)
        ):
            chain.append(source)
            source = source.all_input_nodes[0]
        if source.op != "placeholder":
            for link in chain:
                source.append(link)
