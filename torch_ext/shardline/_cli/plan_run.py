"""Runs `shardline plan`: from its flags to a job and a mesh, and on to the output."""

import argparse
import dataclasses
import json

from shardline._cli import hardware, picture, plan_output
from shardline._cli.mesh_shape import MeshShape
from shardline._cli.model_build import DTYPES, Lora, find_config
from shardline._cli.model_trace import trace_model
from shardline._cli.optimizer_state import OPTIMIZERS
from shardline._cli.plan_config import dropped_keys, read_config, take_config
from shardline._cli.prediction import Job, misfit, predict, rank_meshes
from shardline._options import Tier
from shardline._util import report

_MOST_RANKS = 2**24


def plan(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    given = read_config(args)
    unpriced = take_config(args, given)
    args.stage, args.micro_batch_size = args.stage or "auto", args.micro_batch_size or 1
    mesh = _given_mesh(args)
    ranks = mesh.ranks if mesh else args.world_size
    micro_batches = _micro_batches(args, mesh.samples if mesh else ranks)
    job = _job(args, hardware.find(args.hardware, ranks))
    ranked = [] if mesh else rank_meshes(job, ranks, micro_batches)
    if mesh is None and not ranked:
        raise ValueError(
            f"no mesh of {ranks} ranks fits the model and {micro_batches} micro-batch(es) in a "
            "step. Give a --global-batch-size that the ranks can share"
        )
    mesh = mesh or ranked[0].mesh
    passes, rest = divmod(micro_batches, mesh.samples)
    if rest:
        raise ValueError(
            f"--global-batch-size is {args.global_batch_size}, but one pass of all ranks takes "
            f"{mesh.samples * args.micro_batch_size} samples, which does not divide it"
        )
    if reason := misfit(job, mesh, passes):
        raise ValueError(f"cannot use the mesh {mesh}: {reason}")

    prediction = predict(job, mesh, passes)
    result = plan_output.describe(args, job, prediction, ranked)
    result |= {"unpriced_keys": unpriced, "dropped_keys": dropped_keys(given, result["config"])}
    title = (
        f"Prediction for {result['parameters']:,} parameters on {ranks:,} x {args.hardware}, "
        f"at stage {result['stage']}"
    )
    if args.picture:
        args.picture.write_text(picture.draw(prediction.forecast, job.limits, title))
    if args.trace:
        args.trace.write_text(report.perfetto({"predicted": prediction.forecast["timeline"]}))
    print(json.dumps(result, indent=1) if args.json else plan_output.text(title, result))
    return 0 if prediction.fits else 1


def _given_mesh(args: argparse.Namespace) -> MeshShape | None:
    """None if the command is to choose."""
    ranks, secondary = args.world_size, args.hpz_partition_size or 1
    if args.mesh is not None and args.shard_size:
        raise ValueError("give --mesh or --shard-size, since a mesh has a shard size of its own")
    if ranks is None and args.mesh in (None, "auto"):
        raise ValueError("give --world-size, or a --mesh with sizes")
    if args.mesh == "auto":
        if args.hpz_partition_size:
            raise ValueError("--mesh auto tries secondary shards itself: drop --hpz-partition-size")
        return None
    if args.mesh is not None:
        mesh = MeshShape.parse(args.mesh)
    elif ranks % (size := args.shard_size or ranks):
        raise ValueError(f"--shard-size is {size}, which does not divide the {ranks} ranks")
    else:
        mesh = MeshShape.of(dp_replicate=ranks // size, dp_shard=size)
    if mesh.ranks > _MOST_RANKS:
        raise ValueError(f"the mesh {mesh} has more than {_MOST_RANKS} ranks")
    if ranks not in (None, mesh.ranks):
        raise ValueError(f"the mesh {mesh} has {mesh.ranks} ranks, but --world-size is {ranks}")
    if secondary > 1 and mesh.size("dp_replicate") > 1:
        raise ValueError("--hpz-partition-size shards over all data ranks, and so has no replicas")
    if mesh.data_ranks % secondary:
        raise ValueError(
            f"--hpz-partition-size is {secondary}, which does not divide the {mesh.data_ranks} "
            "data ranks"
        )
    return dataclasses.replace(mesh, secondary_size=secondary)


def _micro_batches(args: argparse.Namespace, samples: int) -> int:
    """Of all ranks in a step, of which they take `samples` at a time."""
    if args.global_batch_size is None:
        return samples * int(args.accumulation_steps or 1)
    if args.accumulation_steps:
        raise ValueError("give --global-batch-size or --accumulation-steps: one sets the other")
    count, rest = divmod(args.global_batch_size, args.micro_batch_size)
    if rest:
        raise ValueError("--global-batch-size must be a multiple of --micro-batch-size")
    return int(count)


def _job(args: argparse.Namespace, profile: hardware.Hardware) -> Job:
    if args.nvme_path and args.stage != "auto":
        raise ValueError(
            "--nvme-path needs --stage auto, since a fixed stage, also a config's, has no offload"
        )
    if args.host_memory is not None and profile.on_host:
        if args.device_memory is not None:
            raise ValueError("the CPU has one memory: give --device-memory or --host-memory")
        args.device_memory, args.host_memory = args.host_memory, None
    lora = None
    if args.lora_rank:
        lora = Lora(args.lora_rank, args.lora_target_modules, args.lora_modules_to_save)
    elif args.lora_target_modules or args.lora_modules_to_save:
        raise ValueError("--lora-target-modules and --lora-modules-to-save need --lora-rank")
    args.dtype = args.dtype or ("fp32" if profile.on_host else "bf16")
    args.optimizer = args.optimizer or "adamw"
    lossy = _lossy(args)
    shape = (args.micro_batch_size, args.sequence_length)
    path = find_config(args.model, args.revision)
    recomputes = args.activation_checkpointing
    traced = trace_model(path, lora, shape, DTYPES[args.dtype], recomputes, profile)

    given = {"device": args.device_memory, "host": args.host_memory}
    limits = {"device": int(profile.device_memory)}
    limits |= {} if profile.on_host else {"host": int(profile.host_memory)}
    limits |= {tier: count for tier, count in given.items() if count is not None}
    stage = None if args.stage == "auto" else int(args.stage)
    farthest = Tier.DISK if args.nvme_path else Tier.HOST
    passes = list(args.disabled_passes or ())
    return Job(traced, profile, limits, stage, farthest, passes, args.dtype, args.optimizer, lossy)


def _lossy(args: argparse.Namespace) -> frozenset[str]:
    named = {
        "eight_bit_moments": args.optimizer_state == "8bit",
        "bf16_masters": args.no_master_weights,
        "quantized_weights": args.quantized_weights,
        "quantized_gradients": args.quantized_gradients,
    }
    kind, moments = OPTIMIZERS[args.optimizer]
    if named["eight_bit_moments"] and not moments:
        raise ValueError(f"{kind} keeps its own state, so the optimizer state cannot be 8bit")
    if named["bf16_masters"] and args.dtype != "bf16":
        raise ValueError(f"training with no master weights needs --dtype bf16, not {args.dtype}")
    return frozenset(field for field, on in named.items() if on)
