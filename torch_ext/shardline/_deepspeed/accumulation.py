"""The engine's methods that say how micro-batches make up an update."""

import contextlib
from collections.abc import Iterator

from shardline._config import value_types
from shardline._deepspeed.base import EngineBase
from shardline._deepspeed.errors import OrderError
from shardline._session import resources


class Accumulation(EngineBase):
    @property
    def micro_steps(self) -> int:
        return self._session.window.count

    def managed_gradient_accumulation(self) -> bool:
        """Whether the engine counts micro-batches. If not, every `step` is an update."""
        return bool(self._config["managed_gradient_accumulation"])

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the present micro-batch is known to be the last before an update."""
        window = self._session.window
        return window.managed and window.is_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Overrides the count of micro-steps until it is called again. None ends the override."""
        self._require_managed("set_gradient_accumulation_boundary")
        self._session.window.forced_boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, keeps the gradients of passes inside it on this rank for now."""
        window = self._session.window
        before, window.syncs = window.syncs, False
        try:
            yield
        finally:
            window.syncs = before

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """On every rank: passes inside it add up on this rank, and its end reduces the sums once.

        That takes a whole fp32 gradient on each rank until the update, at any stage.
        """
        self._require_managed("coalesce_grad_reduction")
        if not self._session.window.syncs:
            raise OrderError(
                "coalesce_grad_reduction() reduces as it ends, so it cannot be nested in no_sync() "
                "or in itself"
            )
        with self.no_sync(), self._session.passes.coalesced():
            yield

    def _require_managed(self, method: str) -> None:
        if not self.managed_gradient_accumulation():
            raise OrderError(
                f"{method}() needs config key 'managed_gradient_accumulation'. Since that is "
                "false, each call of step() ends a window"
            )

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """On every rank, between updates: changes the number of micro-batches in an update."""
        total = _count("train_batch_size", train_batch_size)
        micro = self._config["train_micro_batch_size_per_gpu"]
        samples = self._mesh.samples
        if total % (micro * samples):
            raise ValueError(
                f"`train_batch_size` must be a multiple of the micro-batch size {micro} times "
                f"{samples} rank(s), not {total}"
            )
        passes, session = total // (micro * samples), self._session
        if resources.set_passes(session, passes):
            session.window.resize(passes)
            self._config.set_batch_sizes(micro, passes, session.options)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """On every rank: says that micro-batches have this size from now on.

        The number in an update stays. So does the size of a loader that exists already.
        """
        micro = _count("micro_batch_size", micro_batch_size)
        passes = self._config["gradient_accumulation_steps"]
        self._config.set_batch_sizes(micro, passes, self._session.options)


def _count(name: str, value: object) -> int:
    return int(value_types.checked(f"`{name}`", value_types.whole(1), value))
