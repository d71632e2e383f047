"""DeepSpeed's Adam and Adagrad. They are torch's, and the engine has its own kernel for Adam."""

from typing import Any

from torch.optim import Adagrad, Adam

from shardline._deepspeed.compat.helpers import no_effect
from shardline._deepspeed.optimizers import set_bias_correction

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class FusedAdam(Adam):
    """`set_grad_none` changes nothing in DeepSpeed either: its `zero_grad` gives None anyway."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        settings = (lr, betas, eps, weight_decay, amsgrad)
        super().__init__(params, *settings, decoupled_weight_decay=adam_w_mode)
        set_bias_correction(self, bias_correction)


class DeepSpeedCPUAdam(Adam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        settings = (lr, betas, eps, weight_decay, amsgrad)
        super().__init__(model_params, *settings, decoupled_weight_decay=adamw_mode)
        set_bias_correction(self, bias_correction)
        if not fp32_optimizer_states:
            no_effect("`fp32_optimizer_states`", "see config key 'bf16.bf16_optimizer_states'")


class DeepSpeedCPUAdagrad(Adagrad):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr=lr, eps=eps, weight_decay=weight_decay)
        if amsgrad or not fp32_optimizer_states:
            no_effect("`amsgrad` or `fp32_optimizer_states`", "Adagrad has one sum, in fp32")
