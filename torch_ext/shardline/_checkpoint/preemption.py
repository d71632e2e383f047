"""`engine.save_on_signal`."""

import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from shardline import _native
from shardline._checkpoint import document

ClientState = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None


class Preemption:
    """Its handlers only take note. The ranks compare notes after each update."""

    def __init__(
        self, save_dir: Any, client_state: ClientState, signals: Iterable[signal.Signals]
    ) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("save_on_signal must be called on the main thread")
        if not callable(client_state):  # Now, and not when there is no time left to mend it.
            if not isinstance(client_state, Mapping | None):
                raise ValueError("`client_state` must be a dict, or a function that returns one")
            document.dumps(dict(client_state or {}))
        signals = set(signals)
        if not signals or not signals <= signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(f"`signals` must have signals that can be caught, not {signals}")
        self.save_dir = save_dir
        self._client_state = client_state
        self._received = 0
        self._before = {number: signal.signal(number, self._note) for number in signals}

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = number

    def client_state(self) -> Any:
        return self._client_state() if callable(self._client_state) else self._client_state

    def agreed_signal(self, native: _native.Engine) -> int:
        """Collective. A signal that some rank has received, or 0."""
        return max(native.exchange_all([self._received], "the search for signals"))

    def close(self) -> None:
        """Puts the earlier handlers back, and passes on a signal that has had no effect yet."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        if self._received:
            signal.raise_signal(self._received)
