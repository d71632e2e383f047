"""Keeps weights, and what is made from them alone, out of what a forward pass saves."""

from collections.abc import Iterable

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from shardline._compile.graphs import aten, made_from_weights
from shardline._params.graph_reads import read_param


def mark(joint: fx.Graph, whole: Iterable[fx.Node]) -> None:
    """`whole` are the inputs that are unsharded weights."""
    unwritten = [n for n in whole if all(user.target is not aten.copy_.default for user in n.users)]
    gathered: set[fx.Node] = set()
    made = made_from_weights(joint, unwritten)
    for node in made:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.pop("ac_graph_id", None)  # Or it would be saved at a checkpoint's border.
        if node.target is read_param or not gathered.isdisjoint(node.all_input_nodes):
            gathered.add(node)
    # Whether to recompute these would depend on the sizes, which may differ between the ranks. So
    # would the gathers of the backward pass.
    for user in (user for node in gathered for user in node.users if user not in made):
        user.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
