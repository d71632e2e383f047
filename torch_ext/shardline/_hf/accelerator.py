"""The accelerator through which the Trainer's own loop drives the engine."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from torch import nn

from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._deepspeed.initialize import initialize
from shardline._hf.weights import whole_state_dict


class EngineAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Models stay unwrapped, since code around the Trainer looks into them."""

    # By the model's id.
    engines: dict[int, DeepSpeedEngine]
    training_engine: DeepSpeedEngine | None
    _evaluation_config: Callable[[], dict[str, Any]]

    @classmethod
    def take_over(cls, accelerator: Any, evaluation_config: Callable[[], dict[str, Any]]) -> None:
        """The Trainer names the class that it builds, and keeps methods of the instance."""
        accelerator.__class__ = cls
        accelerator.engines, accelerator.training_engine = {}, None
        accelerator._evaluation_config = evaluation_config

    def engine_of(self, model: nn.Module) -> DeepSpeedEngine:
        """Collective. If the model has none, it gets one that only evaluates."""
        if id(model) not in self.engines:
            self.engines[id(model)] = initialize(model=model, config=self._evaluation_config())[0]
        return self.engines[id(model)]

    def train_with(self, model: nn.Module, engine: DeepSpeedEngine) -> None:
        """From now on the Trainer ends the engine's windows, and divides its losses."""
        self.engines[id(model)] = self.training_engine = engine
        session, state = session_of(engine), self.gradient_state
        session.window.framework_boundary = lambda: bool(state.sync_gradients)
        session.scaler.averages_users_passes = False

    def destroy_engine(self, model: nn.Module) -> None:
        if (engine := self.engines.pop(id(model), None)) is not None:
            engine.destroy()

    @property
    def _engine(self) -> DeepSpeedEngine:
        if self.training_engine is None:
            raise RuntimeError("gradients are taken only within trainer.train()")
        return self.training_engine

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self.engine_of(model)
        return model

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """The Trainer has divided the loss already."""
        self._engine.backward(loss, **kwargs | {"scale_wrt_gas": False})

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """The engine goes by the boundary."""
        yield

    @contextlib.contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """As the config's `torch_autocast` says."""
        engine = next(iter(self.engines.values()), None)
        with contextlib.nullcontext() if engine is None else session_of(engine).precision():
            yield

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Where the update will clip in this very way, it only tells the norm, which is faster."""
        session = session_of(self._engine)
        params = [parameters] if torch.is_tensor(parameters) else list(parameters)
        trained = {id(h.param) for h in session.handles if session.trains(h)}
        counted = {id(param) for param in params if param.requires_grad or id(param) in trained}
        limits = (session.options.max_norm or math.inf, math.inf)
        if norm_type == 2 and max_norm in limits and counted == trained:
            return torch.tensor(session.preview().gradient_norm)
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return not self._engine.was_step_applied()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Collective. It is empty on all ranks but the first."""
        return whole_state_dict(session_of(self.engine_of(model)))
