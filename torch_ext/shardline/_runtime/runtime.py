"""Connects the ranks and creates the C++ engine."""

import contextlib
import os
import threading
import weakref
from typing import Any

import torch

from shardline import _native
from shardline._backend.lifetime import exits_on_exception
from shardline._job import trace
from shardline._job.connection import LANES, JobConnection, RankIdentity, exchange_identities
from shardline._job.gpu import Gpu
from shardline._job.rendezvous import Rendezvous
from shardline._options import Options, Tier
from shardline._runtime.engine_options import engine_options
from shardline._runtime.planning import choose_stage, planner_options
from shardline._util.bridge import text_proto
from shardline._util.logging import logger


class Runtime:
    """Owns the C++ engine. Sharded parameters need it, so it may outlive the Python engine."""

    # The session opens it.
    port: _native.GraphPort

    def __init__(
        self,
        rendezvous: Rendezvous,
        options: Options,
        gpu: Gpu | None,
        model: dict[str, Any],
        gpu_bytes: int,
    ) -> None:
        """`model` is the part of EngineOptions that describes the parameters and the optimizer.

        `gpu_bytes` is how much of them is on the GPU already.
        """
        # With `auto_stage`, they are replaced by the planner's choice.
        self.options = options
        self.rank, self.ranks = rendezvous.rank, rendezvous.size
        timeout_s = options.timeout_s
        identities = exchange_identities(rendezvous, timeout_s, gpu.identity() if gpu else "")
        try:
            local = _is_local(options, identities)
            _check_one_rank_for_each_gpu(identities)
        except ValueError:
            rendezvous.leave()
            raise
        gloo_only = options.transport == "gloo"
        lanes = [*LANES[:3], "checkpoints"] if options.async_save else LANES[:3]
        self.connection = JobConnection(
            rendezvous, identities, lanes, timeout_s, gloo_only=gloo_only
        )
        try:
            self._create(gpu, self._engine_options(gpu, model, gpu_bytes, identities, local))
        except BaseException:
            self.connection.close()
            raise
        self.connection.health.engine_call = self.native.call_of
        weakref.finalize(self, _close, self.native, self.connection)

    def _engine_options(
        self,
        gpu: Gpu | None,
        model: dict[str, Any],
        gpu_bytes: int,
        identities: list[RankIdentity],
        local: bool,
    ) -> dict[str, Any]:
        """Collective. EngineOptions."""
        rendezvous, on_gpu = self.connection.rendezvous, gpu is not None
        options = self.options
        copies = options.share_memory is False or not local
        neighbours = [
            r
            for r, identity in enumerate(identities)
            if identity.host == identities[rendezvous.rank].host
        ]
        own = [options.offload_state.directory, options.offload_weights.directory]
        paths = (
            rendezvous.exchange("swap", own, options.timeout_s)
            if options.uses_disk()
            else [own] * rendezvous.size
        )
        self._reports_fallbacks = rendezvous.rank == next(r for r in neighbours if paths[r] == own)
        fixed = model | {
            "ranks_on_host": len(neighbours),
            "share_memory": not copies and not on_gpu,
            "force_collectives": copies,
        }
        if options.plans():
            fixed["planner"] = planner_options(options, rendezvous, gpu, len(neighbours), gpu_bytes)
        if options.auto_stage:
            farthest = fixed | engine_options(options, on_gpu)
            self.options = choose_stage(options, farthest, rendezvous.size, on_gpu)
        return fixed | engine_options(self.options, on_gpu)

    def _create(self, gpu: Gpu | None, engine: dict[str, Any]) -> None:
        rendezvous, connection = self.connection.rendezvous, self.connection.native
        options = self.options
        # Whether a rank can read a sharded weight by itself.
        self.shares_memory = (
            engine["share_memory"] and options.offload_weights.tier is not Tier.DISK
        )
        self.offloads_activations = (
            options.activation_offload(gpu is not None).tier is not Tier.DEVICE
        )
        self.on_gpu = gpu is not None
        self.device = gpu.device if gpu else torch.device("cpu")
        self.names: list[str] = [param["name"] for param in engine["params"]]
        # For Shardline's own tests: seeded delays and NaN in released buffers expose missing waits.
        seed = os.environ.get("_SHARDLINE_STRESS_SEED")
        text = text_proto(
            engine | {"poison_released": bool(seed), "chunk_bytes": 2**16 if seed else 0}
        )
        io = text_proto(options.io_options()) if options.uses_disk() else None
        if gpu is None:
            device = {"ranks_on_host": engine["ranks_on_host"]}
            if seed:
                device |= {"max_delay_us": 200, "delay_seed": int(seed) + 10 * rendezvous.rank}
            self.native = _native.Engine.on_cpu(text, connection, text_proto(device), io)
        else:
            nccl = {
                "timeout_s": options.timeout_s,
                "symmetric_memory": options.symmetric_memory,
            }
            uses_nccl = rendezvous.size > 1 or engine["force_collectives"]
            self.native = _native.Engine.on_gpu(
                text, connection, gpu, text_proto(nccl) if uses_nccl else None, io
            )

    def report_fallbacks(self) -> None:
        """Says where the disk is not reached in the fastest way, once for a host's directory."""
        for notice in self.native.take_notices() if self._reports_fallbacks else ():
            logger.warning("%s", notice)


def _close(native: _native.Engine, connection: JobConnection) -> None:
    def close() -> None:
        try:
            if os.getpid() == connection.pid:
                native.finish_save()
        except (RuntimeError, ValueError) as error:
            logger.error("%s", error)
        if connection.has_failed_call() and (note := trace.write_if_asked(connection, "engine")):
            logger.error("%s", note)
        native.close()
        connection.close()

    # The garbage collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        if exits_on_exception():  # The other ranks should hear soon.
            with contextlib.suppress(RuntimeError):  # As in a forked child.
                native.abandon()
        close()
    else:
        threading.Thread(target=close, daemon=False).start()


def _is_local(options: Options, identities: list[RankIdentity]) -> bool:
    """Whether all ranks talk through shared memory, and none through Gloo."""
    remote = [
        rank for rank, identity in enumerate(identities) if identity.memory != identities[0].memory
    ]
    transport = options.transport
    if remote and (transport == "shm" or options.share_memory):
        key = "transport" if transport == "shm" else "share_memory"
        raise ValueError(
            f"{options.name(key)} needs shared memory, but rank {remote[0]} does not "
            "have the host, container and user of rank 0"
        )
    return not remote and transport != "gloo"


def _check_one_rank_for_each_gpu(identities: list[RankIdentity]) -> None:
    owners: dict[str, int] = {}
    for rank, identity in enumerate(identities):
        if identity.gpu and owners.setdefault(identity.gpu, rank) != rank:
            raise ValueError(
                f"ranks {owners[identity.gpu]} and {rank} have the same GPU. Start one rank for "
                "each GPU, with LOCAL_RANK set, or train on the CPU with DS_ACCELERATOR=cpu"
            )
