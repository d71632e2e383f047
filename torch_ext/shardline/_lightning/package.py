"""Chooses between Lightning's two packages, whose classes have nothing in common."""

import importlib
import importlib.util
import sys
from typing import Any

_UNIFIED, _STANDALONE = "lightning.pytorch", "pytorch_lightning"


def _choose() -> str:
    if imported := [name for name in (_UNIFIED, _STANDALONE) if name in sys.modules]:
        return imported[0]
    for name in (_UNIFIED, _STANDALONE):
        if importlib.util.find_spec(name.partition(".")[0]):
            return name
    raise ImportError("shardline.lightning needs Lightning: pip install lightning")


NAME = _choose()
ADVICE = (
    f"It is for the Trainer of {NAME}. For that of {_STANDALONE if NAME == _UNIFIED else _UNIFIED}"
    ", import that package, and not the other, before shardline.lightning"
)
pl: Any = importlib.import_module(NAME)
