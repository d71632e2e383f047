"""What `shardline plan` prints, as JSON and as text."""

import argparse
import json
import re
from typing import Any

from shardline._cli import lossy_offers
from shardline._cli.optimizer_state import OPTIMIZERS
from shardline._cli.prediction import Job, Prediction
from shardline._config.options import DEVICES
from shardline._options import LOSSY, Tier
from shardline._util import report

_SHOWN = 10
_TRAFFIC = {
    "host": "to and from the host",
    "disk": "to and from the disk",
    "tp": "tensor ranks",
    "cp": "context ranks",
    "ep": "expert ranks",
    "pp": "pipeline stages",
}


def describe(
    args: argparse.Namespace, job: Job, prediction: Prediction, ranked: list[Prediction]
) -> dict[str, Any]:
    """`ranked` has the meshes that were compared, if any were."""
    params, forecast = [weight.spec for weight in job.traced.weights], prediction.forecast
    batch = prediction.mesh.samples * prediction.passes * args.micro_batch_size
    described = report.describe_forecast(forecast)
    return {
        "prediction": True,
        "parameters": sum(param["numel"] for param in params),
        "trainable_parameters": sum(p["numel"] for p in params if p["trainable"]),
        "lora_modules": sorted(
            {found[1] for p in params if (found := re.search(r"(\w+)\.lora_", p["name"]))}
        ),
        **described,
        **_summary(prediction),
        "traffic": described["traffic"] | prediction.model_traffic,
        "compute_seconds": prediction.compute_seconds,
        "waiting_seconds": prediction.waiting_seconds,
        "bubble_seconds": prediction.bubble_seconds,
        "limits": job.limits,
        "global_batch_size": batch,
        "tokens_per_second": batch * args.sequence_length / prediction.step_seconds,
        "plan": report.describe_plan(forecast["plan"], prediction.names),
        "optimizer": job.optimizer,
        "lossy": [LOSSY[field] for field in _in_effect(job, prediction)],
        "without_effect": [
            lossy_offers.FLAGS[field]
            for field in sorted(job.lossy.difference(_in_effect(job, prediction)))
        ],
        "limit": lossy_offers.limit_of(prediction),
        "lossy_offers": lossy_offers.offers(job, prediction),
        "remedies": [] if prediction.fits else _remedies(args, job, prediction),
        "config": _config(args, job, prediction),
        "code": _code(job, prediction),
        "meshes": [_summary(other) for other in ranked],
    }


def _remedies(args: argparse.Namespace, job: Job, prediction: Prediction) -> list[str]:
    """The exact ways to need less memory that the command line has left open."""
    may_offload = prediction.mesh.size("pp") == 1
    is_open = {
        "--activation-checkpointing": not args.activation_checkpointing,
        "a smaller micro-batch": args.micro_batch_size > 1,
        "more ranks": True,
        "--nvme-path": may_offload and job.stage is None and not args.nvme_path,
        "--stage auto, which can offload, also to an --nvme-path": may_offload and job.stage,
    }
    return [remedy for remedy, holds in is_open.items() if holds]


def _in_effect(job: Job, prediction: Prediction) -> list[str]:
    """The fields of the job's lossy options that change something."""
    idle = {
        "quantized_weights": prediction.forecast["stage"] < 3 or prediction.mesh.shard_size == 1,
        "quantized_gradients": prediction.mesh.data_ranks == 1,
    }
    return [field for field in LOSSY if field in job.lossy and not idle.get(field)]


def _summary(prediction: Prediction) -> dict[str, Any]:
    return {
        "mesh": prediction.mesh.sizes,
        "hpz_partition_size": prediction.mesh.secondary_size,
        "stage": prediction.forecast["stage"],
        "accumulation_steps": prediction.passes,
        "fits": prediction.fits,
        "offloads": prediction.offloads,
        "device_bytes": prediction.device_bytes,
        "step_seconds": prediction.step_seconds,
        "bytes_between_hosts": prediction.bytes_between_hosts,
    }


def _config(args: argparse.Namespace, job: Job, prediction: Prediction) -> dict[str, Any]:
    forecast, mesh, limits = prediction.forecast, prediction.mesh, job.limits
    zero: dict[str, Any] = {"stage": forecast["stage"]}
    if mesh.secondary_size > 1 and forecast["stage"] == 3:
        zero["zero_hpz_partition_size"] = mesh.secondary_size
    lossy = _in_effect(job, prediction)
    zero |= {f"zero_{field}": True for field in lossy if field.startswith("quantized_")}
    masters = {"bf16_master_weights_and_grads": True} if "bf16_masters" in lossy else {}
    movable = {}
    for field, section, flag in (
        ("state_tier", "offload_optimizer", "offload_opt_states"),
        ("weight_tier", "offload_param", "offload_parameters"),
    ):
        if (tier := Tier[forecast[field]]) is not Tier.DEVICE:
            path = {"nvme_path": args.nvme_path} if tier is Tier.DISK else {}
            zero[section] = {"device": DEVICES[tier]} | path
            movable[flag] = True
    own: dict[str, Any] = {
        "memory_budget": limits if "host" in limits else {"host": limits["device"]}
    }
    # Without it, a job on several hosts would choose its own.
    if mesh.ranks > job.hardware.ranks_per_host or mesh.size("dp_replicate") > 1:
        own["shard_size"] = mesh.shard_size
    if job.disabled_passes:
        own["disabled_passes"] = job.disabled_passes
    if "eight_bit_moments" in lossy:
        own["optimizer_state"] = "8bit"
    loop = {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": prediction.passes,
        "optimizer": {"type": OPTIMIZERS[job.optimizer][0], "params": {"lr": 1e-5}},
    }
    return {
        **(loop if mesh.size("pp") == 1 else {}),  # A pipeline's schedule runs the loop.
        **({} if args.dtype == "fp32" else {args.dtype: {"enabled": True} | masters}),
        "zero_optimization": zero,
        **({"compile": movable} if movable else {}),
        "shardline": own,
    }


def _code(job: Job, prediction: Prediction) -> list[str]:
    """What the config cannot say."""
    mesh = prediction.mesh
    if not mesh.model_dimensions and tuple(mesh.sizes)[1:] != ("dp_replicate",):
        return []
    device, names = "cpu" if job.hardware.on_host else "cuda", tuple(mesh.sizes)
    call = (
        "shardline.initialize(model=model, config=config, mesh=mesh)"
        if mesh.size("pp") == 1
        else "shardline.shard(model, optimizer, mesh=mesh, config=config)"
    )
    sizes = tuple(mesh.sizes.values())
    lines = [f"mesh = init_device_mesh({device!r}, {sizes}, mesh_dim_names={names})"]
    if split := [name for name in names if not name.startswith("dp_") and mesh.size(name) > 1]:
        lines.append(
            f"# Parallelize the model along {' and '.join(f'mesh[{n!r}]' for n in split)}."
        )
    return [line.replace("'", '"') for line in (*lines, call)]


def _flags(summary: dict[str, Any]) -> str:
    secondary: int = summary["hpz_partition_size"]
    sizes = ",".join(f"{name}={size}" for name, size in summary["mesh"].items())
    return sizes + f" with hpZ {secondary}" * (secondary > 1)


def _ranking(meshes: list[dict[str, Any]]) -> list[str]:
    """The best few, and the best with each other set of dimensions."""
    kinds = {(*row["mesh"], row["hpz_partition_size"] > 1): row for row in reversed(meshes)}
    shown = [row for place, row in enumerate(meshes) if place < 3 or row in kinds.values()][:_SHOWN]
    width = max(len(_flags(row)) for row in shown)
    lines = [
        "",
        f"Of {len(meshes)} meshes, the best three and the best of each other kind",
        f"  {'mesh':<{width}}  stage  passes   step, s      memory  between hosts",
    ]
    for row in shown:
        note = "  does not fit" if not row["fits"] else "  offloads" * row["offloads"]
        lines.append(
            f"  {_flags(row):<{width}}{row['stage']:>7}{row['accumulation_steps']:>8}"
            f"{row['step_seconds']:>#10.4g}{report.size(row['device_bytes']):>12}"
            f"{report.size(row['bytes_between_hosts']):>15}{note}"
        )
    return lines


def text(title: str, result: dict[str, Any]) -> str:
    size, plan = report.size, result["plan"]
    lines = [f"{title}. Nothing was run."]
    if modules := ", ".join(result["lora_modules"]):
        lines.append(f"With LoRA on {modules}, {result['trainable_parameters']:,} of them train.")
    if result["lossy"]:
        lines.append(f"Lossy options: {', '.join(result['lossy'])}.")
    if flags := " and ".join(result["without_effect"]):
        lines.append(f"No effect at this stage on these ranks: {flags}.")
    if keys := ", ".join(result["unpriced_keys"]):
        lines.append(f"Not priced, of the config: {keys}.")
    lines.append(
        f"{'Recommended mesh' if result['meshes'] and result['fits'] else 'Mesh'}: "
        f"{_flags(result)}, for {result['global_batch_size']:,} sample(s) in "
        f"{result['accumulation_steps']} pass(es) a step"
    )
    lines += _ranking(result["meshes"]) if result["meshes"] else []
    whose = "a rank of the fullest stage" if result["mesh"].get("pp", 1) > 1 else "each rank"
    lines += ["", f"Memory of {whose}"]
    for tier, uses in result["memory"].items():
        if uses:
            limit = f" of {size(result['limits'][tier])}" if tier in result["limits"] else ""
            lines.append(f"  {tier:<22}{size(sum(uses.values())):>11}{limit}")
            lines += [f"    {kind:<20}{size(count):>11}" for kind, count in uses.items()]
    lines += ["", "Traffic of each rank in a step"]
    for name, count in result["traffic"].items():
        if count or name not in _TRAFFIC:
            lines.append(f"  {_TRAFFIC.get(name, name):<22}{size(count):>11}")
    if between := result["bytes_between_hosts"]:
        lines.append(f"Between hosts, all ranks together send {size(between)}.")
    shares = {
        "compute_seconds": "compute",
        "waiting_seconds": "torch's collectives",
        "bubble_seconds": "the pipeline's bubble",
    }
    spent = ", ".join(f"{result[key]:.3g} s {name}" for key, name in shares.items() if result[key])
    lines += [
        "",
        f"Step: {result['step_seconds']:.3g} s, of which {spent}; "
        f"{result['tokens_per_second']:,.0f} tokens/s in all",
        f"Plan: {len(plan['kept'])} weights kept, {len(plan['deferred'])} gradients deferred, "
        f"{len(plan['offloaded_state'])} states and {len(plan['offloaded_weights'])} weights "
        "offloaded",
        "",
        *lossy_offers.text(result),
    ]
    if not result["fits"]:
        lines.append(f"It does not fit. Try {', or '.join(result['remedies'])}.")
        if fitting := [offer["flags"] for offer in result["lossy_offers"] if offer["fits"]]:
            lines.append(f"It would fit with the lossy {' '.join(fitting[0])}.")
        return "\n".join(lines)
    lines += ["It fits. A config to use:", json.dumps(result["config"], indent=2)]
    if keys := ", ".join(result["dropped_keys"]):
        lines.append(f"It leaves out or changes these keys of your config: {keys}.")
    return "\n".join([*lines, "", *result["code"]] if result["code"] else lines)
