"""The optimizer that `initialize` returns."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from shardline._deepspeed.progress import MicroSteps
from shardline._session.session import Session, refuse_state_dict, refuse_step


class EngineOptimizer(Optimizer):
    """Shares its parameter groups with `optimizer`, so a scheduler may hold either."""

    def __init__(
        self, optimizer: Optimizer, session: Session[MicroSteps], step: Callable[[], None]
    ) -> None:
        super().__init__([{"params": []}], optimizer.defaults)
        self.optimizer = optimizer
        self.param_groups = optimizer.param_groups
        self._session = session
        self._step = weakref.WeakMethod(step)
        self.register_state_dict_pre_hook(refuse_state_dict)
        self.register_load_state_dict_pre_hook(refuse_state_dict)

    @property
    def loss_scale(self) -> float:
        return self._session.loss_scale

    cur_scale = loss_scale

    @property
    def overflow(self) -> bool:
        """Whether the last update was skipped."""
        return self._session.skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As the engine's `zero_grad`, for the optimizer's parameters."""
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """After the window's last backward pass: the engine's `step`, without the scheduler."""
        step, session = self._step(), self._session
        if step is None or closure or not (session.saw_backward and session.window.is_boundary()):
            refuse_step()
        step()
