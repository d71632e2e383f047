"""The Trainer's saving and resuming."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerState, trainer_utils
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME

from shardline._checkpoint.mapped_state import is_split, mapped_state_dict
from shardline._checkpoint.save_pretrained import streaming_files
from shardline._checkpoint.source import Load
from shardline._deepspeed.engine import session_of
from shardline._hf import checkpoints, restarts
from shardline._hf.config import timeout_of
from shardline._hf.conversion import load_frozen_adapters, resume_without_engine
from shardline._hf.own_disks import find_on_hosts, have_own_disks
from shardline._hf.run import Run, attached_engine, reading_alone, together
from shardline._job.rendezvous import Rendezvous
from shardline._optim import random_state
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed
from shardline._util.paths import expand

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


@contextlib.contextmanager
def resuming(trainer: Any, given: Any) -> Iterator[str | None]:
    """Collective. Finds what `resume_from_checkpoint` means, and gives the Trainer's path."""
    run: Run = trainer._shardline
    run.found = state = None
    try:
        if not (trainer.args.save_on_each_node and have_own_disks(trainer)):
            run.found = _find_checkpoint(trainer, given)
        elif found := find_on_hosts(trainer, given):
            run.found, state = found
    except ValueError as error:
        if not run.config.values.get("shardline.snapshot.every_steps") or run.restored:
            raise
        run.missing = str(error)
    with (
        contextlib.nullcontext(run.found)
        if state is None
        else restarts.directory_with(state) as path
    ):
        yield str(path) if path else None


def _find_checkpoint(trainer: Any, given: Any) -> Path | None:
    """Collective. Rank 0 decides."""
    if not given:
        return None
    rendezvous = Rendezvous.of_group(None, "resume")
    found = problem = None
    try:
        if rendezvous.rank == 0 and given is True:
            checkpoints.clear_staging(directory := Path(trainer.args.output_dir))
            if (found := checkpoints.newest_complete(directory)) is None:
                raise checkpoints.none_complete(directory)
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


def has_engine_state(trainer: Any, checkpoint: Path) -> bool:
    """The same on all ranks, also where a host lacks the checkpoint."""
    if trainer.args.save_on_each_node and not restarts.is_stand_in(str(checkpoint)):
        return not trainer.args.save_only_model
    return checkpoints.has_engine_state(checkpoint)


def load_checkpoint(trainer: Any, _engine: Any, checkpoint: str, *_: Any, **__: Any) -> None:
    """For transformers' `deepspeed_load_checkpoint`. Of the best model, only the weights."""
    run, engine = trainer._shardline, attached_engine(trainer)
    path, session = run.resumes_from or Path(checkpoint), session_of(engine)
    resumes, run.resumes_from = run.resumes_from is not None, None
    if has_engine_state(trainer, path):
        if not engine.load_checkpoint(path, load_module_only=not resumes)[0]:
            raise ValueError(f"{str(path)!r} has gone while it was being loaded")
        if not restarts.is_stand_in(checkpoint) and not trainer.args.save_on_each_node:
            load_frozen_adapters(trainer.model, path)
        elif resumes:
            run.random = random_state.capture(engine.device)
        if session.snapshots is not None:
            session.snapshots.accept_weights(session)
    elif resumes:  # The weights were loaded before the engine started.
        state = torch.load(path / OPTIMIZER_NAME, map_location="cpu", weights_only=True)
        trainer.optimizer.load_state_dict(state)
        progress = TrainerState.load_from_json(str(path / TRAINER_STATE_NAME))
        engine.global_steps = progress.global_step
        engine.global_samples = engine.global_steps * engine.train_batch_size()
        if session.snapshots is not None:
            session.snapshots.after_load(session, Load(b"", with_progress=True), str(path))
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

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not (run := self._shardline) or run.random is None:
            super()._load_rng_state(checkpoint)
        else:
            random_state.restore(run.random, attached_engine(self).device)
            run.random = None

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
            if self.args.should_save and state is not None:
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
                checkpoints.sync_staged(directory, name)
        with together(self):  # Where each host has its own, none may be ahead of the others.
            if self.args.should_save:
                checkpoints.commit(directory, name)
        with together(self):
            if self.args.should_save:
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
