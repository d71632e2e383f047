"""DeepSpeed's `gds_handle`."""

import torch

from shardline._aio import cuda, tensors
from shardline._aio.handle import SECTOR_BYTES, aio_handle


class gds_handle(aio_handle):
    """Moves GPU tensors through cuFile. Where that is missing it says so, and is an aio_handle."""

    _USE_GDS = True

    def get_alignment(self) -> int:
        return SECTOR_BYTES

    def new_pinned_device_tensor(self, num_elem: int, example_tenosr: torch.Tensor) -> torch.Tensor:
        """A flat tensor of the example's dtype on the current GPU, after `pin_device_tensor`."""
        if (index := cuda.current_index()) is None:
            raise RuntimeError("new_pinned_device_tensor needs a GPU, and torch sees none")
        tensor = torch.empty(num_elem, dtype=example_tenosr.dtype, device=cuda.device(index))
        self.pin_device_tensor(tensor)
        return tensor

    def free_pinned_device_tensor(self, tensor: torch.Tensor) -> bool:
        return self.unpin_device_tensor(tensor)

    def pin_device_tensor(self, tensor: torch.Tensor) -> bool:
        """Registers it with cuFile, and keeps it alive until it is unpinned.

        Returns false only where GPUDirect Storage is missing.
        """
        tensors.check(tensor, writes=True)
        if (index := cuda.index_of(tensor)) is None or not tensors.is_plain(tensor):
            raise ValueError("only a contiguous tensor on an NVIDIA GPU can be pinned")
        gpu = self._state.gpu(index)
        pinned = gpu is not None and gpu.pin(tensor.detach())
        self._state.tidy()
        return pinned

    def unpin_device_tensor(self, tensor: torch.Tensor) -> bool:
        """Returns whether it was pinned. The requests in flight end first."""
        self._state.settle()
        gpu = self._state.gpu(cuda.index_of(tensor))
        unpinned = gpu is not None and gpu.unpin(tensor.data_ptr())
        self._state.tidy()
        return unpinned
