"""The one set of changes to a Trainer in DeepSpeed's mode, whichever way it came to Shardline."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers.trainer
from torch import nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardline._alias.finder import install
from shardline._deepspeed.engine import DeepSpeedEngine, timed_forward_pass
from shardline._deepspeed.zero_init import Init
from shardline._hf import loading, restarts, saving, start, tensor_ranks
from shardline._hf.accelerator import EngineAccelerator, building_accelerator
from shardline._hf.arguments import add_plugin
from shardline._hf.config import TrainerConfig, nested
from shardline._hf.optimizers import fused_in_place
from shardline._hf.run import Run, attached_engine, engine_if_any, reading_alone
from shardline._hf.trl import hash_shards_too


class TrainerMixin(saving.SavingMixin):
    """Goes before transformers.Trainer, or a subclass, among a class's bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._shardline_is_building = True
        try:
            super().__init__(*args, **kwargs)
        except BaseException as error:
            loading.end(error)
            raise
        finally:
            self._shardline_is_building = False
            _stop_sharding_new_models(self)
        loading.end()

    @property
    def engine(self) -> DeepSpeedEngine | None:
        """Once the Trainer has trained or evaluated. A subclass may use the name for its own."""
        return vars(self)["engine"] if "engine" in vars(self) else engine_if_any(self)

    @engine.setter
    def engine(self, value: Any) -> None:
        self.__dict__["engine"] = value

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        is_ours = getattr(args, "_shardline", None) is not None
        if is_ours and args.deepspeed_plugin is None:  # An earlier release has stored them.
            add_plugin(args)
        plugin = getattr(args, "deepspeed_plugin", None)
        self._shardline = None if plugin is None else Run(TrainerConfig.of(args))
        if plugin is None or self._shardline is None:
            super().create_accelerator_and_postprocess()
            return
        install()
        loading.end()  # transformers shards what TRL loads from here on.
        hash_shards_too(type(self))
        config = self._shardline.config
        config.model_tensor_size = tensor_ranks.tensor_size_of(getattr(self, "model", None), config)
        with (
            tensor_ranks.hidden_from_accelerate(self),
            building_accelerator(plugin, leaves_no_trace=is_ours) as state,
            # transformers refuses the two together, since DeepSpeed cannot load such a checkpoint.
            mock.patch.object(args, "save_only_model", False),
        ):
            super().create_accelerator_and_postprocess()
        config.share(plugin, args)
        plugin.set_deepspeed_weakref()  # Models that are loaded from now on go by a copy of it.
        evaluation = functools.partial(config.for_evaluation, args)
        EngineAccelerator.take_over(self.accelerator, state, evaluation, wraps=not is_ours)
        if config.tensor_size > 1:
            tensor_ranks.share_batches(self, config.tensor_size)
        if not vars(self).get("_shardline_is_building"):
            _stop_sharding_new_models(self)

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """With it, the Trainer would leave a model that came split to reduce its own gradients."""
        return not self._shardline and vars(self).get("_shardline_came_split", False)

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        self._shardline_came_split = value

    def get_tp_size(self) -> int:
        return self._shardline.config.tensor_size if self._shardline else super().get_tp_size()

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """The engine's gradients need no special care."""
        return not self._shardline and super()._has_mixed_mesh_grads(model)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not self._shardline:  # The engine moves only this rank's share.
            super()._move_model_to_device(model, device)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        config = self._shardline.config if self._shardline else None
        if config and (model := getattr(self, "model", None)) is not None:
            self.accelerator.destroy_engine(model)
        filled = nested(config.filled(self.args)) if config else None
        with Init(config_dict_or_path=filled, enabled=bool(config and config.shards_weights)):
            built: nn.Module = super().call_model_init(trial)
        return built

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """A script may call it before `train`."""
        with fused_in_place(self.args) if self._shardline else contextlib.nullcontext():
            return super().create_optimizer(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._shardline:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        run, handler = self._shardline, self.callback_handler

        def deepspeed_init(trainer: Any, num_training_steps: int) -> tuple[Any, Any]:
            trainer._shardline.resumes_from = run.found  # A search may have made a new Run.
            return start.deepspeed_init(trainer, num_training_steps)

        on_train_begin = handler.on_train_begin

        def begin(*args: Any, **kwargs: Any) -> Any:
            attached_engine(self)  # The Trainer has put what `prepare` gave in its place.
            return on_train_begin(*args, **kwargs)

        with (
            saving.resuming(self, resume_from_checkpoint) as path,
            fused_in_place(self.args, run.found),
            mock.patch.object(handler, "on_train_begin", begin),
            mock.patch.multiple(
                transformers.trainer,
                deepspeed_init=deepspeed_init,
                deepspeed_load_checkpoint=functools.partial(saving.load_checkpoint, self),
            ),
            mock.patch.object(handler, "on_save", reading_alone(self)(handler.on_save)),
        ):
            return super().train(path, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(restarts.Restarted):
            return super()._inner_training_loop(*args, **kwargs)
        run = self._shardline
        assert run is not None and run.restored is not None
        with contextlib.ExitStack() as stack:
            if isinstance(state := restarts.restored_state(run.restored), Path):
                path = stack.enter_context(saving.resuming(self, state))
            else:
                path = str(found := stack.enter_context(restarts.directory_with(state)))
                run.found = found
            return super()._inner_training_loop(*args, **kwargs | {"resume_from_checkpoint": path})

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        engine = self.accelerator.training_engine if self._shardline else None
        if engine is not None and not self.accelerator.sync_gradients:
            engine.step()  # Ends the micro-step. The optimizer's `step` ends the window's last.
        return loss

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        """The model may be called past the engine."""
        engine = engine_if_any(self)
        forward_pass = _autocast(self)
        if engine is not None and not self.accelerator.wraps_models:
            forward_pass = timed_forward_pass(engine)
        with super().compute_loss_context_manager(), forward_pass:
            yield

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Before training, transformers would refuse below stage 3, and at 3 spoil the config."""
        if self._shardline:
            attached_engine(self)
        return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with _autocast(self):
            return super().prediction_step(*args, **kwargs)


def _autocast(trainer: Any) -> Any:
    return trainer.accelerator.autocast() if trainer._shardline else contextlib.nullcontext()


def _stop_sharding_new_models(trainer: Any) -> None:
    """With shardline.hf's arguments, one rank alone may load a model once the Trainer exists."""
    if getattr(vars(trainer).get("args"), "_shardline", None) is not None:
        unset_hf_deepspeed_config()
