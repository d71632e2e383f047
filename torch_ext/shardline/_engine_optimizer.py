"""The optimizer that `initialize` returns."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch.optim import Optimizer

from shardline._trainer import Trainer, refuse_state_dict, refuse_step


class EngineOptimizer(Optimizer):
    """Shares its parameter groups with `optimizer`, so a scheduler may hold either."""

    def __init__(self, optimizer: Optimizer, trainer: Trainer) -> None:
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer = optimizer
        self.param_groups = optimizer.param_groups
        self._trainer = trainer
        self.register_state_dict_pre_hook(refuse_state_dict)
        self.register_load_state_dict_pre_hook(refuse_state_dict)

    @property
    def loss_scale(self) -> float:
        return self._trainer.loss_scale

    cur_scale = loss_scale

    @property
    def overflow(self) -> bool:
        """Whether the last update was skipped."""
        return self._trainer.skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As the engine's `zero_grad`. A gradient is always absent afterwards, never zero."""
        self._trainer.discard_gradients()

    def step(self, closure: Callable[[], Any] | None = None) -> NoReturn:
        refuse_step()
