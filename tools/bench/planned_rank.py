"""One rank of one system on the slow link. Rank 0 leaves its results in a directory."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import each_rank
import torch
import torch.distributed as dist
from measure import kib
from systems import CLIP, Step, adamw, engine_step, floor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import shardline

PASSES, TOKENS, WARM_UP_STEPS = 4, 128, 2

# It takes a micro-batch, and whether that is the window's last.
Pass = Callable[[torch.Tensor, bool], torch.Tensor]


def _model() -> Any:
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False))


def every_pass(step: Step) -> Pass:
    return lambda tokens, last: step(tokens)


def fsdp2(tuned: bool) -> Pass:
    """Each block is compiled. Tuned, it gathers and reduces once in a step."""
    model, mesh = _model(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.transformer.h:
        block.compile()
        fully_shard(block, mesh=mesh, reshard_after_forward=not tuned)
    fully_shard(model, mesh=mesh)
    optimizer = adamw(model)

    def run(tokens: torch.Tensor, last: bool) -> torch.Tensor:
        if tuned:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        torch.autograd.backward(loss / PASSES)
        if last:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return run


def engine_config(**extra: Any) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": PASSES,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 3},
        **extra,
    }


def deepspeed(tuned: bool) -> Any:
    """Tuned, every weight stays whole."""
    import deepspeed as library

    config, model = engine_config(), _model()
    if tuned:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 10**9
    return library.initialize(model=model, optimizer=adamw(model), config=config)[0]


def ours(system: str) -> Any:
    kind, _, detail = system.partition("-")
    compiled = kind in ("compiled", "without")
    settings: dict[str, Any] = {
        "transport": "gloo",
        "disabled_passes": [detail] * (kind == "without"),
    }
    if kind != "unplanned":
        settings["memory_budget"] = {"host": f"{detail}MiB" if kind == "budget" else "8GiB"}
    config = engine_config(shardline=settings, compile={"deepcompile": compiled})
    with shardline.zero.Init(config=config) if kind == "budget" else contextlib.nullcontext():
        model = _model()
    engine = shardline.initialize(model=model, optimizer=adamw(model), config=config)[0]
    if compiled:
        engine.compile()
    return engine


def _idle_bytes() -> int:
    """After a tiny model has brought torch's code into memory. The peak starts from here."""
    tokens = torch.zeros(1, 8, dtype=torch.int64)
    tiny = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=12, n_layer=1))
    tiny(tokens, labels=tokens).loss.backward()
    adamw(tiny)
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * kib("/proc/self/status")["VmRSS"]


def main() -> None:
    args = each_rank.start(system=str, steps=int)
    idle, engine, tuned = _idle_bytes(), None, args.system.endswith("tuned")
    if args.system == "floor":
        run = every_pass(floor(_model()))
    elif args.system.startswith("fsdp2"):
        run = fsdp2(tuned)
    else:
        engine = deepspeed(tuned) if args.system.startswith("deepspeed") else ours(args.system)
        run = every_pass(engine_step(engine))
    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(50257, (PASSES, 1, TOKENS), generator=generator)

    seconds, losses, sample = [], [], args.directory / "sample"
    for step in range(WARM_UP_STEPS + args.steps):
        if dist.get_rank() == 0:  # The driver watches memory in the last step that warms up.
            sample.touch() if step == WARM_UP_STEPS - 1 else sample.unlink(missing_ok=True)
        dist.barrier()
        start = time.perf_counter()
        losses.append([run(b, i == PASSES - 1).item() for i, b in enumerate(batches)][-1])
        dist.barrier()
        seconds.append(time.perf_counter() - start)

    result: dict[str, Any] = {"seconds": seconds[WARM_UP_STEPS:], "losses": losses}
    peak = torch.tensor(1024 * kib("/proc/self/status")["VmHWM"] - idle)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if isinstance(engine, shardline.DeepSpeedEngine) and args.system != "unplanned":
        prediction = engine.memory_report()["prediction"]
        result["predicted_bytes"] = sum(prediction["memory"]["device"].values())
        result["predicted_activations"] = prediction["memory"]["device"]["activations"]
        result["predicted_seconds"] = prediction["step_seconds"]
    each_rank.finish(args.directory, result | {"peak": peak.item()})


if __name__ == "__main__":
    main()
