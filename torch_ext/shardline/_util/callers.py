"""Who has called. Under the alias, frameworks call the same `initialize` as a script does."""

import sys
import traceback

# The modules that start a session for a framework with a loop of its own, the outermost first.
_FRAMEWORKS = {
    "the Trainer": ("shardline._hf.",),
    "Lightning": ("shardline._lightning.", "lightning.", "pytorch_lightning.", "lightning_fabric."),
    "Accelerate": ("accelerate.accelerator",),
}


def calling_framework() -> str | None:
    callers = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_stack(sys._getframe())]
    for framework, modules in _FRAMEWORKS.items():
        if any(caller.startswith(modules) for caller in callers):
            return framework
    return None
