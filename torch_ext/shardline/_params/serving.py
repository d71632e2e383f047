"""Lets one rank read sharded weights and run the model alone, while the others wait for it."""

import contextlib
import weakref
from collections.abc import Iterator

from shardline._params.handle import ParamHandle
from shardline._params.reads import serve_readers
from shardline._params.scopes import Scopes
from shardline._util import interrupts


class Serving:
    def __init__(self, scopes: Scopes, handles: list[ParamHandle]) -> None:
        self._scopes = scopes
        self._sharded = [handle for handle in handles if handle.sharded]
        # The weights that this rank has made whole.
        self._lent: list[ParamHandle] = []
        for handle in self._sharded:
            handle.lend = weakref.WeakMethod(self._lend)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Collective. The others take part in a rank's gathers from the end of the block."""
        scopes = self._scopes
        if not scopes.is_idle or scopes.is_served:
            yield
            return
        native, scopes.is_served = self._sharded[0].native, True
        try:
            yield
        except Exception:
            with contextlib.suppress(RuntimeError):  # It may be the engine that has failed.
                native.join()
            raise
        else:
            native.join()
        finally:
            scopes.is_served = False
            scopes.release()
            while self._lent:
                self._lent.pop().leave_block()

    def meet(self) -> None:
        """Collective. Inside the block, serves the others until all ranks have come here."""
        if self._scopes.is_served and self._scopes.is_idle:
            self._sharded[0].native.join()

    def serve_readers(self) -> None:
        """As the function of that name."""
        if self._sharded:
            serve_readers(self._sharded[0])

    def _lend(self, handle: ParamHandle) -> None:
        """Makes a weight whole for code that needs its memory, such as a save."""
        if self._scopes.is_served:
            with interrupts.atomic:
                handle.enter_block(False, handle.param)
                self._lent.append(handle)
