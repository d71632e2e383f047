"""Walks over the nodes of autograd's graph."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


def find_feeders(root: Any) -> dict[Any, list[Any]]:
    """For each node of the graph, those that pass it a gradient."""
    feeders: dict[Any, list[Any]] = {}
    stack = [] if root is None else [root]
    while stack:
        node = stack.pop()
        for successor, _ in node.next_functions:
            if successor is not None:
                if successor not in feeders:
                    stack.append(successor)
                feeders.setdefault(successor, []).append(node)
    return feeders


@contextlib.contextmanager
def after_each_node(root: Any, call: Callable[[], None]) -> Iterator[None]:
    """`call` runs while the node's inputs, saved tensors and results are all alive."""
    with contextlib.ExitStack() as stack:
        for node in find_feeders(root):
            if node.next_functions:
                stack.callback(node.register_hook(lambda *_: call()).remove)
        yield
