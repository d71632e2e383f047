"""The engine's methods that show or change where its memory goes."""

import contextlib
import enum
import os
from collections.abc import Iterable, Iterator
from typing import Any

from shardline import _native
from shardline._deepspeed.base import EngineBase
from shardline._deepspeed.sections import OffloadDeviceEnum
from shardline._session import resources
from shardline._util import report as _report
from shardline._util.logging import logger
from shardline._util.paths import local_path


class OffloadStateTypeEnum(enum.StrEnum):
    """What `offload_states` can move."""

    optim_states = enum.auto()
    hp_params = enum.auto()
    lp_params = enum.auto()
    lp_grads = enum.auto()
    contiguous_grad_buffer = enum.auto()


class Memory(EngineBase):
    def offload_states(
        self,
        include: Iterable[str] | None = None,
        device: str = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """On every rank: moves these kinds of state, or all, from the GPU to the host.

        They come back with `reload_states`, or when training needs them. Memory is free only once
        its copy has ended, so the call waits for that whatever `non_blocking` says.
        """
        # In the order in which they go. The first two free memory and take little of the host's.
        parts = {
            OffloadStateTypeEnum.contiguous_grad_buffer: _native.Part.BUCKETS,
            OffloadStateTypeEnum.lp_grads: _native.Part.GRADIENTS,
            OffloadStateTypeEnum.optim_states: _native.Part.MOMENTS,
            OffloadStateTypeEnum.hp_params: _native.Part.MASTERS,
            OffloadStateTypeEnum.lp_params: _native.Part.WEIGHT_SHARDS,
        }
        kinds = list(
            parts if include is None else [include] if isinstance(include, str) else include
        )
        if unknown := [kind for kind in kinds if kind not in parts]:
            raise ValueError(f"`include` takes {', '.join(parts)}, and not {unknown[0]!r}")
        if device not in (OffloadDeviceEnum.cpu, OffloadDeviceEnum.none):
            raise ValueError(
                f"`device` must be 'cpu', not {str(device)!r}. For the disk, use the config's "
                "offload_optimizer and offload_param"
            )
        if device == OffloadDeviceEnum.none:
            logger.warning("offload_states has no effect: its `device` is 'none'")
            return
        chosen = [part for kind, part in parts.items() if kind in kinds]
        resources.park(self._session, chosen, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """On every rank: brings back what `offload_states` has moved, and waits for the copies."""
        resources.unpark(self._session)

    def memory_report(self) -> dict[str, Any]:
        """This rank's bytes by tier and kind, the plan in force, and the planner's prediction."""
        runtime = self._session.runtime
        savings = {name: dict(saved) for name, saved in runtime.lossy_savings.items()}
        report = _report.memory_report(runtime.native.report(), runtime.names)
        return report | {"lossy_savings": savings}

    def replan(self) -> None:
        """On every rank, between accumulation windows: profiles the next steps for a new plan."""
        self._session.release_holds()
        self._session.runtime.native.replan()
        self._session.budget.restart()

    def empty_partition_cache(self) -> None:
        """On every rank: drops gathered weights, and frees the kept ones until the next step."""
        self._session.release_holds()
        self._session.runtime.native.drop_gathered()

    @contextlib.contextmanager
    def record_timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes what this rank does within the block, and the prediction, as a Perfetto trace."""
        native = self._session.runtime.native
        with open(local_path(path), "w") as file:
            native.start_timeline()
            try:
                yield
            finally:
                timelines = {f"rank {self.global_rank}": native.stop_timeline()}
                if forecast := native.report()["forecast"]:
                    timelines["predicted"] = forecast["timeline"]
                file.write(_report.perfetto(timelines))
