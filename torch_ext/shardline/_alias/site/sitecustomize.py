"""Python runs this as it starts under `shardline as-deepspeed`, which has put it on PYTHONPATH.

Any Python may get here, so it keeps to old syntax. One that has no Shardline is left as it is.
"""

import importlib
import importlib.util
import os
import sys


def _install_alias() -> None:
    """Runs the finder's file alone, since the package around it would import torch."""
    name, package = "shardline._alias.finder", importlib.util.find_spec("shardline")
    if package is None or package.origin is None or sys.version_info < (3, 11):
        return
    path = os.path.join(os.path.dirname(package.origin), "_alias", "finder.py")
    spec = importlib.util.spec_from_file_location(name, path)
    if name not in sys.modules and os.path.exists(path) and spec and spec.loader:
        finder = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(finder)
        finder.install()


def _run_hidden_module() -> None:
    """The user or the distribution may have a module of this name too."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


_install_alias()
_run_hidden_module()
