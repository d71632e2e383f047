"""Connects the ranks and creates the C++ engine. zero/start/start.h has the steps."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._backend.lifetime import exits_on_exception
from shardline._job import trace
from shardline._job.connection import LANES, JobConnection
from shardline._job.gpu import Gpu
from shardline._job.kept_memory import KeptMemory
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._job.stop_points import StopPoints
from shardline._options import Options, Tier
from shardline._runtime.edits import Edits
from shardline._runtime.engine_options import engine_options, snapshot_copies
from shardline._runtime.peak_gauge import PeakGauge
from shardline._runtime.planning import StartPlanner
from shardline._runtime.savings import savings
from shardline._runtime.shard_groups import check_features, on_hosts, secondary_size
from shardline._util import exit_status
from shardline._util.bridge import text_proto
from shardline._util.logging import logger


class Runtime:
    """Owns the C++ engine. Sharded parameters need it, so it may outlive the Python engine."""

    # The session opens it.
    port: _native.GraphPort

    def __init__(
        self,
        rendezvous: Rendezvous,
        mesh: Mesh,
        options: Options,
        gpu: Gpu | None,
        model: dict[str, Any],
        domains: Sequence[Sequence[int]],
        gpu_bytes: int,
    ) -> None:
        """`model` is the part of EngineOptions that describes the parameters and the optimizer.

        `domains` has the data ranks' pieces for each domain after the first, and `gpu_bytes` is how
        much of the parameters is on the GPU already.
        """
        # With `auto_stage`, they are replaced by the planner's choice.
        self.options = options
        self.mesh = mesh
        self._domains = domains
        self.on_gpu = gpu is not None
        self._gpu = gpu
        self.device = gpu.device if gpu else torch.device("cpu")
        self.names: list[str] = [param["name"] for param in model["params"]]
        rendezvous, host_map = self._map_hosts(rendezvous.among(mesh.job_ranks))
        self.rank, self.ranks = self.mesh.data_rank, self.mesh.data_ranks
        _require_one_host_if_asked(rendezvous, host_map, options, self.mesh)
        lanes = [*LANES[:3], "checkpoints"] if options.uses_background_lane() else LANES[:3]
        self.connection = JobConnection(rendezvous, host_map, lanes, options.timeout_s)
        try:
            self._reports_fallbacks = _is_first_in_directory(rendezvous, host_map, options)
            engine = self._settle_options(host_map, gpu, model, gpu_bytes)
            self.native = self._start(engine, gpu)
            if gpu is not None:
                self.native.set_memory_gauge(PeakGauge(gpu.memory_counters))
        except BaseException:
            self.connection.close()
            raise
        self._engine_options = engine
        self.edits = Edits(self.native, self.mesh)
        self.connection.health.engine_call = self.native.call_of
        mesh = self.mesh
        if domains or max(mesh.parts, mesh.replicas, mesh.context_size) > 1:
            self.connection.health.watch_mesh(model_spans_all=bool(domains) or mesh.samples == 1)
        self.stop_points = StopPoints(self.connection, is_pipeline=mesh.stages > 1)
        self._close = weakref.finalize(self, _close, self.native, self.connection)
        # Whether a rank can read a sharded weight by itself.
        self.shares_memory: bool = (
            engine["share_memory"] and self.options.offload_weights.tier is not Tier.DISK
        )
        activations = self.options.activation_offload(self.on_gpu)
        self.offloads_activations = activations.tier is not Tier.DEVICE

    def _map_hosts(self, rendezvous: Rendezvous) -> tuple[Rendezvous, _native.HostMap]:
        """Collective. Settles the order of the mesh, which both results have."""
        options, gloo_only = self.options, self.options.transport == "gloo"
        host_map = rendezvous.map_hosts(options.timeout_s, gloo_only=gloo_only)
        try:
            self.mesh = on_hosts(self.mesh, options, self._hosts(host_map), bool(self._domains))
            check_features(self.mesh, options, bool(self._domains))
        except ValueError:
            rendezvous.leave()
            raise
        if (ordered := rendezvous.among(self.mesh.job_ranks)) is rendezvous:
            return rendezvous, host_map
        return ordered, ordered.map_hosts(options.timeout_s, gloo_only=gloo_only)

    def _settle_options(
        self, host_map: _native.HostMap, gpu: Gpu | None, model: dict[str, Any], gpu_bytes: int
    ) -> dict[str, Any]:
        """Collective. Returns the EngineOptions."""
        rendezvous, options = self.connection.rendezvous, self.options

        if options.snapshot_steps is not None and any(p["trainable"] for p in model["params"]):
            kept = KeptMemory.find()
            keepers = rendezvous.exchange("keepers", kept and kept.host, options.timeout_s)
            model = model | {"snapshot_copies": snapshot_copies(keepers)}

        def so_far() -> dict[str, Any]:
            own = engine_options(self.options, self.on_gpu)
            return model | self._path(host_map) | own | self._mesh_options()

        if options.stage == 0:  # It has no shards, so all data ranks are one group.
            self.mesh = self.mesh.with_shard_size(self.ranks)
        self._ranks_on_host: int = self._path(host_map)["ranks_on_host"]
        if options.plans():
            planner = StartPlanner(rendezvous, options, gpu, self._ranks_on_host, gpu_bytes)
            model = model | {"planner": planner.planner_options()}
            if options.auto_stage:
                self.options = planner.choose_stage(so_far(), self.mesh)
            self.mesh = planner.choose_shard_size(so_far(), self.mesh, self._hosts(host_map))
        return so_far()

    def _hosts(self, host_map: _native.HostMap) -> Sequence[int]:
        """Where no memory is shared, it is the network that a group is to stay off."""
        shares_none = self.options.transport == "gloo" or self.on_gpu
        return host_map.machines if shares_none else host_map.hosts

    def _path(self, host_map: _native.HostMap) -> dict[str, Any]:
        always_copy = self.options.always_copies(self.mesh.data_ranks)
        run = self.mesh.shard_size
        return _native.choose_path(host_map, self.mesh.rank, self.on_gpu, always_copy, run)

    def _mesh_options(self) -> dict[str, Any]:
        mesh = self.mesh.options()
        if secondary := secondary_size(self.mesh, self.options):
            mesh["secondary_size"] = secondary
        if self._domains:
            mesh["domains"] = [{"pieces": list(pieces)} for pieces in self._domains]
        return {"mesh": mesh} if mesh else {}

    def _start(self, engine: dict[str, Any], gpu: Gpu | None) -> _native.Engine:
        cpu = {}
        # For Shardline's own tests: seeded delays and NaN in released buffers expose missing waits.
        if seed := os.environ.get("_SHARDLINE_STRESS_SEED"):
            engine = engine | {"poison_released": True, "chunk_bytes": 2**16}
            cpu = {"max_delay_us": 200, "delay_seed": int(seed) + 10 * self.mesh.rank}
        return _native.start_engine(
            self.connection.native,
            text_proto(engine),
            text_proto(self.options.io_options()),
            text_proto(cpu),
            gpu,
            self.options.symmetric_memory,
        )

    @functools.cached_property
    def lossy_savings(self) -> dict[str, dict[str, int]]:
        """As `savings` gives them."""
        return savings(self.options, self._engine_options, self.ranks, self.on_gpu)

    def free_bytes(self) -> int:
        """What this rank could still allocate on its device."""
        if self._gpu is not None:
            return self._gpu.usable_bytes()
        own = _native.usable_memory() // self._ranks_on_host - _kib("self/status", "VmRSS") * 1024
        return max(0, min(own, _kib("meminfo", "MemAvailable") * 1024 // self._ranks_on_host))

    def peak_bytes(self) -> int:
        """The most that torch has had allocated on the GPU, or that the process has had in RAM."""
        if self._gpu is not None:
            return self._gpu.memory_counters()["peak"]
        return _kib("self/status", "VmHWM") * 1024

    def close(self) -> None:
        """Ends the engine now, and not when the last reference goes. Whole weights stay valid."""
        self._close()

    def report_fallbacks(self) -> None:
        """Says where the disk is not reached in the fastest way, once for a host's directory."""
        for notice in self.native.take_notices() if self._reports_fallbacks else ():
            logger.warning("%s", notice)


def _kib(file: str, field: str) -> int:
    return int(Path("/proc", file).read_bytes().split(f"{field}:".encode())[1].split()[0])


def finish_last_save(native: _native.Engine) -> None:
    """Waits for a save in the background, whose error no call of the user's will raise."""
    try:
        native.finish_save()
    except (RuntimeError, ValueError, OSError) as error:
        logger.error("%s", error)
        exit_status.fail()


def _close(native: _native.Engine, connection: JobConnection) -> None:
    def close() -> None:
        if os.getpid() == connection.pid:
            finish_last_save(native)
        if connection.has_failed_call() and (note := trace.write_if_asked(connection, "engine")):
            logger.error("%s", note)
        native.close()
        connection.release()

    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        if exits_on_exception():  # The other ranks should hear soon.
            with contextlib.suppress(RuntimeError):  # As in a forked child.
                native.abandon()
        close()
    else:
        threading.Thread(target=close, daemon=False).start()


def _require_one_host_if_asked(
    rendezvous: Rendezvous, host_map: _native.HostMap, options: Options, mesh: Mesh
) -> None:
    """The transport "shm" needs it of all ranks, and `share_memory` of each shard group."""
    if options.transport == "shm":
        key, run = "transport", mesh.size
    elif options.share_memory:
        key, run = "share_memory", mesh.data_ranks if options.stage == 0 else mesh.shard_size
    else:
        return
    hosts = host_map.hosts
    for rank, host in enumerate(hosts):
        if host != hosts[first := rank - rank % run]:
            rendezvous.leave()
            raise ValueError(
                f"{options.name(key)} needs shared memory, but {rendezvous.name([rank])} does not "
                f"have the host, container and user of {rendezvous.name([first])}"
            )


def _is_first_in_directory(
    rendezvous: Rendezvous, host_map: _native.HostMap, options: Options
) -> bool:
    """Collective. Whether no earlier rank of this machine has the same swap directories."""
    if not options.uses_disk():
        return False
    own = [options.offload_state.directory, options.offload_weights.directory]
    directories = rendezvous.exchange("swap", own, options.timeout_s)
    places = list(zip(host_map.machines, directories, strict=True))
    return places.index(places[rendezvous.rank]) == rendezvous.rank
