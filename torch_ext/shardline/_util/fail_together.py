"""One outcome on all ranks, for work in Python that each does by itself."""

import contextlib
from collections.abc import Iterator

from shardline import _native


@contextlib.contextmanager
def fail_together(native: _native.Engine, label: str) -> Iterator[None]:
    """Collective. If the block fails on one rank, all raise."""
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, ValueError | RuntimeError | OSError) else repr(error)
        native.agree(text.encode(errors="replace"), isinstance(error, ValueError), label)
        raise
    native.agree(None, False, label)
