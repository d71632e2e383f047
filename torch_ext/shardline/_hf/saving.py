"""The Trainer's saving and resuming."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._hf import checkpoints
from shardline._hf.conversion import load_frozen_adapters, resume_without_engine
from shardline._hf.weights import is_peft
from shardline._job.rendezvous import Rendezvous
from shardline._util.fail_together import fail_together
from shardline._util.paths import expand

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

    @contextlib.contextmanager
    def _reading_alone(self) -> Iterator[None]:
        """Collective. Goes around code that only rank 0 may run, and that may read weights."""
        engine = self.engine if self._shardline else None
        with contextlib.nullcontext() if engine is None else session_of(engine).serving():
            yield

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        handler = self.callback_handler
        with mock.patch.object(handler, "on_save", self._reading_alone()(handler.on_save)):
            return super()._maybe_log_save_evaluate(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._shardline and resume_from_checkpoint:
            resume_from_checkpoint = self._find_checkpoint(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _find_checkpoint(self, given: Any) -> str:
        """Rank 0 decides."""
        rendezvous = Rendezvous.of_group(None, "resume")
        found = problem = None
        try:
            if rendezvous.rank == 0 and given is True:
                found = checkpoints.newest_complete(Path(self.args.output_dir))
            elif rendezvous.rank == 0:
                found = expand(given, "`resume_from_checkpoint`")
                if name := checkpoints.lacking(Path(found)):
                    problem = (
                        f"{found!r} is no complete checkpoint: it has no {name!r}{checkpoints.HINT}"
                    )
            if found and not problem:
                self._check_sections(Path(found))
        except (OSError, ValueError) as error:
            problem = str(error)
        found, problem = rendezvous.exchange("path", [found, problem], self.args._timeout_s)[0]
        if problem:
            rendezvous.leave()
            raise ValueError(problem)
        return str(found)

    def _check_sections(self, checkpoint: Path) -> None:
        for section in ("optimizer", "scheduler"):
            if self._shardline.has(section) and not checkpoints.has_engine_state(checkpoint):
                raise ValueError(
                    f"{str(checkpoint)!r} has the state of the Trainer's own {section}. To resume "
                    f"it, remove the section {section!r} from the config"
                )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (self._shardline and checkpoints.has_engine_state(Path(resume_from_checkpoint))):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        path, engine = Path(checkpoint), self.engine
        if not checkpoints.has_engine_state(path):
            super()._load_optimizer_and_scheduler(checkpoint)
            if engine is not None:
                engine.global_steps = self.state.global_step
                engine.global_samples = engine.global_steps * engine.train_batch_size()
        elif engine is None:
            resume_without_engine(path, self.model, self.optimizer, self.lr_scheduler)
        else:
            self._load_engine(engine, path, weights_only=False)

    def _load_engine(self, engine: DeepSpeedEngine, path: Path, weights_only: bool) -> None:
        if not engine.load_checkpoint(path, load_module_only=weights_only)[0]:
            raise ValueError(f"{str(path)!r} has gone while it was being loaded")
        load_frozen_adapters(self.model, path)

    @contextlib.contextmanager
    def _optimizer_state_kept(self) -> Iterator[None]:
        """Goes around the start of an engine, since a second `train` goes on with the optimizer.

        The state passes through a checkpoint, so that no rank needs room for more than its share.
        """
        old, run = self.engine, Path(self.args.output_dir)
        goes_on = old is not None and old.global_steps and self.optimizer is old.optimizer
        if not goes_on or _params_of(old) != {id(p) for p in self.model.parameters() if p.numel()}:
            yield
            return
        directory = checkpoints.staging_of(run) / "optimizer"
        old.save_checkpoint(directory, exclude_frozen_parameters=True)
        yield
        groups = self.optimizer.param_groups
        settings = [dict(group) for group in groups]  # As the new schedule has set them.
        self.engine.load_checkpoint(directory, load_lr_scheduler_states=False)
        for group, new in zip(groups, settings, strict=True):
            group.update(new)
        with self._together():
            if self.args.should_save:
                checkpoints.clear_staging(run)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        if self._shardline and checkpoints.has_engine_state(best):
            self._load_engine(self.accelerator.engine_of(self.model), best, weights_only=True)
        else:
            super()._load_best_model()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._shardline:
            super().save_model(output_dir, _internal_call)
            return
        output_dir = expand(output_dir or self.args.output_dir, "`output_dir`")
        # Scripts call it on rank 0 alone where nothing needs gathering.
        alone = not _internal_call and not self._shardline.shards_weights
        state = None if alone else self.accelerator.get_state_dict(self.model)
        with contextlib.ExitStack() as stack:
            if not alone:
                stack.enter_context(self._together())
                stack.enter_context(self._reading_alone())
            if self.args.should_save:
                self._save(output_dir, state_dict=state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._shardline:
            engine = self.accelerator.engine_of(self.model)
            engine.save_checkpoint(output_dir, exclude_frozen_parameters=is_peft(self.model))
            if self.args.should_save:
                checkpoints.stop_other_trainers(Path(output_dir))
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


def _params_of(engine: DeepSpeedEngine) -> set[int]:
    return {id(handle.param) for handle in session_of(engine).handles}
