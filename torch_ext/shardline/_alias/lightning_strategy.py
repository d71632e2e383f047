"""Lets a model go on after a run under Lightning's own DeepSpeedStrategy."""

import functools
import weakref
from types import ModuleType
from typing import Any

_engines: weakref.WeakSet[Any] = weakref.WeakSet()


def adapt(module: ModuleType) -> None:
    """Lightning makes a new engine for each `fit` or `test`, and never destroys the one before.

    In between it moves the model to the CPU, from where the engine could no longer save it.
    """
    strategy = module.DeepSpeedStrategy
    own_setup = strategy.setup

    @functools.wraps(own_setup)
    def setup(self: Any, trainer: Any) -> None:
        for engine in [engine for engine in _engines if engine.module is self.lightning_module]:
            _engines.remove(engine)
            engine.destroy()
        own_setup(self, trainer)
        self._shardline_engine = self.deepspeed_engine  # The next run drops that before `setup`.
        _engines.add(self._shardline_engine)

    def teardown(self: Any) -> None:
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            part.teardown()

    strategy.setup, strategy.teardown = setup, teardown
