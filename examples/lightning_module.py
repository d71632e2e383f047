"""Trains a small network with Lightning, resumes it, and loads the best checkpoint in one process.

python examples/lightning_module.py --devices 2 --directory run
torchrun --nproc-per-node 2 examples/lightning_module.py --devices 2 --directory run
"""

# mypy: allow-subclassing-any

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardline.lightning import ShardlineStrategy, consolidate_checkpoint


class Regression(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.width = width

    def configure_model(self) -> None:
        """What is built here is sharded from the start."""
        if not hasattr(self, "layers"):
            self.layers = nn.Sequential(
                nn.Linear(8, self.width), nn.Tanh(), nn.Linear(self.width, 1)
            )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        return nn.functional.mse_loss(self.layers(inputs), targets)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--directory", type=Path, required=True)
    args = parser.parse_args()

    lightning.seed_everything(0)
    inputs = torch.randn(256, 8)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True).tanh())
    saver = ModelCheckpoint(args.directory, monitor="val_loss", save_last=True)
    trainer = lightning.Trainer(
        strategy=ShardlineStrategy(stage=3),
        devices=args.devices,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        accumulate_grad_batches=2,
        callbacks=[saver],
        logger=False,
    )
    loaders = DataLoader(data, batch_size=8, shuffle=True), DataLoader(data, batch_size=64)
    trainer.fit(Regression(width=64), *loaders, ckpt_path="last")

    if trainer.is_global_zero:
        file = consolidate_checkpoint(saver.best_model_path, args.directory / "model.ckpt")
        model = Regression.load_from_checkpoint(file, map_location="cpu")
        loss = model.training_step(list(data.tensors)).item()
        print(f"after {trainer.global_step} steps the best loss is {loss:.5f}")


if __name__ == "__main__":
    main()
