"""An Accelerate script. The launcher's flags, or a `DeepSpeedPlugin`, choose the sharding.

shardline as-deepspeed accelerate launch --use_deepspeed --zero_stage 3 --gradient_clipping 1.0 \
    --num_processes 2 examples/accelerate_plugin.py
"""

import accelerate
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train() -> None:
    accelerator = accelerate.Accelerator()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 256), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    data = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(data, data[:, :1] * data[:, 1:2]), batch_size=16)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(3):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch}: loss {accelerator.reduce(loss.detach(), 'mean'):.6f}")


if __name__ == "__main__":
    train()
