"""What saving and loading need from the layers above them."""

import dataclasses
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from shardline._checkpoint.followed import Followed
from shardline._optim.managed import ManagedOptimizer
from shardline._params.handle import ParamHandle
from shardline._params.trained import Trained
from shardline._params.write_guard import WriteGuard
from shardline._runtime.runtime import Runtime


class CheckpointSource(Protocol):
    """The model and its training state. `Session` is one, and documents the methods."""

    model: nn.Module
    handles: list[ParamHandle]
    runtime: Runtime
    optimizer: Optimizer | None
    managed: ManagedOptimizer | None
    write_guard: WriteGuard
    trained: Trained
    followed: Followed

    @property
    def snapshots(self) -> "Witness | None": ...
    @property
    def has_gradients(self) -> bool: ...
    def trains(self, handle: ParamHandle) -> bool: ...
    def take_new_groups(self) -> None: ...
    def settle_weights(self, saving: bool = True) -> None: ...
    def after_restore(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Load:
    """A call of `load_checkpoint`."""

    key: bytes  # Stands for its directory and its tag.
    with_progress: bool


class Witness(Protocol):
    """Hears of the script's saves and loads. `Snapshots` is one, and documents the methods."""

    def before_save(
        self,
        source: CheckpointSource,
        directory: bytes,
        tag: bytes,
        has_state: bool,
        is_whole: bool,
    ) -> dict[str, Any]: ...
    def instead_of_load(
        self, source: CheckpointSource, load: Load
    ) -> tuple[str, dict[str, Any]] | None: ...
    def after_load(self, source: CheckpointSource, load: Load, path: str | None) -> None: ...


class Stateful(Protocol):
    """State that an adapter owns, such as a scheduler or its counters."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...
