"""Connects the ranks and creates the C++ engine."""

import contextlib
import enum
import os
import secrets
import socket
import sys
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardline import _gloo, _native
from shardline._bridge import text_proto
from shardline._config import Config
from shardline._gpu import Gpu
from shardline._meeting import Meeting


class Runtime:
    """Owns the C++ engine. Sharded parameters need it, so it may outlive the Python engine."""

    def __init__(
        self, meeting: Meeting, config: Config, gpu: Gpu | None, params: list[dict[str, Any]]
    ) -> None:
        timeout_s = config["shardline.timeout_s"]
        own = _Place(*_host_and_sandbox(), gpu.identity() if gpu else "", secrets.token_hex(16))
        places = [_Place(*place) for place in meeting.exchange("places", own, timeout_s)]
        try:
            local = _is_local(config, places)
            _check_one_rank_for_each_gpu(places)
        except ValueError:
            meeting.leave()
            raise
        if local:
            shm = {"name": places[0].secret, "rank": meeting.rank, "size": meeting.size}
            channels = _native.Channels.over_shared_memory(
                text_proto(shm | {"timeout_s": timeout_s})
            )
        else:
            channels = _gloo.connect(meeting, timeout_s)

        copies = config["shardline.share_memory"] is False or not local
        self.shares_memory = not copies and gpu is None
        self.ranks = meeting.size
        self.device = gpu.device if gpu else torch.device("cpu")
        options = _engine_options(config, meeting.size)
        options |= {
            "params": params,
            "share_memory": self.shares_memory,
            "force_collectives": copies,
        }
        # For Shardline's own tests: seeded delays and NaN in released buffers expose missing waits.
        seed = os.environ.get("_SHARDLINE_STRESS_SEED")
        options["poison_released"] = bool(seed)
        if gpu is None:
            device = {"ranks_on_host": sum(place.host == own.host for place in places)}
            if seed:
                device |= {"max_delay_us": 200, "delay_seed": int(seed) + 10 * meeting.rank}
            self.native = _native.Engine.on_cpu(text_proto(options), channels, text_proto(device))
        else:
            nccl = {"timeout_s": timeout_s, "symmetric_memory": config["compile.symmetric_memory"]}
            self.native = _native.Engine.on_gpu(
                text_proto(options | {"reduction": _Reduction.LIBRARY}),
                channels,
                gpu,
                text_proto(nccl) if meeting.size > 1 or copies else None,
            )
        weakref.finalize(self, _close, self.native)


class _Reduction(enum.Enum):
    """EngineOptions.Reduction in zero/options.proto."""

    LIBRARY = enum.auto()


class _Place(NamedTuple):
    host: str
    sandbox: str
    gpu: str
    secret: str


def _close(native: _native.Engine) -> None:
    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        # The process is ending on an uncaught exception, so the other ranks should hear soon.
        if hasattr(sys, "last_value") and not threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):  # As in a forked child.
                native.abandon()
        native.close()
    else:
        threading.Thread(target=native.close, daemon=False).start()


def _host_and_sandbox() -> tuple[str, str]:
    """The host, and what else two processes need in common to share memory."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid")]
    except OSError:
        boot, spaces = "", []
    return f"{socket.gethostname()} {boot}", f"{os.geteuid()} {spaces}"


def _is_local(config: Config, places: list[_Place]) -> bool:
    """Whether the ranks' hosts talk through shared memory, and not through Gloo."""
    remote = [rank for rank, place in enumerate(places) if place[:2] != places[0][:2]]
    transport = config["shardline.transport"]
    if remote and (transport == "shm" or config["shardline.share_memory"]):
        key = "transport" if transport == "shm" else "share_memory"
        raise ValueError(
            f"config key 'shardline.{key}' needs shared memory, but rank {remote[0]} does not "
            "have the host, container and user of rank 0"
        )
    return not remote and transport != "gloo"


def _check_one_rank_for_each_gpu(places: list[_Place]) -> None:
    owners: dict[str, int] = {}
    for rank, place in enumerate(places):
        if place.gpu and owners.setdefault(place.gpu, rank) != rank:
            raise ValueError(
                f"ranks {owners[place.gpu]} and {rank} have the same GPU. Start one rank for each "
                "GPU, with LOCAL_RANK set, or train on the CPU with DS_ACCELERATOR=cpu"
            )


def initial_loss_scale(config: Config) -> float:
    if not config["fp16.enabled"]:
        return 1.0
    return float(config["fp16.loss_scale"] or 2 ** config["fp16.initial_scale_power"])


def _engine_options(config: Config, world_size: int) -> dict[str, Any]:
    def zero(name: str) -> Any:
        return config[f"zero_optimization.{name}"]

    prescale = config["prescale_gradients"]
    return {
        "stage": zero("stage"),
        "persistence_threshold": zero("stage3_param_persistence_threshold"),
        "persistence_total": zero("stage3_model_persistence_threshold"),
        "prefetch_size": min(
            zero("stage3_prefetch_bucket_size"), zero("stage3_max_live_parameters")
        ),
        "reduce_bucket_size": zero("reduce_bucket_size"),
        "predivide_factor": world_size if prescale else config["gradient_predivide_factor"],
        "max_norm": config["gradient_clipping"],
        "loss_scale": {
            "initial": initial_loss_scale(config),
            "dynamic": config["fp16.enabled"] and config["fp16.loss_scale"] == 0,
            "minimum": config["fp16.min_loss_scale"],
            "window": config["fp16.loss_scale_window"],
            "hysteresis": config["fp16.hysteresis"],
            "consecutive_hysteresis": config["fp16.consecutive_hysteresis"],
        },
    }
