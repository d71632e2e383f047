"""Connects the ranks and creates the C++ engine."""

import contextlib
import os
import threading
import weakref
from typing import Any

import torch

from shardline import _native
from shardline._bridge import text_proto
from shardline._comm import trace
from shardline._comm.link import LANES, Link, Place, exchange_places
from shardline._comm.meeting import Meeting
from shardline._comm.session import exits_on_exception
from shardline._config import Config
from shardline._engine_options import engine_options
from shardline._gpu import Gpu
from shardline._logging import logger
from shardline._offload import io_options, offload_options
from shardline._planning import choose_stage, planner_options
from shardline._schema import OFFLOADS


class Runtime:
    """Owns the C++ engine. Sharded parameters need it, so it may outlive the Python engine."""

    # `adopt` sets it.
    port: _native.GraphPort

    def __init__(
        self,
        meeting: Meeting,
        config: Config,
        gpu: Gpu | None,
        model: dict[str, Any],
        gpu_bytes: int,
    ) -> None:
        """`model` is the part of EngineOptions that describes the parameters and the optimizer.

        `gpu_bytes` is how much of them is on the GPU already.
        """
        timeout_s = config["shardline.timeout_s"]
        places = exchange_places(meeting, timeout_s, gpu.identity() if gpu else "")
        try:
            local = _is_local(config, places)
            _check_one_rank_for_each_gpu(places)
        except ValueError:
            meeting.leave()
            raise
        gloo_only = config["shardline.transport"] == "gloo"
        lanes = [*LANES[:3], *["checkpoints"] * config["shardline.async_save"]]
        self.link = Link(meeting, places, lanes, timeout_s, gloo_only=gloo_only)
        try:
            self._create(config, gpu, self._options(config, gpu, model, gpu_bytes, places, local))
        except BaseException:
            self.link.close()
            raise
        if self.link.monitor:
            self.link.monitor.engine_call = self.native.call_of
        weakref.finalize(self, _close, self.native, self.link)

    def _options(
        self,
        config: Config,
        gpu: Gpu | None,
        model: dict[str, Any],
        gpu_bytes: int,
        places: list[Place],
        local: bool,
    ) -> dict[str, Any]:
        """Collective. EngineOptions."""
        meeting, on_gpu = self.link.meeting, gpu is not None
        copies = config["shardline.share_memory"] is False or not local
        neighbours = [
            r for r, place in enumerate(places) if place.host == places[meeting.rank].host
        ]
        own = [config[f"zero_optimization.{name}.nvme_path"] for name in OFFLOADS]
        paths = (
            meeting.exchange("swap", own, config["shardline.timeout_s"])
            if config.uses_disk()
            else [own] * meeting.size
        )
        self._reports_fallbacks = meeting.rank == next(r for r in neighbours if paths[r] == own)
        fixed = model | {
            "ranks_on_host": len(neighbours),
            "share_memory": not copies and not on_gpu,
            "force_collectives": copies,
        }
        if config.plans():
            fixed["planner"] = planner_options(config, meeting, gpu, len(neighbours), gpu_bytes)

        def complete() -> dict[str, Any]:
            return fixed | engine_options(config, meeting.size, on_gpu) | offload_options(config)

        if config.auto_stage:
            choose_stage(config, complete(), meeting, on_gpu)
        return complete()

    def _create(self, config: Config, gpu: Gpu | None, options: dict[str, Any]) -> None:
        meeting, connection = self.link.meeting, self.link.connection
        # Whether a rank can read a sharded weight by itself.
        self.shares_memory = (
            options["share_memory"] and config.offload_device("offload_param") != "nvme"
        )
        self.offloads_activations = config.activation_tier(gpu is not None)[0] != "none"
        self.ranks = meeting.size
        self.on_gpu = gpu is not None
        self.device = gpu.device if gpu else torch.device("cpu")
        self.names: list[str] = [param["name"] for param in options["params"]]
        # For Shardline's own tests: seeded delays and NaN in released buffers expose missing waits.
        seed = os.environ.get("_SHARDLINE_STRESS_SEED")
        text = text_proto(
            options | {"poison_released": bool(seed), "chunk_bytes": 2**16 if seed else 0}
        )
        io = text_proto(io_options(config)) if config.uses_disk() else None
        if gpu is None:
            device = {"ranks_on_host": options["ranks_on_host"]}
            if seed:
                device |= {"max_delay_us": 200, "delay_seed": int(seed) + 10 * meeting.rank}
            self.native = _native.Engine.on_cpu(text, connection, text_proto(device), io)
        else:
            nccl = {
                "timeout_s": config["shardline.timeout_s"],
                "symmetric_memory": config["compile.symmetric_memory"],
            }
            uses_nccl = meeting.size > 1 or options["force_collectives"]
            self.native = _native.Engine.on_gpu(
                text, connection, gpu, text_proto(nccl) if uses_nccl else None, io
            )

    def report_fallbacks(self) -> None:
        """Says where the disk is not reached in the fastest way, once for a host's directory."""
        for notice in self.native.take_notices() if self._reports_fallbacks else ():
            logger.warning("%s", notice)


def _close(native: _native.Engine, link: Link) -> None:
    def close() -> None:
        try:
            if os.getpid() == link.pid:
                native.finish_save()
        except (RuntimeError, ValueError) as error:
            logger.error("%s", error)
        if link.has_failed_call() and (note := trace.write_if_asked(link, "engine")):
            logger.error("%s", note)
        native.close()
        link.close()

    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        if exits_on_exception():  # The other ranks should hear soon.
            with contextlib.suppress(RuntimeError):  # As in a forked child.
                native.abandon()
        close()
    else:
        threading.Thread(target=close, daemon=False).start()


def _is_local(config: Config, places: list[Place]) -> bool:
    """Whether all ranks talk through shared memory, and none through Gloo."""
    remote = [rank for rank, place in enumerate(places) if place.memory != places[0].memory]
    transport = config["shardline.transport"]
    if remote and (transport == "shm" or config["shardline.share_memory"]):
        key = "transport" if transport == "shm" else "share_memory"
        raise ValueError(
            f"config key 'shardline.{key}' needs shared memory, but rank {remote[0]} does not "
            "have the host, container and user of rank 0"
        )
    return not remote and transport != "gloo"


def _check_one_rank_for_each_gpu(places: list[Place]) -> None:
    owners: dict[str, int] = {}
    for rank, place in enumerate(places):
        if place.gpu and owners.setdefault(place.gpu, rank) != rank:
            raise ValueError(
                f"ranks {owners[place.gpu]} and {rank} have the same GPU. Start one rank for each "
                "GPU, with LOCAL_RANK set, or train on the CPU with DS_ACCELERATOR=cpu"
            )
