"""One outcome on all ranks, for work in Python that each does by itself."""

import contextlib
from collections.abc import Iterator

from shardline import _native


@contextlib.contextmanager
def fail_together(native: _native.Engine, label: str, all_parts: bool = False) -> Iterator[None]:
    """Collective. If the block fails on one rank of the part, or of `all_parts`, all raise."""
    agree = native.agree_all if all_parts else native.agree
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, ValueError | RuntimeError | OSError) else repr(error)
        agree(text.encode(errors="replace"), isinstance(error, ValueError), label)
        raise
    agree(None, False, label)
