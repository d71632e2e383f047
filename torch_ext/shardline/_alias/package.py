"""The module `deepspeed`.

Every module below it is Shardline's own object. It is a view of `shardline` itself, since it must
give another `__version__`.
"""

import functools
import sys
from types import ModuleType

from shardline._alias.finder import VERSION
from shardline._alias.initialize import initialize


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
        initialize=initialize,
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("shardline.") and "._" not in name:
            # Python asks a finder, and so gets our error, only for what is below a package.
            vars(module).setdefault("__path__", [])
            sys.modules[name.replace("shardline", "deepspeed", 1)] = module
