"""Connects the ranks and creates the C++ engine."""

import os
import secrets
import socket
import threading
import weakref
from pathlib import Path
from typing import Any

from shardline import _gloo, _native
from shardline._bridge import text_proto
from shardline._config import Config
from shardline._meeting import Meeting


class Runtime:
    """Owns the C++ engine. Sharded parameters need it, so it may outlive the Python engine."""

    def __init__(self, meeting: Meeting, config: Config, params: list[dict[str, Any]]) -> None:
        timeout_s = config["shardline.timeout_s"]
        places = meeting.exchange("places", [*_place(), secrets.token_hex(16)], timeout_s)
        self.transport = _choose_transport(meeting, config, places)
        self.shares_memory = self.transport == "shm" and config["shardline.share_memory"] in (
            None,
            True,
        )
        if self.transport == "shm":
            shm = {"name": places[0][2], "rank": meeting.rank, "size": meeting.size}
            group = _native.Group.over_shared_memory(text_proto(shm | {"timeout_s": timeout_s}))
        else:
            group = _gloo.connect(meeting, timeout_s)

        options = _engine_options(config, meeting.size)
        options |= {"params": params, "share_memory": self.shares_memory}
        device = {"ranks_on_host": sum(place[0] == places[meeting.rank][0] for place in places)}
        # For Shardline's own tests: seeded delays and NaN in released buffers expose missing waits.
        if seed := os.environ.get("_SHARDLINE_STRESS_SEED"):
            options["poison_released"] = True
            device |= {"max_delay_us": 200, "delay_seed": int(seed) + 10 * meeting.rank}
        self.native = _native.Engine(text_proto(options), text_proto(device), group)
        weakref.finalize(self, _close, self.native)


def _close(native: _native.Engine) -> None:
    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        native.close()
    else:
        threading.Thread(target=native.close, daemon=False).start()


def _place() -> tuple[str, str]:
    """The host, and what else two processes need in common to share memory."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid")]
    except OSError:
        boot, spaces = "", []
    return f"{socket.gethostname()} {boot}", f"{os.geteuid()} {spaces}"


def _choose_transport(meeting: Meeting, config: Config, places: list[list[str]]) -> str:
    remote = [rank for rank, place in enumerate(places) if place[:2] != places[0][:2]]
    transport: str = config["shardline.transport"]
    if remote and (transport == "shm" or config["shardline.share_memory"]):
        key = "transport" if transport == "shm" else "share_memory"
        meeting.leave()
        raise ValueError(
            f"config key 'shardline.{key}' needs shared memory, but rank {remote[0]} does not "
            "have the host, container and user of rank 0"
        )
    if transport == "auto":
        return "gloo" if remote else "shm"
    return transport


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
