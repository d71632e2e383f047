"""The accelerator through which the Trainer's own loop drives the engine.

Accelerate updates the weights within `backward` for DeepSpeed, and ignores the optimizer's `step`.
A callback then finds no gradients, and a subclass with a backward pass of its own never trains.
This accelerator keeps the order of DDP, and is in DeepSpeed's mode in all else.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import accelerate
import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils.deepspeed import DeepSpeedEngineWrapper
from torch import nn
from torch.utils.data import DataLoader

from shardline._alias.accelerate_state import is_switched_on
from shardline._alias.initialize import initialize, is_live
from shardline._checkpoint.mapped_state import is_split, mapped_state_dict
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._deepspeed.library_methods import show_given_config
from shardline._params.tensors import local_of

_SWITCH = "ACCELERATE_USE_DEEPSPEED"


@contextlib.contextmanager
def building_accelerator(plugin: Any, leaves_no_trace: bool) -> Iterator[dict[str, Any]]:
    """Goes around `Accelerator(...)`, and then has that one's state in the dict that it gave.

    Accelerate has one state for the process. It would refuse a second Trainer with these arguments,
    and the next arguments would change it under the first. If the block `leaves_no_trace`, Trainers
    and accelerators without a plugin do not find themselves in DeepSpeed's mode afterwards.
    """
    shared, own = AcceleratorState._shared_state, dict[str, Any]()
    leaves_no_trace = leaves_no_trace and not is_switched_on(_SWITCH)
    if leaves_no_trace or shared.get("deepspeed_plugins") is plugin:
        shared.clear()
    kind = PartialState().distributed_type
    try:
        yield own
        own.update(shared)
    finally:
        if leaves_no_trace:
            os.environ.pop(_SWITCH, None)
            PartialState().distributed_type = kind
        if leaves_no_trace and shared:
            shared.update(distributed_type=kind, deepspeed_plugins=None, _mixed_precision="no")


class EngineAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """A subclass with a loop of its own, which prepares its optimizer itself, gets Accelerate's."""

    # By the model's id.
    engines: dict[int, DeepSpeedEngine]
    training_engine: DeepSpeedEngine | None
    # Once: takes the model, the optimizer and maybe the scheduler, and returns all three prepared.
    start_training: Callable[..., tuple[Any, Any, Any]] | None
    # With DeepSpeed, a Trainer's methods get the engine as `model`. With shardline.hf they do not.
    wraps_models: bool
    deepspeed_engine_wrapped: Any
    _evaluation_config: Callable[[], dict[str, Any]]

    @classmethod
    def take_over(
        cls,
        accelerator: Any,
        state: dict[str, Any],
        evaluation: Callable[[], dict[str, Any]],
        wraps: bool,
    ) -> None:
        """The Trainer names the class that it builds, and keeps methods of the instance."""
        accelerator.__class__ = cls
        accelerator.state.__dict__ = state
        accelerator.engines, accelerator.wraps_models = {}, wraps
        accelerator.training_engine = accelerator.start_training = None
        accelerator.deepspeed_config = accelerator.state.deepspeed_plugin.deepspeed_config
        accelerator._evaluation_config = evaluation

    def live_engines(self) -> dict[int, DeepSpeedEngine]:
        """Another Trainer, or another module with the same weights, may have ended some."""
        self.engines = {key: engine for key, engine in self.engines.items() if is_live(engine)}
        return self.engines

    def engine_of(self, model: nn.Module) -> DeepSpeedEngine:
        """Collective. If the model has none, it gets one that only evaluates."""
        if isinstance(model, DeepSpeedEngine):
            return model
        if id(model) not in self.live_engines():
            self.engines[id(model)] = self.start_engine(model, config=self._evaluation_config())
        return self.engines[id(model)]

    def start_engine(self, model: nn.Module, **arguments: Any) -> DeepSpeedEngine:
        """Collective."""
        engine: DeepSpeedEngine = initialize(model=model, **arguments)[0]
        show_given_config(engine, always=self.wraps_models)
        return engine

    def prepared(self, model: nn.Module) -> nn.Module:
        """Collective. What the Trainer is to call."""
        engine = self.engine_of(model)
        return engine if self.wraps_models else model

    def train_with(self, model: nn.Module, engine: DeepSpeedEngine) -> None:
        """From now on the Trainer ends the engine's windows, and divides its losses."""
        self.engines[id(model)] = self.training_engine = engine
        self.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
        session, state = session_of(engine), self.gradient_state
        session.window.framework_boundary = lambda: bool(state.sync_gradients)
        session.scaler.averages_users_passes = False

    def destroy_engine(self, model: nn.Module) -> None:
        if (engine := self.engines.pop(id(model), None)) is not None:
            engine.destroy()

    def free_memory(self, *objects: Any) -> Any:
        """The engine stays, since a second `train` goes on with its optimizer's state."""
        with mock.patch.object(self, "deepspeed_engine_wrapped", None):
            return super().free_memory(*objects)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        if all(isinstance(arg, nn.Module | DataLoader) for arg in args):
            prepared = tuple(
                self.prepared(arg) if isinstance(arg, nn.Module) else self.prepare_data_loader(arg)
                for arg in args
            )
            for loader in (item for item in prepared if not isinstance(item, nn.Module)):
                loader._is_accelerate_prepared = True  # Or a second call would split it again.
            return prepared if len(prepared) > 1 else prepared[0]
        if (start := self.start_training) is not None:
            self.start_training = None
            return start(*args)[: len(args)]
        if any(isinstance(arg, nn.Module) for arg in args):
            self.training_engine = self.deepspeed_engine_wrapped = None
        result = super().prepare(*args, device_placement=device_placement)
        self.engines |= {id(e.module): e for e in self._models if isinstance(e, DeepSpeedEngine)}
        return result

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self.engine_of(model)
        return model

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if self.training_engine is not None:
            steps = self.gradient_accumulation_steps  # It is 1 where the Trainer has divided.
            loss = loss / steps if steps > 1 else loss
            self.training_engine.backward(loss, **kwargs | {"scale_wrt_gas": False})
        elif self.deepspeed_engine_wrapped is None:
            raise RuntimeError("gradients are taken only within trainer.train()")
        else:
            super().backward(loss, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """The engine goes by the boundary."""
        yield

    @contextlib.contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """As the config's `torch_autocast` says."""
        engine = next(iter(self.live_engines().values()), None)
        with contextlib.nullcontext() if engine is None else session_of(engine).precision():
            yield

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Where the update will clip in this very way, it only tells the norm, which is faster."""
        if (engine := self.training_engine) is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        session = session_of(engine)
        params = [parameters] if torch.is_tensor(parameters) else list(parameters)
        trained = {id(h.param) for h in session.handles if session.trains(h)}
        wanted = (param for param in params if param.requires_grad or id(param) in trained)
        counted = {id(param) for param in wanted if local_of(param).numel()}
        limits = (session.options.max_norm or math.inf, math.inf)
        if norm_type == 2 and max_norm in limits and counted == trained:
            norm = torch.tensor(session.preview().gradient_norm)
        else:
            norm = torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type)
        engine._grad_norm = float(norm)  # transformers 4 asks the engine, before the update.
        return norm

    @property
    def optimizer_step_was_skipped(self) -> bool:
        if self.training_engine is None:
            return bool(super().optimizer_step_was_skipped)
        return not self.training_engine.was_step_applied()

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """If weights are sharded or split it is collective, and empty on all ranks but one."""
        session = session_of(self.engine_of(model))
        if not is_split(session) and not any(handle.sharded for handle in session.handles):
            return session.model.state_dict()
        return mapped_state_dict(session) or {}
