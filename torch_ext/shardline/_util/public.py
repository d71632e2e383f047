"""Gives public classes their public names."""

from types import ModuleType


def claim_classes(*modules: ModuleType) -> None:
    """Makes each module the home of the classes that it is the first to export.

    Pickles and tracebacks then have a name that stays when private modules move. Functions keep
    their module, through which Dynamo finds their globals.
    """
    for module in modules:
        for name in module.__all__:
            thing = getattr(module, name)
            if isinstance(thing, type) and thing.__module__.startswith("shardline._"):
                thing.__module__ = module.__name__
