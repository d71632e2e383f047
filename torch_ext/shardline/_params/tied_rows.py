"""Spares autograd two whole gradients of an embedding that is tied to another layer.

Autograd would scatter the lookup's few rows into a table of zeros, and add that to the other
layer's gradient in a third table. Such a weight is often the model's largest. Here the rows are
taken out of the graph and added into the other gradient in place, with the same result.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from shardline._params.handle import ParamHandle
from shardline._util.autograd_graph import find_feeders

_LOOKUP = "EmbeddingBackward0"
_FRESH = (_LOOKUP, "MmBackward0", "AddmmBackward0", "ToCopyBackward0")

_Rows = tuple[torch.Tensor, torch.Tensor]  # Distinct row numbers, and their gradients.


class TiedRows:
    def __init__(self, tied: list[ParamHandle]) -> None:
        # On a GPU the tables cost little, and finding the distinct rows would make the host wait.
        tied = [handle for handle in tied if len(handle.shape) == 2 and not handle.distribution]
        self._tied = {id(handle.param): handle for handle in tied if handle.device.type == "cpu"}
        self._rows: dict[ParamHandle, list[_Rows]] = {}

    @contextlib.contextmanager
    def diverted(self, root: Any, is_loss: bool) -> Iterator[None]:
        """Around the backward pass of the nodes below `root`, which are all if it `is_loss`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._rows.clear)
            for node, handle in self._lookups(root, is_loss) if self._tied else ():
                stack.callback(
                    node.register_prehook(functools.partial(self._take, node, handle)).remove
                )
            yield

    def waiting(self) -> list[ParamHandle]:
        return list(self._rows)

    def add_to(self, handle: ParamHandle, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """The parameter's whole gradient, given what autograd has delivered."""
        for numbers, values in self._rows.pop(handle, ()):
            gradient = values.new_zeros(handle.shape) if gradient is None else gradient.to_dense()
            gradient.index_add_(0, numbers, values)
        return gradient

    def _lookups(self, root: Any, is_loss: bool) -> Iterator[tuple[Any, ParamHandle]]:
        feeders = find_feeders(root)
        for node, sources in feeders.items():
            handle = self._tied.get(id(getattr(node, "variable", None)))
            if handle and only_we_watch(handle) and all(_is_fresh(s, feeders) for s in sources):
                lookups = [source for source in sources if _is_plain_lookup(source)]
                # While one source stays, the sum is fresh even if nodes above the root add to it.
                if is_loss or len(lookups) < len(sources):
                    yield from ((source, handle) for source in lookups)

    def _take(
        self, node: Any, handle: ParamHandle, gradients: tuple[torch.Tensor | None]
    ) -> tuple[None]:
        if gradients[0] is not None:
            numbers, places = node._saved_indices.unique(return_inverse=True)
            values = torch.ops.aten.embedding_dense_backward(
                gradients[0], places, len(numbers), -1, node._saved_scale_grad_by_freq
            )
            # "No padding" is -1, which torch reports as 2**64 - 1.
            if 0 <= node._saved_padding_idx < handle.shape[0]:
                values[numbers == node._saved_padding_idx] = 0
            self._rows.setdefault(handle, []).append((numbers, values))
        return (None,)


def only_we_watch(handle: ParamHandle) -> bool:
    """A user's hook must see the whole gradient."""
    return len(handle.param._backward_hooks or ()) == 1


def _is_fresh(node: Any, feeders: dict[Any, list[Any]]) -> bool:
    """Whether the node's result has memory that no other weight's gradient can share."""
    if type(node).__name__ == "TBackward0":
        return all(_is_fresh(source, feeders) for source in feeders.get(node, ()))
    return type(node).__name__ in _FRESH


def _is_plain_lookup(node: Any) -> bool:
    """Under activation checkpointing, the saved indices could be read only once."""
    return type(node).__name__ == _LOOKUP and node._raw_saved_indices.unpack_hook is None
