"""Lets the ranks have different numbers of batches in validation, test and prediction."""

# mypy: allow-subclassing-any

import contextlib
import math
from typing import Any

import torch.distributed as dist

from shardline._lightning.package import pl
from shardline._plain.checkpoints import loop_of


class UnevenBatches(pl.Callback):
    """A rank that has run out of batches takes part in the others' gathers until they have too.

    It must be the first callback, since the hooks at an epoch's end have collectives of their own.
    Lightning splits the data for prediction without padding, so this is its usual case.
    """

    def __init__(self) -> None:
        self._serving = contextlib.ExitStack()

    def _start(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking:
            batches = trainer.num_sanity_val_batches
        elif trainer.validating:
            batches = trainer.num_val_batches
        else:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_predict_batches
        counts: list[Any] = [None] * trainer.world_size
        dist.all_gather_object(counts, sum(batches))
        # Without need, it would keep `generate` from holding the weights that it has gathered.
        if len(set(counts)) > 1 or math.isinf(counts[0]):
            self._serving.enter_context(loop_of(module).session.serving())

    def _end(self, trainer: Any, module: Any) -> None:
        self._serving.close()

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _start
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Leaves without waiting for the other ranks."""
        self._serving.__exit__(GeneratorExit, GeneratorExit(), None)
