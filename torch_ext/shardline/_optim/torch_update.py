"""Runs an optimizer that has no fused update, on fp32 proxies for the parameters.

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
from shardline._optim.optimizers import known_needs
from shardline._options import Tier
from shardline._params.handle import ParamHandle
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import from_capsule, to_capsule
from shardline._util.fail_together import fail_together

_LABEL = "the optimizer's step"


@dataclasses.dataclass
class Part:
    """What this rank's optimizer has of one parameter."""

    proxy: nn.Parameter  # It has elements only during a step.
    first: int
    count: int
    shape: list[int]
    # Of the ranks that have these elements, the one whose values count.
    owner: int


class TorchUpdate:
    """By its `needs`, a rank gets its shards, its share of whole tensors, or all of them."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime) -> None:
        self.optimizer = optimizer
        options = runtime.options
        self.needs: str = options.optimizer_needs or known_needs(optimizer) or "model"
        if self.needs == "elements" and options.reproducible:
            self.needs = "tensors"  # torch's rounding may depend on where a tensor is cut.
        offloads = options.offload_state.tier is not Tier.DEVICE
        self.device = torch.device("cpu") if offloads else runtime.device
        self.parts: dict[ParamHandle, Part] = {}
        self.stepping = False
        self._native = runtime.native
        self._rendezvous = runtime.connection.rendezvous
        self._rank = runtime.rank
        self._loads = [0] * runtime.ranks

    def add(self, handle: ParamHandle) -> None:
        numel, shape = handle.shape.numel(), list(handle.shape)
        if self.needs == "elements":
            first, count = self._native.own_elements(handle.index)
            owner, shape = (self._rank if first else 0), [count] if shape else []
        else:
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += numel
            first, count = 0, numel if self.needs == "model" or owner == self._rank else 0
        proxy = nn.Parameter(self._nothing())
        # Some optimizers go by the user's marks on a parameter.
        vars(proxy).update({k: v for k, v in vars(handle.param).items() if k[0] != "_"})
        part = self.parts[handle] = Part(proxy, first, count, shape, owner)
        if (state := self.optimizer.state.pop(handle.param, None)) and count:  # As Adagrad's.
            self.optimizer.state[proxy] = {k: self._cut(handle, part, v) for k, v in state.items()}

    def _cut(self, handle: ParamHandle, part: Part, value: Any) -> Any:
        if not torch.is_tensor(value) or value.shape != handle.shape:
            return value
        own = value.reshape(-1)[part.first : part.first + part.count].view(part.shape)
        return own.to(self.device if value.dim() else value.device, torch.float32, copy=True)

    def _nothing(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self.device)

    def prepare(self, groups: list[list[ParamHandle]]) -> _native.Hyperparameters:
        """Collective. Replaces the gradients by the changes, and returns what applies those."""
        self._compare_rates()
        decision = self._native.preview_step()
        if not decision.skipped:
            handles = [handle for group in groups for handle in group]
            try:
                present = [
                    handle for handle in handles if self._fill(handle, decision.gradient_scale)
                ]
                with fail_together(self._native, _LABEL):
                    self._step(groups)
                for handle in present:
                    self._hand_over(handle)
            finally:
                for handle in handles:
                    self._empty(handle)
        subtract = _native.Hyperparameters()
        subtract.algorithm, subtract.learning_rate = _native.Algorithm.ASSIGN, 1.0
        return subtract

    def _compare_rates(self) -> None:
        rates = repr([group.get("lr") for group in self.optimizer.param_groups])
        sums = self._native.exchange([zlib.crc32(rates.encode())], "the comparison of optimizers")
        if ranks := [rank for rank, value in enumerate(sums) if value != sums[0]]:
            other, first = self._rendezvous.name(ranks[:1]), self._rendezvous.name([0])
            raise RuntimeError(f"the learning rates of {other} differ from those of {first}")

    def _fill(self, handle: ParamHandle, scale: float) -> bool:
        part, whole = self.parts[handle], self.needs != "elements"
        if (gradient := self._native.read_gradient(handle.index, whole)) is None:
            return False
        master = self._native.read_master(handle.index, whole)
        if part.count:
            part.proxy.data = _floats(master).view(part.shape).to(self.device)
            part.proxy.grad = _floats(gradient).mul_(scale).view(part.shape).to(self.device)
        return True

    def _step(self, groups: list[list[ParamHandle]]) -> None:
        settings = self.optimizer.param_groups
        params = [group["params"] for group in settings]
        try:
            self.stepping = True
            for group, handles in zip(settings, groups, strict=True):
                proxies = (self.parts[handle].proxy for handle in handles)
                group["params"] = [proxy for proxy in proxies if proxy.grad is not None]
            self.optimizer.step()
        finally:
            self.stepping = False
            for group, own in zip(settings, params, strict=True):
                group["params"] = own

    def _hand_over(self, handle: ParamHandle) -> None:
        part = self.parts[handle]
        new = part.proxy.data.reshape(-1).to(handle.device)
        self._empty(handle)
        if self.needs == "tensors":
            new = new if part.count else new.new_empty(handle.shape.numel())
            self._native.broadcast(to_capsule(new), part.owner, f"the update of {handle.label}")
        first, count = self._native.own_elements(handle.index)
        if count:
            own = new if self.needs == "elements" else new[first : first + count]
            self._native.set_next_weight(handle.index, to_capsule(own))

    def _empty(self, handle: ParamHandle) -> None:
        proxy = self.parts[handle].proxy
        proxy.grad, proxy.data = None, self._nothing()

    def close(self) -> None:
        for part in self.parts.values():
            self.optimizer.state.pop(part.proxy, None)


def _floats(capsule: Any) -> torch.Tensor:
    return from_capsule(capsule, torch.float32)
