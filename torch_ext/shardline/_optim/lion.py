"""Lion, of Chen et al., "Symbolic Discovery of Optimization Algorithms"."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer


class Lion(Optimizer):
    """Moves each weight by the rate, against the sign of its gradient mixed with the momentum.

    An engine's fused update takes the place of `step`.
    """

    zero_sign = 0  # The sign that a mixture of exactly zero has.

    def __init__(
        self,
        params: Any,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and all(0 <= beta <= 1 for beta in betas)):
            raise ValueError(
                "Lion needs `lr` and `weight_decay` of 0 or more, and `betas` from 0 to 1"
            )
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                lr, (beta1, beta2) = float(group["lr"]), group["betas"]
                for param in (param for param in group["params"] if param.grad is not None):
                    if "exp_avg" not in (state := self.state[param]):
                        state["exp_avg"] = torch.zeros_like(param)
                    mixed = (state["exp_avg"] * beta1).add_(param.grad, alpha=1 - beta1)
                    sign = mixed.sign().masked_fill_(mixed == 0, self.zero_sign)
                    param.mul_(1 - lr * group["weight_decay"]).sub_(sign, alpha=lr)
                    state["exp_avg"].mul_(beta2).add_(param.grad, alpha=1 - beta2)
        return loss
