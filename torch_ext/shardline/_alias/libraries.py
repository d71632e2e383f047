"""Small changes to the libraries that drive DeepSpeed. `finder.ADAPTERS` says when each is made."""

import importlib
import sys
from types import ModuleType


def add_deepspeed_names(module: ModuleType) -> None:
    """Gives a module Accelerate's wrappers, which it left out if it came before the alias."""
    home = "accelerate.utils.deepspeed"
    if "accelerate" not in sys.modules:  # transformers can do without it.
        return
    for name, thing in vars(importlib.import_module(home)).items():
        if getattr(thing, "__module__", None) == home:
            vars(module).setdefault(name, thing)


def leave_hooks_alone(module: ModuleType) -> None:
    """Around generation, TRL takes DeepSpeed's private hooks off a gathered model.

    Ours do nothing to a weight that is gathered already, so they can stay.
    """
    vars(module).update(remove_hooks=_nothing, add_hooks=_nothing)


def _nothing(model: object) -> None:
    pass
