"""DeepSpeed's Lion classes. Its two kernels differ from the paper, and from each other, only where
the mixed gradient is exactly zero: both still move the weight, in opposite directions."""

from typing import Any

from shardline._deepspeed.compat.helpers import no_effect
from shardline._optim.lion import Lion

__all__ = ["DeepSpeedCPULion", "FusedLion"]


class FusedLion(Lion):
    zero_sign = -1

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


class DeepSpeedCPULion(Lion):
    zero_sign = 1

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
