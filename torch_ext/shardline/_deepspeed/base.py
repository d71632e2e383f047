"""What the groups of the engine's methods have in common."""

import torch
from torch import nn

from shardline._config.config import Config
from shardline._deepspeed.progress import MicroSteps
from shardline._job.mesh import Mesh
from shardline._session.session import Session


class EngineBase:
    """`DeepSpeedEngine` sets the attributes."""

    module: nn.Module
    device: torch.device
    global_rank: int
    world_size: int
    global_steps: int
    _config: Config
    _mesh: Mesh
    _live_session: Session[MicroSteps] | None

    @property
    def _session(self) -> Session[MicroSteps]:
        if self._live_session is None:
            raise RuntimeError(
                "the engine has been destroyed, by destroy() or by a later engine for its weights"
            )
        return self._live_session
