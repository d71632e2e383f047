"""A training loop that takes its data loaders and metrics from Accelerate.

shardline run --num_gpus 2 examples/accelerate_loop.py
"""

import accelerate
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardline

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    "zero_optimization": {"stage": 3},
}


def loader_of(rows: int, shuffle: bool) -> DataLoader[tuple[torch.Tensor, ...]]:
    inputs = torch.randn(rows, 8)
    dataset = TensorDataset(inputs, inputs[:, :1] * inputs[:, 1:2])
    return DataLoader(dataset, batch_size=16, shuffle=shuffle)


def train() -> list[float]:
    """Returns the error on held-out data after each epoch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 1))
    engine = shardline.initialize(model=model, config=CONFIG)[0]

    # After `initialize`, so that it finds the ranks. It prepares the loaders, and not the model.
    accelerator = accelerate.Accelerator(cpu=engine.device.type == "cpu")
    training, held_out = accelerator.prepare(loader_of(512, True), loader_of(101, False))
    errors = []
    for epoch in range(5):
        for inputs, targets in training:
            engine.backward(nn.functional.mse_loss(engine(inputs), targets))
            engine.step()
        with torch.no_grad():
            misses = [accelerator.gather_for_metrics(engine(x) - y) for x, y in held_out]
        errors.append(torch.cat(misses).square().mean().item())
        accelerator.print(f"epoch {epoch}: error {errors[-1]:.4f}")
    return errors


if __name__ == "__main__":
    train()
