"""The Trainer's saving and resuming."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._hf import checkpoints
from shardline._hf.weights import is_peft
from shardline._job.rendezvous import Rendezvous
from shardline._util.fail_together import fail_together

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class SavingMixin(_Trainer):  # type: ignore[misc]
    # Where transformers writes, while a checkpoint is being saved.
    _staging: Path | None = None

    def _together(self) -> Any:
        session = session_of(self.accelerator.engine_of(self.model))
        return fail_together(session.runtime.native, "the Trainer's save")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._shardline and resume_from_checkpoint:
            resume_from_checkpoint = self._find_checkpoint(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _find_checkpoint(self, given: Any) -> str:
        """Rank 0 decides."""
        rendezvous, weights_suffice = Rendezvous.of_group(None, "resume"), self.args.save_only_model
        found = problem = None
        try:
            if rendezvous.rank == 0 and given is True:
                found = checkpoints.newest_complete(Path(self.args.output_dir), weights_suffice)
            elif rendezvous.rank == 0:
                found = str(given)
                if name := checkpoints.lacking(Path(found), weights_suffice):
                    problem = (
                        f"{found!r} is no complete checkpoint of Shardline's: it has no {name!r}"
                        f"{checkpoints.HINT}"
                    )
        except (OSError, ValueError) as error:
            problem = str(error)
        found, problem = rendezvous.exchange("path", [found, problem], self.args.ddp_timeout)[0]
        if problem:
            rendezvous.leave()
            raise ValueError(problem)
        return str(found)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (self._shardline and checkpoints.has_engine_state(Path(resume_from_checkpoint))):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _resume(self, engine: DeepSpeedEngine, checkpoint: Path) -> None:
        if checkpoints.has_engine_state(checkpoint) and not engine.load_checkpoint(checkpoint)[0]:
            raise ValueError(f"{str(checkpoint)!r} has gone while it was being loaded")

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if self._shardline and checkpoints.has_engine_state(best):
            self.accelerator.engine_of(self.model).load_checkpoint(best, load_module_only=True)
        else:
            super()._load_best_model()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._shardline:
            super().save_model(output_dir, _internal_call)
            return
        # Scripts call it on rank 0 alone where nothing needs gathering.
        alone = not _internal_call and not self._shardline.shards_weights
        state = None if alone else self.accelerator.get_state_dict(self.model)
        with contextlib.nullcontext() if alone else self._together():
            if self.args.should_save:
                self._save(output_dir or self.args.output_dir, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._shardline:
            engine = self.accelerator.engine_of(self.model)
            engine.save_checkpoint(output_dir, exclude_frozen_parameters=is_peft(self.model))
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._shardline:
            super()._save_checkpoint(model, trial)
            return
        state, run = self.state, Path(self._get_output_dir(trial))
        name, best = f"checkpoint-{state.global_step}", state.best_model_checkpoint
        with self._together():
            if self.args.should_save:
                checkpoints.clear_staging(run)
        try:
            self._staging = staging = checkpoints.staging_of(run)
            with self._together():
                super()._save_checkpoint(model, trial)
        finally:
            self._staging, state.best_model_checkpoint = None, best
        best_name = f"checkpoint-{state.best_global_step}"
        if best_name == name or (run / best_name).exists():
            state.best_model_checkpoint = str(run / best_name)
        with self._together():
            if self.args.should_save:
                state.save_to_json(staging / name / TRAINER_STATE_NAME)
                checkpoints.commit(run, name)
                limit = self.args.save_total_limit
                rotate_checkpoints(str(run), limit, state.best_model_checkpoint, use_mtime=True)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))
