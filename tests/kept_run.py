"""The run that the checkpoints in `checkpoints/` are from. They are kept for good, so it is fixed.

To add one, with the benchmarks' environment:
torchrun --nproc-per-node 2 kept_run.py deepspeed 2 bf16 checkpoints/deepspeed-2-bf16

This saves the same state again, from two data ranks by two tensor ranks:
torchrun --nproc-per-node 4 kept_run.py checkpoints/version1-3-fp16 checkpoints/version2-3-fp16

With `8bit` as a third argument, it saves the moments as codes, as in checkpoints/version2-8bit.
"""

import importlib
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

STEPS = 3  # Before the save, and as many after it.
CLIENT_STATE = {"epoch": 7, "position": (1, 2.5)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 5).requires_grad_(False)
        self.first = nn.Linear(5, 5)
        self.second = nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.last = nn.Linear(5, 3)
        self.register_buffer("shift", torch.linspace(0, 1, 3))

    def forward(self, number):
        inputs = (torch.arange(12) + 5 * number).sin().view(4, 3).to(self.last.weight.dtype)
        hidden = self.second(self.first(self.frozen(inputs)).tanh()).tanh()
        return (self.last(hidden) + self.shift - inputs).float().square().mean()


def start(library, stage, precision, ranks, scale_power, model=None, **own):
    model = model or Model()
    weights = [model.first.weight, model.last.weight]
    biases = [model.first.bias, model.second.bias, model.last.bias]
    groups = [{"params": weights}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-3, weight_decay=0.1)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2 // ranks,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": scale_power},
    }
    config |= {"shardline": own} if own else {}
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
    arguments = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    return library.initialize(config=config, **arguments)[0]


def train(engine):
    for _ in range(STEPS):
        for number in range(engine.global_rank, 2, engine.world_size):
            engine.backward(engine(2 * engine.global_steps + number))
            engine.step()


def state_of(library, engine):
    """The master weights. Those of the later steps show whether the rest has been restored."""
    trained = [(n, p) for n, p in engine.module.named_parameters() if p.requires_grad]
    return {name: library.utils.safe_get_full_fp32_param(param).clone() for name, param in trained}


def main(name, stage, precision, directory):
    library = importlib.import_module(name)
    if name == "deepspeed":  # It refuses fp16 on most CPUs, where torch has it all the same.
        library.get_accelerator().is_fp16_supported = lambda: True
    torch.manual_seed(0)
    engine = start(library, int(stage), precision, ranks=2, scale_power=9)
    train(engine)
    engine.save_checkpoint(directory, client_state=CLIENT_STATE)
    saved = state_of(library, engine)
    train(engine)
    later = state_of(library, engine)
    if engine.global_rank == 0:
        Path(directory, "zero_to_fp32.py").unlink(missing_ok=True)
        save_file(saved, Path(directory, "saved.safetensors"))
        save_file(later, Path(directory, "later.safetensors"))


def save_again(source, directory, state=None):
    library = importlib.import_module("shardline")
    tensor = importlib.import_module("torch.distributed.tensor")
    library.init_distributed()
    mesh = tensor.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
    model = Model()
    for name, dim in (("weight", 1), ("bias", 0)):
        value = tensor.distribute_tensor(getattr(model.last, name), mesh, [tensor.Shard(dim)])
        setattr(model.last, name, nn.Parameter(value))
    own = {"optimizer_state": state} if state else {}
    engine = start(library, 3, "fp16", ranks=2, scale_power=9, model=model, **own)
    engine.save_checkpoint(directory, client_state=engine.load_checkpoint(source)[1])


if __name__ == "__main__":
    (main if len(sys.argv) == 5 else save_again)(*sys.argv[1:])
