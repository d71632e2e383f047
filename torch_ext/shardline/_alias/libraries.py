"""Small changes to the libraries that drive DeepSpeed. `finder.ADAPTERS` says when each is made."""

import functools
import importlib
import math
import sys
from types import ModuleType
from typing import Any

from shardline._deepspeed.compat.helpers import no_effect


def add_deepspeed_names(module: ModuleType) -> None:
    """Gives a module Accelerate's wrappers, which it left out if it came before the alias."""
    home = "accelerate.utils.deepspeed"
    if "accelerate" not in sys.modules:  # transformers can do without it.
        return
    for name, thing in vars(importlib.import_module(home)).items():
        if getattr(thing, "__module__", None) == home:
            vars(module).setdefault(name, thing)


def keep_optimizers(module: ModuleType) -> None:
    """For offload, Accelerate swaps even SGD for DeepSpeed's Adam. We can offload any optimizer."""
    vars(module).update(map_pytorch_optim_to_deepspeed=lambda optimizer: optimizer)


def report_idle_clipping(module: ModuleType) -> None:
    """With a plugin, `backward` has clipped and updated by the time that a script asks to clip."""
    clip = module.Accelerator.clip_grad_norm_

    @functools.wraps(clip)
    def clip_grad_norm_(self: Any, parameters: Any, max_norm: float, *args: Any, **kw: Any) -> Any:
        wrapper = getattr(self, "deepspeed_engine_wrapped", None)
        if wrapper and max_norm not in (math.inf, limit := wrapper.engine.gradient_clipping()):
            reason = f"config key 'gradient_clipping' decides, and is {limit}"
            no_effect(f"the limit {max_norm} in accelerator.clip_grad_norm_", reason)
        return clip(self, parameters, max_norm, *args, **kw)

    module.Accelerator.clip_grad_norm_ = clip_grad_norm_


def give_config_its_base(module: ModuleType) -> None:
    """If transformers came before the alias, its HfDeepSpeedConfig lacks Accelerate's as a base.

    Python cannot add one. The module keeps its globals when it runs again, so the functions that
    others have taken from it go on working.
    """
    if module.HfDeepSpeedConfig.__base__ is object and module.is_accelerate_available():
        importlib.reload(module)
        for name in ("HfDeepSpeedConfig", "HfTrainerDeepSpeedConfig"):  # It caches its exports.
            setattr(sys.modules["transformers.integrations"], name, getattr(module, name))


def leave_hooks_alone(module: ModuleType) -> None:
    """Around generation, TRL takes DeepSpeed's private hooks off a gathered model.

    Ours do nothing to a weight that is gathered already, so they can stay.
    """
    vars(module).update(remove_hooks=_nothing, add_hooks=_nothing)


def _nothing(model: object) -> None:
    pass
