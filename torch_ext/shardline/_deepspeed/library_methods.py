"""What transformers, Accelerate and TRL use of an engine, beyond DeepSpeed's documented methods."""

from typing import Any

from torch import nn

from shardline._checkpoint.mapped_state import mapped_state_dict
from shardline._deepspeed.base import EngineBase


class LibraryMethods(EngineBase):
    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config as it was given. Its attributes are those of the model's config."""
        return _ConfigView(self._config.source, self.module)

    @config.setter
    def config(self, value: Any) -> None:
        self.module.config = value

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Collective. Rank 0 gets the model's `state_dict`, mapped from a file. Others get None."""
        return mapped_state_dict(self._session, exclude_frozen_parameters)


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

    def __reduce__(self) -> Any:
        return dict, (dict(self),)
