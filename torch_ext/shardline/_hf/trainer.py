"""Has a Trainer train, evaluate and save with a session.

DeepSpeed's engine is in the path only where `trainer.engine` or the config promises something: its
counters, timers, logs, checkpoints and compile passes. All else goes to the session directly.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from shardline._deepspeed.engine import DeepSpeedEngine, timed_forward_pass
from shardline._deepspeed.engine_optimizer import EngineOptimizer
from shardline._deepspeed.initialize import initialize
from shardline._deepspeed.zero_init import Init
from shardline._hf import loading
from shardline._hf.accelerator import EngineAccelerator
from shardline._hf.arguments import ArgumentsMixin
from shardline._hf.config import TrainerConfig, nested
from shardline._hf.saving import SavingMixin
from shardline._hf.trl import hashing_of_shards


class TrainerMixin(SavingMixin):
    """Goes before transformers.Trainer, or a subclass, among a class's bases."""

    optimizer: Any
    _created_lr_scheduler: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A subclass may look at the arguments before it calls transformers' constructor.
        ours = [given for given in (*args, *kwargs.values()) if isinstance(given, ArgumentsMixin)]
        config = ours[0]._shardline if ours else None
        if config:
            config.has_trainer = True
        try:
            with hashing_of_shards(type(self)) if config else contextlib.nullcontext():
                super().__init__(*args, **kwargs)
        except BaseException as error:
            loading.end(error)
            raise
        loading.end()
        self._given_optimizer = self.optimizer

    @property
    def engine(self) -> DeepSpeedEngine | None:
        return self.accelerator.engines.get(id(self.model)) if self._shardline else None

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.deepspeed and not isinstance(self.args, ArgumentsMixin):
            raise ValueError("`args` must be a shardline.hf.TrainingArguments, or have its mixin")
        self._shardline: TrainerConfig | None = getattr(self.args, "_shardline", None)
        if self._shardline:
            self._shardline.has_trainer = True
        super().create_accelerator_and_postprocess()
        if self._shardline:
            config = functools.partial(self._shardline.for_evaluation, self.args)
            EngineAccelerator.take_over(self.accelerator, config)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        own = {"mixed_precision": "no", "cpu": self.args.use_cpu}
        return arguments | own if self._shardline else arguments

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._shardline:
            super()._move_model_to_device(model, device)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        config, model = self._shardline, getattr(self, "model", None)
        if config and model is not None:
            self.accelerator.destroy_engine(model)
        filled = nested(config.filled(self.args)) if config else None
        with Init(config_dict_or_path=filled, enabled=bool(config and config.shards_weights)):
            built: nn.Module = super().call_model_init(trial)
        return built

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        if not (config := self._shardline):
            return super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        if resume_from_checkpoint is None:
            with self._optimizer_state_kept():
                self._start_engine(config, max_steps)
        else:
            self._start_engine(config, max_steps)
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self.model_wrapped = self.model
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _start_engine(self, config: TrainerConfig, max_steps: int) -> None:
        settings = config.for_training(self.args, max_steps)
        self.accelerator.destroy_engine(self.model)
        if isinstance(self.optimizer, EngineOptimizer):
            self.optimizer = self._given_optimizer
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        if not config.has("optimizer"):
            self.create_optimizer()
        if self._looks_after_clipping():
            settings["gradient_clipping"] = 0  # The accelerator then clips `param.grad` itself.
        engine = initialize(
            model=self.model,
            model_parameters=[param for param in self.model.parameters() if param.requires_grad],
            optimizer=self.optimizer,
            lr_scheduler=self.lr_scheduler,
            config=settings,
        )[0]
        self.accelerator.train_with(self.model, engine)
        self.optimizer = engine.optimizer
        self._created_lr_scheduler = self.lr_scheduler is None
        self.lr_scheduler = engine.lr_scheduler
        self.create_scheduler(num_training_steps=max_steps)
        engine.lr_scheduler = self.lr_scheduler  # For checkpoints. The Trainer steps it.
        if self._has_callback("on_optimizer_step"):
            _keep_gradients_past_step(self.optimizer)
        self._compile(engine, config)

    def _has_callback(self, event: str) -> bool:
        hooks = (getattr(callback, event) for callback in self.callback_handler.callbacks)
        idle = getattr(transformers.TrainerCallback, event)
        return any(getattr(hook, "__func__", None) is not idle for hook in hooks)

    def _looks_after_clipping(self) -> bool:
        """Whether the user's code runs between the Trainer's clipping and its `zero_grad`."""
        clips = getattr(self._clip_grad_norm, "__func__", None)
        return (
            self._has_callback("on_pre_optimizer_step")
            or self._has_callback("on_optimizer_step")
            or clips is not transformers.Trainer._clip_grad_norm
            or bool(getattr(self.optimizer, "_optimizer_step_pre_hooks", None))
        )

    def _compile(self, engine: DeepSpeedEngine, config: TrainerConfig) -> None:
        if self.args.torch_compile or config.values.get("compile.deepcompile") is True:
            mode = {"mode": self.args.torch_compile_mode} if self.args.torch_compile_mode else {}
            engine.compile(self.args.torch_compile_backend or "inductor", mode)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if (engine := self.engine) is not None and not self.accelerator.sync_gradients:
            engine.step()  # Ends the micro-step. The optimizer's `step` ends the window's last.
        return loss

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        engine = self.engine
        with (
            super().compute_loss_context_manager(),
            contextlib.nullcontext() if engine is None else timed_forward_pass(engine),
        ):
            yield

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.autocast() if self._shardline else contextlib.nullcontext():
            return super().prediction_step(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's DPO runs the model before anything has prepared it."""
        if self._shardline:
            loading.end()
            self.accelerator.engine_of(self.ref_model or self.model)
        return super()._precompute_ref_logps(*args, **kwargs)

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        if (engine := self.engine) is not None and torch.is_tensor(data):
            dtype = engine.get_data_types()[0]
            return data.to(dtype) if data.is_floating_point() and dtype != torch.float32 else data
        return data


def _keep_gradients_past_step(optimizer: Any) -> None:
    """The update drops them, but a callback may look until the Trainer's `zero_grad`."""

    @functools.wraps(inner := optimizer.step)
    def step(*args: Any, **kwargs: Any) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        gradients = [param.grad for param in params]
        inner(*args, **kwargs)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient

    optimizer.step = step
