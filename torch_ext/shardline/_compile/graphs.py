"""Questions about FX graphs of ATen operators, and the one way that the passes add to them."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

from shardline._params.graph_reads import read_param

aten = torch.ops.aten

# Views that their schemas do not admit to.
_VIEWS = (aten._unsafe_view.default, aten.reshape.default)
_CASTS = (torch.ops.prims.convert_element_type.default, aten._to_copy.default, aten.clone.default)


def value(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(value(node), torch.Tensor)


def is_view(node: fx.Node) -> bool:
    """Of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return node.target in _VIEWS or (
        getattr(node.target, "is_view", False) and node.target.namespace != "shardline"  # type: ignore[union-attr]
    )


def is_cast(node: fx.Node) -> bool:
    return node.target in _CASTS


def root(node: fx.Node) -> fx.Node:
    """What it is a view of, or itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def calls(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def switches_streams(graph: fx.Graph) -> bool:
    """Whether the model runs some of it on a stream of its own. Our ops would not follow there."""
    return any(node.meta.get("custom", {}).get("stream") is not None for node in graph.nodes)


def made_from_weights(graph: fx.Graph, whole: Iterable[fx.Node] = ()) -> dict[fx.Node, None]:
    """In order, the reads of sharded weights and all that cheap operators make from weights alone.

    `whole` are the inputs that are weights too.
    """
    sources = set(whole)
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        inputs = [
            n for n in node.all_input_nodes if isinstance(value(n), torch.Tensor | list | tuple)
        ]
        derived = inputs and all(n in found or n in sources for n in inputs)
        if node.target is read_param or (derived and (pointwise or is_view(node) or is_cast(node))):
            found[node] = None
    return found


def add(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    fake_args = fx.map_arg(args, value)
    mode = detect_fake_mode(fake_args)
    assert mode is not None
    with mode, enable_python_dispatcher():
        node.meta["val"] = target(*fake_args, **kwargs)
    return node


def fix_strides(node: fx.Node) -> None:
    """Otherwise Inductor may lay out the inputs of an op that a pass has added as it likes."""
    node.meta["eager_input_vals"] = (fx.map_arg(node.args, value), {})


def redirect(old: fx.Node, new: fx.Node) -> None:
    """Makes all that used `old` use `new`, but for `new` itself."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
