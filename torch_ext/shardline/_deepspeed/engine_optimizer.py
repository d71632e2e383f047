"""The optimizer that `initialize` returns."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from shardline._deepspeed.errors import lacks_attribute
from shardline._deepspeed.progress import MicroSteps
from shardline._native import StepState
from shardline._optim.managed import refuse_step
from shardline._optim.step_call import has_wrapper
from shardline._session.session import Session

_OWN_ATTRIBUTES = ("optimizer", "step", "_session", "_engine_step", "_update")


class LossScaler:
    """Shows the engine's loss scale and its rules. Nothing can be assigned."""

    __slots__ = ("_session",)

    def __init__(self, session: Session[MicroSteps]) -> None:
        self._session = session

    @property
    def loss_scale(self) -> float:
        return self._session.loss_scale

    cur_scale = loss_scale

    @property
    def dynamic(self) -> bool:
        return self._session.scales_loss and self._session.options.loss_scale.dynamic

    @property
    def scale_window(self) -> int:
        return self._session.options.loss_scale.window

    @property
    def min_scale(self) -> float:
        return self._session.options.loss_scale.minimum

    @property
    def cur_iter(self) -> int:
        """The updates since `initialize`, the skipped ones included."""
        return self._session.window.updates


class EngineOptimizer(Optimizer):
    """Stands for `optimizer`, whose state, groups, hooks, methods and attributes it has.

    Only `step` is its own.
    """

    def __init__(
        self, optimizer: Optimizer, session: Session[MicroSteps], step: Callable[[], None]
    ) -> None:
        self.optimizer = optimizer
        self._session = session
        self._engine_step = weakref.WeakMethod(step)
        self._update: Callable[[], None] | None = None  # While the engine calls `step`.

    def __getattr__(self, name: str) -> Any:
        if name in _OWN_ATTRIBUTES:
            raise AttributeError(name)
        try:
            return getattr(self.optimizer, name)
        except AttributeError:
            if hasattr(type(self.optimizer), name):  # Its own property has failed.
                raise
            raise lacks_attribute("optimizer", name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        # A wrapper around one of the methods below would call itself if it were passed on.
        if name in _OWN_ATTRIBUTES or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name) if name in vars(self) else delattr(self.optimizer, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.optimizer)})

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has no engine."""
        return self.optimizer.__reduce_ex__(1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer.__setstate__(state)

    @property
    def loss_scale(self) -> float:
        return self._session.loss_scale

    cur_scale = loss_scale

    @property
    def loss_scaler(self) -> LossScaler:
        return LossScaler(self._session)

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    def needs_scaler(self) -> bool:
        """Whether a `backward()` of your own must start from `engine.scale(loss)`."""
        return self._session.scales_loss

    @property
    def overflow(self) -> bool:
        """Whether the last update was skipped."""
        return self._session.skipped

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.optimizer.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.optimizer.load_state_dict(state_dict, *args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """As the engine's `zero_grad`, for the optimizer's parameters."""
        self.optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> None:  # type: ignore[override]
        """After the window's last backward pass: the engine's `step`, without the scheduler."""
        step, session = self._engine_step(), self._session
        if closure is not None:
            raise RuntimeError(
                "optimizer.step() takes no closure: call engine.backward(loss), then engine.step()"
            )
        is_due = session.saw_backward or session.window.framework_boundary is not None
        if self._update is not None:
            update, self._update = self._update, None
            update()
        elif step is not None and is_due and session.window.is_boundary():
            step()
        else:
            refuse_step()


def update_through(optimizer: EngineOptimizer) -> StepState:
    """The session's update, within any wrapper that the user has assigned to `optimizer.step`."""
    session, results = optimizer._session, list[StepState]()
    if not has_wrapper(optimizer):
        return session.update()
    optimizer._update = lambda: results.append(session.update())
    try:
        optimizer.step()
    finally:
        optimizer._update = None
    return results[0] if results else session.update(drop=True)
