"""Runs an optimizer that has no fused update, on fp32 stand-ins for the parameters.

The engine still sums, clips and publishes. The optimizer's own `step` sees this rank's part of each
master weight and gradient, and the engine subtracts the change that it made.
"""

import dataclasses
import zlib
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline import _native
from shardline._bridge import from_capsule, to_capsule
from shardline._config import Config
from shardline._optimizers import known_needs
from shardline._runtime import Runtime
from shardline._slot import Slot
from shardline._together import together

_LABEL = "the optimizer's step"


@dataclasses.dataclass
class Part:
    """What this rank's optimizer has of one parameter."""

    stand_in: nn.Parameter  # It has elements only during a step.
    first: int
    count: int
    shape: list[int]
    # Of the ranks that have these elements, the one that speaks for them.
    owner: int


class TorchUpdate:
    """By its `needs`, a rank gets its shards, its share of whole tensors, or all of them."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime, config: Config) -> None:
        self.optimizer = optimizer
        self.needs: str = config["shardline.optimizer_needs"] or known_needs(optimizer) or "model"
        if self.needs == "elements" and config["shardline.reproducible"]:
            self.needs = "tensors"  # torch's rounding may depend on where a tensor is cut.
        offloads = config.offload_device("offload_optimizer") != "none"
        self.device = torch.device("cpu") if offloads else runtime.device
        self.parts: dict[Slot, Part] = {}
        self.stepping = False
        self._native = runtime.native
        self._rank: int = runtime.link.meeting.rank
        self._loads = [0] * runtime.ranks

    def add(self, slot: Slot) -> None:
        numel, shape = slot.shape.numel(), list(slot.shape)
        if self.needs == "elements":
            first, count = self._native.own_elements(slot.index)
            owner, shape = (self._rank if first else 0), [count] if shape else []
        else:
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += numel
            first, count = 0, numel if self.needs == "model" or owner == self._rank else 0
        stand_in = nn.Parameter(self._nothing())
        # Some optimizers go by the user's marks on a parameter.
        vars(stand_in).update({k: v for k, v in vars(slot.param).items() if k[0] != "_"})
        part = self.parts[slot] = Part(stand_in, first, count, shape, owner)
        if (state := self.optimizer.state.pop(slot.param, None)) and count:  # As Adagrad's.
            self.optimizer.state[stand_in] = {k: self._cut(slot, part, v) for k, v in state.items()}

    def _cut(self, slot: Slot, part: Part, value: Any) -> Any:
        if not torch.is_tensor(value) or value.shape != slot.shape:
            return value
        own = value.reshape(-1)[part.first : part.first + part.count].view(part.shape)
        return own.to(self.device if value.dim() else value.device, torch.float32, copy=True)

    def _nothing(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self.device)

    def prepare(self, groups: list[list[Slot]]) -> _native.Hyperparameters:
        """Collective. Replaces the gradients by the changes, and returns what applies those."""
        self._compare_rates()
        decision = self._native.preview_step()
        if not decision.skipped:
            slots = [slot for group in groups for slot in group]
            try:
                present = [slot for slot in slots if self._fill(slot, decision.gradient_scale)]
                with together(self._native, _LABEL):
                    self._step(groups)
                for slot in present:
                    self._hand_over(slot)
            finally:
                for slot in slots:
                    self._empty(slot)
        subtract = _native.Hyperparameters()
        subtract.algorithm, subtract.learning_rate = _native.Algorithm.SUBTRACT, 1.0
        return subtract

    def _compare_rates(self) -> None:
        rates = repr([group.get("lr") for group in self.optimizer.param_groups])
        sums = self._native.exchange([zlib.crc32(rates.encode())], "the comparison of optimizers")
        if ranks := [rank for rank, value in enumerate(sums) if value != sums[0]]:
            raise RuntimeError(f"the learning rates of rank {ranks[0]} differ from those of rank 0")

    def _fill(self, slot: Slot, scale: float) -> bool:
        part, whole = self.parts[slot], self.needs != "elements"
        if (gradient := self._native.copy_gradient(slot.index, whole)) is None:
            return False
        master = self._native.copy_master(slot.index, whole)
        if part.count:
            part.stand_in.data = _floats(master).view(part.shape).to(self.device)
            part.stand_in.grad = _floats(gradient).mul_(scale).view(part.shape).to(self.device)
        return True

    def _step(self, groups: list[list[Slot]]) -> None:
        settings = self.optimizer.param_groups
        params = [group["params"] for group in settings]
        try:
            self.stepping = True
            for group, slots in zip(settings, groups, strict=True):
                stand_ins = (self.parts[slot].stand_in for slot in slots)
                group["params"] = [stand_in for stand_in in stand_ins if stand_in.grad is not None]
            self.optimizer.step()
        finally:
            self.stepping = False
            for group, own in zip(settings, params, strict=True):
                group["params"] = own

    def _hand_over(self, slot: Slot) -> None:
        part = self.parts[slot]
        new = part.stand_in.data.reshape(-1).to(slot.device)
        self._empty(slot)
        if self.needs == "tensors":
            new = new if part.count else new.new_empty(slot.shape.numel())
            self._native.broadcast(to_capsule(new), part.owner, f"the update of {slot.label}")
        first, count = self._native.own_elements(slot.index)
        if count:
            old = _floats(self._native.copy_master(slot.index, False))
            own = new if self.needs == "elements" else new[first : first + count]
            self._native.set_subtrahend(slot.index, to_capsule(old.sub_(own)))

    def _empty(self, slot: Slot) -> None:
        stand_in = self.parts[slot].stand_in
        stand_in.grad, stand_in.data = None, self._nothing()

    def close(self) -> None:
        for part in self.parts.values():
            self.optimizer.state.pop(part.stand_in, None)


def _floats(capsule: Any) -> torch.Tensor:
    return from_capsule(capsule, torch.float32)
