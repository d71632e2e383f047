"""The Trainer's saving and resuming."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerState, trainer_utils
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from shardline._checkpoint.mapped_state import is_split, mapped_state_dict
from shardline._checkpoint.save_pretrained import streaming_files
from shardline._deepspeed.engine import session_of
from shardline._hf import checkpoints
from shardline._hf.config import timeout_of
from shardline._hf.conversion import load_frozen_adapters, resume_without_engine
from shardline._hf.run import Run, attached_engine, reading_alone, together
from shardline._job.rendezvous import Rendezvous
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed
from shardline._util.paths import expand

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


def find_checkpoint(trainer: Any, given: Any) -> Path | None:
    """Collective. Rank 0 decides."""
    if not given:
        return None
    rendezvous = Rendezvous.of_group(None, "resume")
    found = problem = None
    try:
        if rendezvous.rank == 0 and given is True:
            found = checkpoints.newest_complete(Path(trainer.args.output_dir))
        elif rendezvous.rank == 0:
            found = expand(given, "`resume_from_checkpoint`")
            if name := checkpoints.lacking(Path(found)):
                problem = (
                    f"{found!r} is no complete checkpoint: it has no {name!r}{checkpoints.HINT}"
                )
        if found and not problem:
            _check_sections(trainer._shardline, Path(found))
    except (OSError, ValueError) as error:
        problem = str(error)
    found, problem = rendezvous.exchange("path", [found, problem], timeout_of(trainer.args))[0]
    if problem:
        rendezvous.leave()
        raise ValueError(problem)
    return Path(found)


def _check_sections(run: Run, checkpoint: Path) -> None:
    for section in ("optimizer", "scheduler"):
        if run.config.has(section) and not checkpoints.has_engine_state(checkpoint):
            raise ValueError(
                f"{str(checkpoint)!r} has the state of the Trainer's own {section}. To resume "
                f"it, remove the section {section!r} from the config"
            )


def load_checkpoint(trainer: Any, _engine: Any, checkpoint: str, *_: Any, **__: Any) -> None:
    """For transformers' `deepspeed_load_checkpoint`. Of the best model, only the weights."""
    run, path, engine = trainer._shardline, Path(checkpoint), attached_engine(trainer)
    resumes, run.resumes_from = run.resumes_from is not None, None
    if checkpoints.has_engine_state(path):
        if not engine.load_checkpoint(path, load_module_only=not resumes)[0]:
            raise ValueError(f"{str(path)!r} has gone while it was being loaded")
        load_frozen_adapters(trainer.model, path)
    elif resumes:  # The weights were loaded before the engine started.
        state = torch.load(path / OPTIMIZER_NAME, map_location="cpu", weights_only=True)
        trainer.optimizer.load_state_dict(state)
        progress = TrainerState.load_from_json(str(path / TRAINER_STATE_NAME))
        engine.global_steps = progress.global_step
        engine.global_samples = engine.global_steps * engine.train_batch_size()
    else:
        trainer._load_from_checkpoint(str(path))


class SavingMixin(_Trainer):  # type: ignore[misc]
    _shardline: Run | None = None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not checkpoints.has_engine_state(Path(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
        elif not self._shardline:
            resume_without_engine(Path(checkpoint), self.model, self.optimizer, self.lr_scheduler)
        elif self.accelerator.training_engine is None:  # Otherwise the engine has the scheduler.
            super()._load_optimizer_and_scheduler(checkpoint)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._shardline:
            super().save_model(output_dir, _internal_call)
            return
        output_dir = expand(output_dir or self.args.output_dir, "`output_dir`")
        with contextlib.ExitStack() as stack:
            # Scripts call it on rank 0 alone where nothing needs gathering.
            params = self.model.parameters()
            is_sharded = any(isinstance(p, ShardedTensor) or is_distributed(p) for p in params)
            config = self._shardline.config
            is_sharded = is_sharded or config.shards_weights or config.tensor_size > 1
            if collective := _internal_call or is_sharded:
                _begin_together(self)
                stack.enter_context(together(self))
            state = self.accelerator.unwrap_model(self.model).state_dict()  # It holds no memory.
            if collective and is_split(session := session_of(attached_engine(self))):
                state = mapped_state_dict(session, hasattr(self.model, "peft_config"))
            elif collective:
                stack.enter_context(reading_alone(self))
            if self.args.should_save:
                with streaming_files():
                    self._save(output_dir, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            revision = getattr(self.args, "hub_revision", None)
            self.push_to_hub("Model save", **{"revision": revision} if revision else {})

    def _get_output_dir(self, trial: Any) -> str:
        staging = self._shardline and self._shardline.staging
        return str(staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not (self._shardline and self._shardline.staging):
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if not (run := self._shardline):
            super()._save_checkpoint(model, trial, *args, **kwargs)
            return
        state, directory = self.state, Path(self._get_output_dir(trial))
        name, best = f"checkpoint-{state.global_step}", state.best_model_checkpoint
        attached_engine(self)
        with together(self):
            if self.args.should_save:
                checkpoints.clear_staging(directory)
        try:
            run.staging = staging = checkpoints.staging_of(directory)
            with together(self):
                super()._save_checkpoint(model, trial, *args, **kwargs)
            # Early releases of transformers keep no best step.
            is_best = state.best_model_checkpoint == str(staging / name)
        finally:
            run.staging, state.best_model_checkpoint = None, best
        best_step = getattr(state, "best_global_step", state.global_step if is_best else None)
        if best_step == state.global_step or (directory / f"checkpoint-{best_step}").exists():
            state.best_model_checkpoint = str(directory / f"checkpoint-{best_step}")
        with together(self):
            if self.args.should_save:
                state.save_to_json(staging / name / TRAINER_STATE_NAME)
                if not self.args.save_only_model:
                    checkpoints.stop_other_trainers(staging / name)
                checkpoints.commit(directory, name)
                _rotate(self, str(directory))
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(directory / name))


def _begin_together(trainer: Any) -> None:
    try:
        session = session_of(attached_engine(trainer))
        session.serving.meet()
        session.settle_weights()
    except RuntimeError as error:
        error.add_note(
            "At stage 3 and with tensor parallelism every rank must call `save_model`. Rank 0 "
            "writes the files."
        )
        raise


def _rotate(trainer: Any, directory: str) -> None:
    if rotate := getattr(trainer_utils, "rotate_checkpoints", None):
        limit, best = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
        rotate(directory, limit, best, use_mtime=True)
    else:  # It was the Trainer's own in earlier releases.
        trainer._rotate_checkpoints(use_mtime=False, output_dir=directory)
