"""Runs the `step` of an optimizer that has no fused update.

The engine still sums, clips and publishes. During the step, each parameter has this rank's part of
its fp32 master weight and gradient, and the engine then takes the values that the step has left.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._optim.masters import Loan, master_capsule, masters_shown
from shardline._optim.optimizers import known_needs, needs_whole_error
from shardline._optim.replication import common_random_numbers
from shardline._options import Tier
from shardline._params.handle import ParamHandle
from shardline._params.tensors import data_of
from shardline._params.weight_aliases import count_users
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import for_user, from_capsule, to_capsule
from shardline._util.fail_together import fail_together
from shardline._util.logging import logger

_SETTINGS = ("lr", "weight_decay", "betas", "eps")


@dataclasses.dataclass
class Part:
    """What this rank's optimizer has of one parameter."""

    cut: bool  # Whether that is its shard, flat. Otherwise it is all or nothing.
    first: int
    count: int
    shape: list[int]
    # Unless it is cut: of the ranks that have these elements, the one whose values count.
    owner: int


class TorchUpdate:
    """By its `needs`, a rank gets its shards, its share of whole tensors, or all of them."""

    def __init__(
        self, optimizer: Optimizer, runtime: Runtime, wraps_others: bool, is_split: bool
    ) -> None:
        """`is_split` is for a model with DTensors or regions."""
        options = runtime.options
        self.needs: str = options.optimizer_needs or known_needs(optimizer) or "model"
        if self.needs == "elements" and options.reproducible:
            self.needs = "tensors"  # torch's rounding may depend on where a tensor is cut.
        # Whether its state is sharded wherever there are ranks to share it.
        self.can_shard = self.needs != "model" and not wraps_others and "state" in vars(optimizer)
        is_whole = runtime.ranks == 1 or (self.needs == "elements" and options.stage == 0)
        # A store shows the state of a DTensor as one, and saves it by its region.
        if is_whole and not (is_split and self.needs == "elements"):
            self.needs = "model"  # Nothing is cut.
        if self.needs != "model" and not self.can_shard:
            self.needs = "model"
            if runtime.rank == 0:
                name = type(optimizer).__name__
                logger.warning("%s wraps another optimizer, so its state stays whole", name)
        # Each run of this many ranks makes the same update, and so needs the same random numbers.
        self._run = runtime.ranks
        if self.needs == "model":
            self._run = 1
        elif self.needs == "elements" and not known_needs(optimizer):  # Known ones draw none.
            self._run = runtime.mesh.shard_size if options.stage > 0 else 1
        offloads = options.offload_state.tier is not Tier.DEVICE
        self.device = torch.device("cpu") if offloads else runtime.device
        self.parts: dict[ParamHandle, Part] = {}
        # Values of an earlier step of which the optimizer has kept a view. In PyTorch that would
        # follow the parameter, so the next step has its values in the same memory.
        self.shared: dict[ParamHandle, torch.Tensor] = {}
        # Given all of a step's new weights before they are used, if every rank has computed them.
        self.unify: Callable[[list[torch.Tensor]], None] | None = None
        self._optimizer = optimizer
        self._runtime = runtime
        self._native = runtime.native
        self._loads = [0] * runtime.ranks

    def add(self, handle: ParamHandle) -> None:
        numel, shape, rank = handle.shape.numel(), list(handle.shape), self._runtime.rank
        if self.needs != "elements" and (handle.distribution or handle.region):
            raise needs_whole_error(self._optimizer, handle.name, self._runtime.options)
        if self.needs == "tensors":
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += numel
            self.parts[handle] = Part(False, 0, numel if owner == rank else 0, shape, owner)
        elif self.needs == "elements" and shape:
            first, count = self._native.own_elements(handle.index)
            self.parts[handle] = Part(True, first, count, [count], 0)
        else:
            self.parts[handle] = Part(False, 0, numel, shape, 0)

    def compare_settings(self) -> None:
        """Collective."""
        groups = self._optimizer.param_groups
        digest = digest_of([[group.get(key) for key in _SETTINGS] for group in groups])
        sums = self._native.exchange([digest], "the comparison of optimizers")
        if ranks := [rank for rank, value in enumerate(sums) if value != sums[0]]:
            name = self._runtime.mesh.name
            raise RuntimeError(
                f"the learning rates or other optimizer settings of {name(ranks[:1])} differ from "
                f"those of {name([0])}"
            )

    @contextlib.contextmanager
    def stepping(
        self, handles: list[ParamHandle], present: set[int], scale: float
    ) -> Iterator[list[ParamHandle]]:
        """Collective. Goes around the step, and then replaces the gradients by the new weights.

        `present` has the indices of those with a gradient, and `scale` unscales and clips that. It
        yields the parameters that this rank updates.
        """
        loans: dict[ParamHandle, Loan | None] = {}  # For all that have a gradient.
        torch.clear_autocast_cache()  # Its weak references to tensors would prevent a loan.
        try:
            for handle in handles:
                if handle.index in present:
                    loans[handle] = self._lend(handle, scale)
            own = [handle for handle, loan in loans.items() if loan]
            with (
                common_random_numbers(self._runtime, self._run)
                if self._run < self._runtime.ranks
                else contextlib.nullcontext(),
                self._setting(handles, own),
                fail_together(self._native, "the optimizer's step"),
            ):
                yield own
        finally:
            values = {handle: loan.end() for handle, loan in loans.items() if loan}
        for handle, new in values.items():
            if list(new.shape) != self.parts[handle].shape:
                raise RuntimeError(f"the optimizer's step has changed the shape of {handle.label}")
            if count_users(new) > 1:
                self.shared[handle] = new
        if self.unify is not None:
            self.unify(list(values.values()))
        for handle in loans:
            self._hand_over(handle, values.pop(handle, None))

    def _lend(self, handle: ParamHandle, scale: float) -> Loan | None:
        part = self.parts[handle]
        gradient = self._native.read_gradient(handle.index, not part.cut)
        master = master_capsule(handle, whole=not part.cut)
        # A rank whose shard is empty still steps, so that all ranks' state has the same keys.
        if not (part.count or part.cut):
            return None
        values = self._own(master, part)
        if handle in self.shared:
            values = self.shared.pop(handle).copy_(values)
        return Loan(handle, values, self._own(gradient, part).mul_(scale))

    def _own(self, capsule: Any, part: Part) -> torch.Tensor:
        if capsule is None:
            return torch.empty(0, dtype=torch.float32, device=self.device)
        flat = (from_capsule if self.device.type == "cpu" else for_user)(capsule, torch.float32)
        # Detached from the views in between, which would count as users of its memory.
        return data_of(flat.view(part.shape).to(self.device))

    @contextlib.contextmanager
    def _setting(self, handles: list[ParamHandle], own: list[ParamHandle]) -> Iterator[None]:
        """What the step finds besides its own parameters."""
        lent = {id(handle.param): handle.local for handle in own}
        if self.needs == "model":
            idle = [handle for handle in handles if id(handle.param) not in lent]
            with masters_shown(idle, self.device):
                yield
            return
        groups = self._optimizer.param_groups
        members = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = [lent[id(p)] for p in group["params"] if id(p) in lent]
            yield
        finally:
            for group, params in zip(groups, members, strict=True):
                group["params"] = params

    def _hand_over(self, handle: ParamHandle, values: torch.Tensor | None) -> None:
        part = self.parts[handle]
        if values is None:
            new = torch.empty(handle.shape.numel(), dtype=torch.float32, device=handle.device)
        else:
            new = values.to(handle.device, torch.float32).contiguous().view(-1)
        if self.needs == "tensors":
            self._native.broadcast(to_capsule(new), part.owner, f"the update of {handle.label}")
        first, count = self._native.own_elements(handle.index)
        if count:
            own = new if part.cut else new[first : first + count]
            self._native.set_next_weight(handle.index, to_capsule(own))
