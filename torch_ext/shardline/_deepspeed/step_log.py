"""Gathers a step's loss and times, and reports them to the log and the monitors."""

import contextlib
import time
from collections.abc import Iterator

import torch

from shardline._config.config import Config
from shardline._deepspeed.metrics import MetricsWriter
from shardline._util.logging import logger

_PHASES = ("forward", "backward", "step")


class StepLog:
    def __init__(
        self, config: Config, monitor: MetricsWriter, device: torch.device, rank: int
    ) -> None:
        self._monitor = monitor
        self._device = device
        self._speaks = rank == 0
        self._every: int | None = config["steps_per_print"]
        self._times = config["wall_clock_breakdown"]
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._losses: list[torch.Tensor] = []

    def timed(self, phase: str) -> contextlib.AbstractContextManager[None]:
        return self._timed(phase) if self._times else contextlib.nullcontext()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[phase] += self._now() - start

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()

    def add_loss(self, share: torch.Tensor) -> None:
        if self._speaks and self._monitor.enabled:
            self._losses.append(share.detach().float().reshape(()))

    def end_step(
        self, step: int, samples: int, skipped: int, rates: list[float], loss_scale: float | None
    ) -> None:
        losses, self._losses = self._losses, []
        seconds, self._seconds = self._seconds, dict.fromkeys(_PHASES, 0.0)
        if not self._speaks:
            return
        if self._every and step % self._every == 0:
            logger.info("step=%d, skipped=%d, lr=%s", step, skipped, rates)
        values = {"lr": rates[0]}
        if self._times:
            text = ", ".join(f"{phase} {1000 * seconds[phase]:.1f} ms" for phase in _PHASES)
            logger.info("step %d took: %s", step, text)
            values |= {f"elapsed_time_ms_{phase}": 1000 * seconds[phase] for phase in _PHASES}
        if losses:
            values["train_loss"] = float(torch.stack(losses).sum())
        if loss_scale is not None:
            values["loss_scale"] = loss_scale
        self._monitor.write_events((f"Train/Samples/{k}", v, samples) for k, v in values.items())
