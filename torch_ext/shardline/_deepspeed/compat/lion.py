"""DeepSpeed's Lion classes. Its two kernels differ from the paper, and from each other, only where
the mixed gradient is exactly zero: both still move the weight, in opposite directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._deepspeed.compat.helpers import no_effect
from shardline._optim.optimizers import needs

__all__ = ["DeepSpeedCPULion", "FusedLion"]


class _Lion(Optimizer):
    def __init__(
        self, params: Any, lr: float, betas: tuple[float, float], weight_decay: float
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and all(0 <= beta <= 1 for beta in betas)):
            raise ValueError(
                "Lion needs `lr` and `weight_decay` of 0 or more, and `betas` from 0 to 1"
            )
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _falls(self, mixed: torch.Tensor) -> torch.Tensor:
        """Where the weight goes down."""
        raise NotImplementedError

    @needs("elements")
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        self._update(param, param.grad, group)
        return loss

    def _update(self, param: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state, lr, (beta1, beta2) = self.state[param], float(group["lr"]), group["betas"]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(param)
        average = state["exp_avg"]
        falls = self._falls((average * beta1).add_(gradient, alpha=1 - beta1))
        param.mul_(1 - lr * group["weight_decay"]).add_(torch.where(falls, -lr, lr))
        average.mul_(beta2).add_(gradient, alpha=1 - beta2)


class FusedLion(_Lion):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _falls(self, mixed: torch.Tensor) -> torch.Tensor:
        return mixed > 0


class DeepSpeedCPULion(_Lion):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)
        if not fp32_optimizer_states:
            no_effect("`fp32_optimizer_states`", "the state goes with the fp32 master weights")

    def _falls(self, mixed: torch.Tensor) -> torch.Tensor:
        return ~mixed.signbit()
