"""The module `deepspeed`.

Every module below it is Shardline's own object. It is a view of `shardline` itself, since it must
give another `__version__`.
"""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch.distributed as dist

from shardline._alias.finder import VERSION
from shardline._deepspeed.initialize import initialize
from shardline._util.logging import logger
from shardline._version import __version__

# TRL means to set these for its reference model, but puts them at the top of the config, where
# DeepSpeed does not look.
_STRAY_KEYS = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
)


def fill(package: ModuleType) -> None:
    ours = sys.modules["shardline"]
    major, minor, patch = map(int, VERSION.split("."))
    vars(package).update(
        __doc__=ours.__doc__,
        __file__=ours.__file__,
        __version__=VERSION,
        __version_major__=major,
        __version_minor__=minor,
        __version_patch__=patch,
        __getattr__=functools.partial(getattr, ours),
        __dir__=functools.partial(dir, ours),
        initialize=_initialize,
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("shardline.") and "._" not in name:
            # Python asks a finder, and so gets our error, only for what is below a package.
            vars(module).setdefault("__path__", [])
            sys.modules[name.replace("shardline", "deepspeed", 1)] = module


@functools.wraps(initialize)
def _initialize(*args: Any, **kwargs: Any) -> Any:
    if isinstance(config := kwargs.get("config"), Mapping) and config.keys() & _STRAY_KEYS:
        kwargs["config"] = {key: value for key, value in config.items() if key not in _STRAY_KEYS}
    try:
        return initialize(*args, **kwargs)
    finally:  # Only now is the rank known. Launchers import the package too, and say nothing.
        if dist.is_initialized() and dist.get_rank() == 0:
            _say_so()


@functools.cache
def _say_so() -> None:
    logger.info("Shardline %s stands in for DeepSpeed %s", __version__, VERSION)
