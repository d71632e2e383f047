"""Small modules for Lightning, and runs of them on ranks that the tests have started."""

import logging
import os
import warnings

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.strategies import DDPStrategy
from parity import randn
from plain_loops import loop_config
from ranks import Setup
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from shardline._params.sharded_tensor import ShardedTensor
from shardline.lightning import ShardlineStrategy

COPYING = Setup(3, 2, "copying")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Net(pl.LightningModule):
    """Its steps call the layers, and never the model, as most modules' do."""

    def __init__(self, width=12, norm=False):
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.losses = 0.01, []
        self.build()

    def build(self):
        width, norm = self.hparams.width, self.hparams.norm
        self.first = nn.Linear(5, width, bias=not norm)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.layers[2].weight = self.layers[0].weight
        self.last = nn.Linear(width, 3)

    def predict_step(self, batch):
        hidden = self.norm(self.first(batch[0]))
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.last(hidden)

    def loss(self, batch):
        return (self.predict_step(batch).float() - batch[1]).square().mean()

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).item())
        return loss

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        trained = [param for param in self.parameters() if param.requires_grad]
        optimizer = torch.optim.AdamW(trained, self.lr, eps=1e-3)  # So that a scale shows.
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Late(Net):
    def build(self):
        pass

    def configure_model(self):
        if not hasattr(self, "first"):
            Net.build(self)
            self.was_sharded = isinstance(self.last.weight, ShardedTensor)


class Whole(Net):
    """It calls itself, and has a scheduler that follows a metric."""

    forward = Net.loss

    def training_step(self, batch):
        return {"loss": self(batch)}

    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), 0.003, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()
        self.lr_schedulers().step()


class Alternating(Manual):
    """Two optimizers take turns, as a GAN's do."""

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(Net.training_step(self, batch))
                optimizer.step()

    def configure_optimizers(self):
        rest = [*self.first.parameters(), *self.layers.parameters()]
        return [torch.optim.Adam(own, 0.01, eps=1e-3) for own in (self.last.parameters(), rest)]


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.first, optimizer, initial_denom_lr=2)


def data(count=24, batch_size=4):
    dataset = TensorDataset(randn(0, count, 5).cpu(), randn(1, count, 3).cpu())
    return DataLoader(dataset, batch_size)


def sharded(setup=COPYING):
    return ShardlineStrategy(setup.stage, loop_config(setup))


def ddp():
    return DDPStrategy(find_unused_parameters=True)


def trainer_with(strategy, **arguments):
    """On ranks that have been started and connected, as by torchrun."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    usual = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "enable_checkpointing": "callbacks" in arguments,
        **QUIET,
    }
    devices = dist.get_world_size()
    return pl.Trainer(strategy=strategy, devices=devices, **usual | arguments)


def fit(strategy, make=Net, ckpt_path=None, batch_size=4, seed=0, **arguments):
    torch.manual_seed(seed + dist.get_rank())
    model, trainer = make(), trainer_with(strategy, **arguments)
    trainer.fit(model, data(batch_size=batch_size), data(), ckpt_path=ckpt_path)
    return trainer


def weights(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def outcome(trainer):
    model = trainer.lightning_module
    rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return weights(model), model.losses, trainer.callback_metrics, trainer.global_step, rates


def assert_close(found, expected, what="", atol=2e-6):
    torch.testing.assert_close(found, expected, atol=atol, rtol=0, msg=f"{what}: {{}}".format)
