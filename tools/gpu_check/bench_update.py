"""The update kernel against torch's fused AdamW, and against a plain copy."""

import statistics
from collections.abc import Callable
from typing import Any

import child
import torch
from rows import figure
from torch import nn

import shardline

TENSORS = 64
ELEMENTS = 1 << (10 if child.REHEARSAL else 23)
ROUNDS = 9
EIGHT_BIT = {"optimizer_state": "8bit"}
NO_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}

Measure = Callable[[], float]


def _parameters(dtype: torch.dtype) -> nn.ParameterList:
    return nn.ParameterList(
        torch.randn(ELEMENTS, dtype=dtype, device=child.DEVICE) for _ in range(TENSORS)
    )


def copy() -> Measure:
    source = torch.randn(TENSORS * ELEMENTS, device=child.DEVICE)
    target = torch.empty_like(source)
    return lambda: child.gpu_seconds(lambda: target.copy_(source))


def fused_adamw() -> Measure:
    params = _parameters(torch.float32)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: child.gpu_seconds(optimizer.step)


def ours(dtype: torch.dtype, **extra: Any) -> Measure:
    """All of `step`: the norm's total, the decision, and the update with clipping."""
    params = _parameters(dtype)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, **extra}
    engine = shardline.initialize(model=params, optimizer=torch.optim.AdamW, config=config)[0]
    slope = torch.randn_like(params[0])

    def measure() -> float:
        engine.backward(torch.stack([(param * slope).sum() for param in params]).sum())
        seconds = child.gpu_seconds(engine.step)
        assert engine.was_step_applied()
        return seconds

    return measure


def main() -> None:
    # Each with the bytes that it reads and writes for an element.
    systems = {
        "copy": (copy(), 8),
        "torch": (fused_adamw(), 28),
        "fp32": (ours(torch.float32), 28),
        "bf16": (ours(torch.bfloat16), 32),
        "8-bit": (ours(torch.float32, shardline=EIGHT_BIT), 16.25),
        "8-bit with no masters": (
            ours(torch.bfloat16, shardline=EIGHT_BIT, bf16=NO_MASTERS),
            10.25,
        ),
    }
    speeds: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(1 + ROUNDS):
        for name, (measure, size) in systems.items():
            speeds[name].append(size * TENSORS * ELEMENTS / measure() / 1e9)
    median = {name: statistics.median(values[1:]) for name, values in speeds.items()}

    def text(name: str) -> str:
        return (
            f"{median[name]:,.0f} GB/s ({min(speeds[name][1:]):,.0f}-{max(speeds[name][1:]):,.0f})"
        )

    child.report(
        *[
            figure(
                f"update: speed in {name} over {title}",
                median[name] / median[peer],
                child.target(least),
                f"{text(name)} against {text(peer)}",
            )
            for name, peer, title, least in (
                ("fp32", "torch", "torch's fused AdamW", 1.0),
                ("fp32", "copy", "a copy", 0.85),
                ("bf16", "copy", "a copy", 0.85),
            )
        ]
    )
    elements = {name: median[name] / size for name, (_, size) in systems.items()}
    child.report(
        *[
            figure(
                f"update: elements a second in {name} over {peer}",
                elements[name] / elements[peer],
                child.target(1.0),
                f"{text(name)} against {text(peer)}",
            )
            for name, peer in (("8-bit", "fp32"), ("8-bit with no masters", "bf16"))
        ]
    )


if __name__ == "__main__":
    main()
