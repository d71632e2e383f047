"""The `zero.Init` block that lasts from the training arguments to the Trainer."""

import contextlib
import threading
from typing import Any

from shardline._deepspeed.zero_init import Init


class _Thread(threading.local):
    """Like transformers' own switch it is not passed around, for `from_pretrained` takes none."""

    def __init__(self) -> None:
        self.block = contextlib.ExitStack()


_thread = _Thread()


def begin(config: dict[str, Any]) -> None:
    """Collective."""
    end()
    _thread.block.enter_context(Init(config_dict_or_path=config))


def end(error: BaseException | None = None) -> None:
    """Collective, unless there is an `error`."""
    if error is None:
        _thread.block.close()
    else:
        _thread.block.__exit__(type(error), error, error.__traceback__)
