"""Notices uses of a tensor in `.grad` that count on its staying the gradient."""

import torch

from shardline._params.tensors import DATA


class Given:
    """A tensor that the user has assigned to `.grad`, and that in PyTorch would stay the gradient.

    This keeps its version counter, but not its memory. It cannot be made within an operator, where
    `detach` shares no counter.
    """

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self._name = name
        counted = type(tensor) is torch.Tensor and not (tensor.is_sparse or tensor.is_inference())
        with torch.inference_mode(False):
            self._counter = tensor.detach() if counted else torch.empty(0, device="cpu")
            DATA.__set__(self._counter, self._counter.new_empty(0))
        self._taken_at: int | None = None

    def take(self) -> None:
        """Its values are being copied, so that no later write will count."""
        if self._taken_at is None:
            self._taken_at = self._counter._version

    def check(self) -> None:
        if self._taken_at not in (None, self._counter._version):
            raise RuntimeError(
                f"the tensor that was assigned as {self._name} was written after its values had "
                "been taken for the average over the ranks, which cannot reach the gradient. Write "
                "to `.grad` itself, or assign a `.clone()`. `zero_grad()` lets you go on"
            )


def is_empty_buffer(tensor: torch.Tensor | None) -> bool:
    """Whether it is a zeroed part of a larger tensor, as one that is to collect gradients is."""
    if type(tensor) is not torch.Tensor or tensor.is_sparse:
        return False
    return tensor.untyped_storage().nbytes() > tensor.nbytes and not tensor.any()
