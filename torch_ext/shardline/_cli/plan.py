"""`shardline plan`: will it fit, and how fast?"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._cli import hardware, picture
from shardline._cli.model_build import Lora, find_config
from shardline._config.config import Config
from shardline._config.options import DEVICES
from shardline._config.schema import KEYS
from shardline._options import Tier
from shardline._runtime.engine_options import engine_options
from shardline._util import report
from shardline._util.bridge import text_proto

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_EXAMPLE = """example:
  shardline plan config.json --world-size 64 --sequence-length 4096 --hardware h100
  shardline plan Qwen/Qwen3-8B --world-size 8 --sequence-length 4096 --hardware a100 --lora-rank 16

The exit status is 0 if the model fits, 1 if it does not, and 2 for bad input."""


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24}")
    return int(text)


def _bytes(text: str) -> int:
    try:
        return int(KEYS["shardline.memory_budget.device"].read(text))
    except ValueError as expected:
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None


def _names(text: str) -> list[str]:
    """A comma inside braces belongs to a regular expression."""
    if not (names := re.findall(r"(?:\{[^}]*\}|[^,\s])+", text)):
        raise argparse.ArgumentTypeError(f"{text!r} has no name")
    return names


def add_to(commands: Any) -> None:
    summary = "predict a language model's memory and step time with AdamW, with no GPU or weights"
    parser = commands.add_parser(
        "plan",
        help=summary,
        description=summary,
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its directory")
    add("--revision", help="the branch, tag or commit on the hub")
    add("--world-size", type=positive, required=True, metavar="N", help="the number of ranks")
    add("--sequence-length", type=positive, required=True, metavar="N")
    add("--micro-batch-size", type=positive, default=1, metavar="N", help="default: 1")
    add("--accumulation-steps", type=positive, default=1, metavar="N", help="default: 1")
    add("--hardware", required=True, help=f"{', '.join(hardware.PRESETS)}, cpu or a JSON profile")
    add("--dtype", choices=_DTYPES, help="default: bf16 on GPUs, and fp32 on the CPU")
    add("--activation-checkpointing", action="store_true", help="recompute each layer")
    add("--lora-rank", type=positive, metavar="N", help="train only LoRA adapters of this rank")
    add(
        "--lora-target-modules",
        type=_names,
        metavar="NAMES",
        help="as in PEFT: names with commas, all-linear or a regular expression; default: PEFT's",
    )
    add("--lora-modules-to-save", type=_names, metavar="NAMES", help="modules that train in full")
    add("--stage", choices=["auto", "1", "2", "3"], default="auto", help="only auto offloads")
    add("--device-memory", type=_bytes, metavar="SIZE", help="a rank's budget, such as 70GiB")
    add("--host-memory", type=_bytes, metavar="SIZE", help="the same for a GPU's host")
    add("--nvme-path", metavar="DIRECTORY", help="allows offload to disk")
    add("--json", action="store_true", help="print JSON")
    add("--picture", type=Path, metavar="SVG", help="draw memory and the timeline")
    add("--trace", type=Path, metavar="JSON", help="write the timeline for Perfetto")


def run(args: argparse.Namespace) -> int:
    from shardline._cli.model_trace import trace_model  # It loads much of torch.

    profile = hardware.find(args.hardware, args.world_size)
    if args.nvme_path and args.stage != "auto":
        raise ValueError("--nvme-path needs --stage auto")
    if args.host_memory is not None and profile.on_host:
        if args.device_memory is not None:
            raise ValueError("the CPU has one memory: give --device-memory or --host-memory")
        args.device_memory, args.host_memory = args.host_memory, None
    lora = None
    if args.lora_rank:
        lora = Lora(args.lora_rank, args.lora_target_modules, args.lora_modules_to_save)
    elif args.lora_target_modules or args.lora_modules_to_save:
        raise ValueError("--lora-target-modules and --lora-modules-to-save need --lora-rank")
    dtype = args.dtype or ("fp32" if profile.on_host else "bf16")
    shape = (args.micro_batch_size, args.sequence_length)
    path = find_config(args.model, args.revision)
    traced = trace_model(path, lora, shape, _DTYPES[dtype], args.activation_checkpointing, profile)

    given = {"device": args.device_memory, "host": args.host_memory}
    limits = {"device": int(profile.device_memory)}
    limits |= {} if profile.on_host else {"host": int(profile.host_memory)}
    limits |= {tier: count for tier, count in given.items() if count is not None}
    request = {
        "options": _options(args, profile, limits) | {"params": traced.params},
        "world_size": args.world_size,
        "trace": traced.trace,
        "machine": profile.machine(args.world_size),
    }
    forecast = _native.forecast(text_proto(request), args.stage == "auto")

    tokens = args.world_size * args.accumulation_steps * shape[0] * shape[1]
    result = {
        "prediction": True,
        "parameters": sum(param["numel"] for param in traced.params),
        "trainable_parameters": sum(p["numel"] for p in traced.params if p["trainable"]),
        "lora_modules": sorted(
            {found[1] for p in traced.params if (found := re.search(r"(\w+)\.lora_", p["name"]))}
        ),
        "stage": forecast["stage"],
        **report.describe_forecast(forecast),
        "limits": limits,
        "tokens_per_second": tokens / forecast["step_seconds"],
        "plan": report.describe_plan(forecast["plan"], [p["name"] for p in traced.params]),
        "config": _config(args, dtype, forecast, limits),
    }
    title = (
        f"Prediction for {result['parameters']:,} parameters on {args.world_size:,} x "
        f"{args.hardware}, at stage {forecast['stage']}"
    )
    if args.picture:
        args.picture.write_text(picture.draw(forecast, limits, title))
    if args.trace:
        args.trace.write_text(report.perfetto({"predicted": forecast["timeline"]}))
    print(json.dumps(result, indent=1) if args.json else _text(title, result))
    return 0 if forecast["fits"] else 1


def _options(
    args: argparse.Namespace, profile: hardware.Hardware, limits: dict[str, int]
) -> dict[str, Any]:
    """EngineOptions, with the config's defaults."""
    auto = args.stage == "auto"
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": args.accumulation_steps,
        "zero_optimization": {"stage": 3 if auto else int(args.stage)},
    }
    farthest = Tier.DISK if args.nvme_path else Tier.HOST if auto else Tier.DEVICE
    flags = ("prefetches", "keeps", "defers", "moves_state", "moves_weights")
    return engine_options(Config(config, args.world_size).options, not profile.on_host) | {
        "moments": 2,
        "share_memory": profile.on_host and args.world_size <= profile.ranks_per_host,
        "offload_state": {"tier": farthest},
        "offload_weights": {"tier": farthest},
        "planner": {"limit": limits} | dict.fromkeys(flags, True),
    }


def _config(
    args: argparse.Namespace, dtype: str, forecast: dict[str, Any], limits: dict[str, int]
) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": forecast["stage"]}
    movable = {}
    for field, section, flag in (
        ("state_tier", "offload_optimizer", "offload_opt_states"),
        ("weight_tier", "offload_param", "offload_parameters"),
    ):
        if (tier := Tier[forecast[field]]) is not Tier.DEVICE:
            path = {"nvme_path": args.nvme_path} if tier is Tier.DISK else {}
            zero[section] = {"device": DEVICES[tier]} | path
            movable[flag] = True
    return {
        "train_micro_batch_size_per_gpu": args.micro_batch_size,
        "gradient_accumulation_steps": args.accumulation_steps,
        **({} if dtype == "fp32" else {dtype: {"enabled": True}}),
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": zero,
        **({"compile": movable} if movable else {}),
        "shardline": {"memory_budget": limits if "host" in limits else {"host": limits["device"]}},
    }


def _text(title: str, result: dict[str, Any]) -> str:
    size, plan = report.size, result["plan"]
    lines = [f"{title}. Nothing was run."]
    if modules := ", ".join(result["lora_modules"]):
        lines.append(f"With LoRA on {modules}, {result['trainable_parameters']:,} of them train.")
    lines += ["", "Memory of each rank"]
    for tier, uses in result["memory"].items():
        if uses:
            limit = f" of {size(result['limits'][tier])}" if tier in result["limits"] else ""
            lines.append(f"  {tier:<22}{size(sum(uses.values())):>11}{limit}")
            lines += [f"    {kind:<20}{size(count):>11}" for kind, count in uses.items()]
    lines += ["", "Traffic of each rank in a step"]
    names = {"host": "to and from the host", "disk": "to and from the disk"}
    for name, count in result["traffic"].items():
        if count or name not in names:
            lines.append(f"  {names.get(name, name):<22}{size(count):>11}")
    lines += [
        "",
        f"Step: {result['step_seconds']:.3g} s, of which {result['compute_seconds']:.3g} s "
        f"compute; {result['tokens_per_second']:,.0f} tokens/s in all",
        f"Plan: {len(plan['kept'])} weights kept, {len(plan['deferred'])} gradients deferred, "
        f"{len(plan['offloaded_state'])} states and {len(plan['offloaded_weights'])} weights "
        "offloaded",
        "",
    ]
    if result["fits"]:
        return "\n".join(
            [*lines, "It fits. A config to use:", json.dumps(result["config"], indent=2)]
        )
    remedies = "--activation-checkpointing, a smaller micro-batch, more ranks or --nvme-path"
    return "\n".join([*lines, f"It does not fit. Try {remedies}."])
