"""The engine's methods that save, load and export."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from shardline._checkpoint import export, load, save
from shardline._checkpoint.arguments import directory_of
from shardline._checkpoint.preemption import ClientState, Preemption
from shardline._checkpoint.training_state import Parts
from shardline._deepspeed.base import EngineBase
from shardline._deepspeed.progress import Progress
from shardline._util import interrupts
from shardline._util.logging import logger


class Saving(EngineBase):
    lr_scheduler: Any
    _preemption: Preemption | None

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] = {},
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """On every rank: saves all of training under `save_dir/tag`, whole or not at all.

        It is durable on return or, with `shardline.async_save`, once `wait_for_checkpoint` or the
        next update returns. A failure raises on all ranks, and training can go on.
        """
        tag = f"global_step{self.global_steps}" if tag is None else tag
        arguments = (save_dir, tag, client_state, save_latest, exclude_frozen_parameters)
        progress = Progress(self, self._session.window)
        with interrupts.saving():
            save.save(self._session, self.lr_scheduler, progress, *arguments)
        return True

    def wait_for_checkpoint(self) -> None:
        """On every rank: waits for an asynchronous save, and raises its error."""
        self._session.runtime.native.finish_save()

    @interrupts.atomic
    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """On every rank: loads `tag`, or the latest checkpoint, of any world size, stage and tier.

        Returns its directory and its `client_state`, or (None, None) with no `tag` and no
        checkpoint. One that is missing, partial, damaged or of another model raises on all ranks.
        """
        parts = Parts.of(
            load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
        )
        progress = Progress(self, self._session.window)
        return load.load(
            self._session, self.lr_scheduler, progress, load_dir, tag, parts, custom_load_fn
        )

    @interrupts.patient
    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """On every rank: writes the `state_dict`, in the dtypes that it trains in, to one file.

        The file is for `torch.load`, unless its name ends in `.safetensors`.
        """
        export.export_live(self._session, save_dir, save_filename, exclude_frozen_parameters)
        return True

    def save_fp16_model(
        self, save_dir: str | os.PathLike[str], save_filename: str = "pytorch_model.bin"
    ) -> bool:
        """The old name of `save_16bit_model`."""
        return self.save_16bit_model(save_dir, save_filename)

    def save_on_signal(
        self,
        save_dir: str | os.PathLike[str],
        client_state: ClientState = None,
        signals: Iterable[signal.Signals] = (signal.SIGTERM, signal.SIGUSR1),
    ) -> None:
        """On every rank: once any has received one of `signals`, all save after the next update.

        Then `step` raises SystemExit with 128 plus the signal's number. `client_state` may be a
        function, which is called at the save.
        """
        directory = directory_of(save_dir, "save_dir")
        self._end_preemption()
        self._preemption = Preemption(directory, client_state, signals)

    def _end_preemption(self) -> None:
        if (preemption := self._preemption) is not None:
            self._preemption = None
            preemption.close()

    def _save_and_exit(self, preemption: Preemption, number: int) -> NoReturn:
        self._preemption = None  # Its handlers stay, so that a further signal cannot end the save.
        self.save_checkpoint(preemption.save_dir, client_state=preemption.client_state())
        self.wait_for_checkpoint()
        if self.global_rank == 0:
            name = signal.Signals(number).name
            logger.warning("saved step %d after %s, and exiting", self.global_steps, name)
        raise SystemExit(128 + number)
