"""What transformers, Accelerate and TRL use of an engine, beyond DeepSpeed's documented methods."""

from collections.abc import MutableMapping
from typing import Any

from torch import nn

from shardline._checkpoint.mapped_state import mapped_state_dict
from shardline._config.schema import KEYS
from shardline._deepspeed.base import EngineBase

_TOP_KEYS = {path.partition(".")[0] for path in KEYS}


class LibraryMethods(EngineBase):
    _hides_models_config = False

    @property
    def config(self) -> Any:
        """The model's `config`, or the given one as a dict if the model has none.

        After `deepspeed.initialize` it is always that dict, with the attributes of the model's.
        """
        if not self._hides_models_config and hasattr(self.module, "config"):
            return self.module.config
        if "_config_view" not in vars(self):
            vars(self)["_config_view"] = _ConfigView(self._config.source, self.module)
        return vars(self)["_config_view"]

    @config.setter
    def config(self, value: Any) -> None:
        self.module.config = value

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Collective. Rank 0 gets the model's `state_dict`, mapped from a file. Others get None."""
        return mapped_state_dict(self._session, exclude_frozen_parameters)


def show_given_config(engine: LibraryMethods, always: bool) -> None:
    """With `always`, `engine.config` is DeepSpeed's even if the model has a `config`."""
    vars(engine)["_hides_models_config"] = always


class _ConfigView(dict[str, Any]):
    """Libraries read `engine.config` as DeepSpeed's dict, and scripts as the wrapped model's."""

    def __init__(self, config: Any, model: nn.Module) -> None:
        super().__init__(config)
        vars(self)["_model"] = model

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model.config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model.config, name, value)

    def __getitem__(self, key: str) -> Any:
        own = getattr(self._model, "config", None)
        from_model = key not in self and isinstance(own, dict)
        return own[key] if from_model else super().__getitem__(key)  # type: ignore[index]

    def __setitem__(self, key: str, value: Any) -> None:
        """A key that is not DeepSpeed's also goes to the model's config."""
        super().__setitem__(key, value)
        if key in _TOP_KEYS or (own := getattr(self._model, "config", None)) is None:
            return
        if isinstance(own, MutableMapping):
            own[key] = value
        else:
            setattr(own, key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
