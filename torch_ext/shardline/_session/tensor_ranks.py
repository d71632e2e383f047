"""What the ranks of a tensor group must do together, apart from running the model."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from shardline import _native
from shardline._job.groups import group_of
from shardline._optim.masters import master_capsule
from shardline._optim.optimizers import numeric_settings
from shardline._params.handle import ParamHandle
from shardline._params.inventory import Inventory
from shardline._params.tensors import is_distributed
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._session.same_batch import watch_embeddings
from shardline._util.bridge import from_capsule
from shardline._util.logging import logger

# By how much, relatively, the squared norms of one gradient may differ between tensor ranks whose
# kernels add in different orders.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
# Beside the largest gradient, one that is this much smaller in its squares is rounding noise.
_NOISE = 1e-6


class DistributedGradients:
    """Gives the gradient of each DTensor its parameter's placements, before the engine takes it.

    Autograd leaves a sum over the mesh undone, as for a norm under sequence parallelism. The ranks
    of a mesh run the same graph, so their hooks start these collectives in one order. A rank whose
    local tensor is empty has no handle for the parameter, and takes part all the same.
    """

    def __init__(self, inventory: Inventory, handles: list[ParamHandle]) -> None:
        self._distributions = [h.distribution for h in handles if h.distribution and not h.opaque]
        self._empty: list[Any] = [
            tensor
            for tensor in inventory.others.values()
            if is_distributed(tensor) and isinstance(tensor, torch.nn.Parameter)
            if tensor.is_floating_point()
        ]
        self._meshes = {
            getattr(param, "device_mesh", None)
            for param in (*(handle.param for handle in handles), *self._empty)
            if param.requires_grad
        }
        self._hooks: list[RemovableHandle] = []
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def install_hooks(self) -> None:
        """Before the engine's own."""
        if not (self._distributions or self._empty):
            return
        from shardline._params import distributed_gradient, distribution  # Slow imports.

        kind = distributed_gradient.DistributedGradient
        kind = distributed_gradient.OneMeshGradient if len(self._meshes) == 1 else kind
        for each in self._distributions:
            each.gradient_class = kind
        for param in (*(each.param for each in self._distributions), *self._empty):
            place = functools.partial(distribution.placed, param.placements)
            requires_grad = param.requires_grad
            self._hooks.append(param.requires_grad_().register_hook(unserializable_hook(place)))
            if not param._local_tensor.numel():
                convert = functools.partial(_convert_gradient, kind)
                self._hooks.append(param.register_post_accumulate_grad_hook(convert))
            param.requires_grad_(requires_grad)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.withdraw(keep=False)

    def withdraw(self, keep: bool) -> None:
        """The empty gradients go when the engine's do. With `keep` they return at `reveal`."""
        self._hidden = [(param, param.grad) for param in self._empty if keep]
        for param in self._empty:
            param.grad = None

    def reveal(self) -> None:
        while self._hidden:
            param, gradient = self._hidden.pop()
            param.grad = gradient


def _convert_gradient(kind: type, param: Any) -> None:
    param.grad.__class__ = kind


class DriftCheck:
    """Raises if tensor ranks compute different gradients for a weight of which each has a copy.

    Nothing would average those, so the copies would drift apart, and a checkpoint would keep only
    the first. The cause is in the model, so a look at updates 1, 2, 4, 8 and so on is enough.
    Their optimizers' settings may come apart at any time, and are compared in every update.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: torch.nn.Module,
        handles: list[ParamHandle],
        optimizer: Optimizer | None,
    ) -> None:
        watch_embeddings(model, runtime.mesh)
        self._runtime, self._optimizer = runtime, optimizer
        self._copied: dict[tuple[int, ...], list[ParamHandle]] = {}
        for handle in handles:
            if len(handle.copies) > 1 and not handle.opaque:
                self._copied.setdefault(handle.copies, []).append(handle)
        self._updates = 0

    def before_update(self, trains: Callable[[ParamHandle], bool], present: list[int]) -> None:
        """Collective. The gradients, whose indices are `present`, have been reduced."""
        self._updates += 1
        if self._updates.bit_count() == 1:
            for ranks, handles in self._copied.items():
                if trained := list(filter(trains, handles)):
                    self._compare(ranks, trained, set(present))
        if self._runtime.mesh.tensor_size > 1 and self._optimizer is not None:
            self._compare_settings(self._optimizer)

    def _compare_settings(self, optimizer: Optimizer) -> None:
        """The engine compares them only among data ranks. Pipeline stages may differ."""
        mesh = self._runtime.mesh
        own = digest_of([numeric_settings(optimizer, group) for group in optimizer.param_groups])
        digests = self._runtime.native.exchange_all([own], "the comparison of optimizers")
        for rank, digest in enumerate(digests):
            if digest != digests[first := rank - rank % (mesh.size // mesh.stages)]:
                one, other = (_native.name_ranks([mesh.job_ranks[r]]) for r in (rank, first))
                raise RuntimeError(
                    f"the learning rates or other optimizer settings of {one} differ from those "
                    f"of {other}"
                )

    def before_save(self, trains: Callable[[ParamHandle], bool]) -> None:
        """Collective. It only warns of copies that differ, since the rest is still worth saving."""
        device, differing = self._runtime.device, []
        for ranks, handles in self._copied.items():
            for handle in filter(trains, handles):
                if (capsule := master_capsule(handle, whole=False)) is not None:
                    own = from_capsule(capsule, torch.float32).to(device)
                    dist.broadcast(first := own.clone(), ranks[0], group_of(ranks, device.type))
                    if (own - first).abs().max() > _TOLERANCES[handle.dtype] * first.abs().max():
                        differing.append(handle.label)
        if differing:
            logger.warning(
                "%s has other values of %s than the first of its tensor ranks, whose values are "
                "the ones that count in a save. Write a weight that is not split on all ranks",
                self._runtime.mesh.name([self._runtime.rank]),
                ", ".join(differing),
            )

    def _compare(
        self, ranks: tuple[int, ...], handles: list[ParamHandle], present: set[int]
    ) -> None:
        native, device = self._runtime.native, self._runtime.device
        found = iter(native.read_squares([h.index for h in handles if h.index in present]))
        squares = [next(found) if handle.index in present else 0.0 for handle in handles]
        own = torch.tensor(squares, dtype=torch.float64, device=device)
        group = group_of(ranks, device.type)
        rows = [torch.empty_like(own) for _ in ranks]
        dist.all_gather(rows, own, group)
        table = torch.stack(rows).cpu()
        # All data ranks must raise, also those whose shard of the weight is empty.
        differing = self._first_differing(handles, table) if table.isfinite().all() else -1
        if (place := max(native.exchange([differing], "the check of copied weights"))) >= 0:
            raise RuntimeError(
                f"{handles[place].label} is not split over the tensor ranks {list(ranks)}, but "
                "they compute different gradients for it, so its copies would drift. If it sees "
                "a shard of the activations, as a norm under sequence parallelism does, give its "
                "module a parallel style, such as SequenceParallel. Also check that these ranks "
                "have the same batch, the same loss and the same seed for dropout. An adapter on a "
                "split layer must be split as that is"
            )

    def _first_differing(self, handles: list[ParamHandle], table: torch.Tensor) -> int:
        """Going backward, since a difference spreads to all the layers before."""
        least, most = table.amin(0).tolist(), table.amax(0).tolist()
        noise = _NOISE * max(most)
        for place, handle in reversed(list(enumerate(handles))):
            tolerance = _TOLERANCES[
                self._runtime.options.autocast_to(self._runtime.on_gpu) or handle.dtype
            ]
            if not math.isclose(least[place], most[place], rel_tol=tolerance, abs_tol=noise):
                return place
        return -1
