"""`ShardlineStrategy` with CUDA tensors on the simulated GPU, against DDP on the CPU."""

import os

import simulated_cuda
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import deepspeed
from lightning_runs import Late, Net, assert_close, data, ddp, fit, weights
from plain_loops import loop_config
from ranks import Setup, on_ranks

from shardline._alias import finder
from shardline.lightning import ShardlineStrategy

GPU = torch.device("cuda", simulated_cuda.INDEX)


class OneCard(CUDAAccelerator):
    """Each rank has a simulated GPU of its own, with the same index."""

    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda count: [GPU] * count)
    is_available = staticmethod(lambda: True)


def strategy(tiers=("none", "none")):
    config = loop_config(Setup(3, 2, "gpu", tiers))
    return ShardlineStrategy(config=config, process_group_backend="gloo")


def on_host(model):
    return {name: value.cpu() for name, value in weights(model).items()}


def test_it_trains_resumes_and_evaluates_on_lightnings_device(tmp_path):
    @on_ranks(2)
    def _(rank):
        torch.set_default_device(None)
        common = {"make": lambda: Net(norm=True), "gradient_clip_val": 0.1}
        os.environ["DS_ACCELERATOR"] = "cpu"  # Lightning's choice counts.
        first = fit(strategy(), accelerator=OneCard(), max_epochs=1, **common)
        assert os.environ.pop("DS_ACCELERATOR") == "cpu"
        assert first.model.device == first.model.last.weight.device == GPU
        assert first.model.norm.running_mean.device == GPU
        first.save_checkpoint(path := tmp_path / "a.ckpt")
        offloaded = strategy(("cpu", "cpu"))
        resumed = fit(offloaded, ckpt_path=path, seed=7, accelerator=OneCard(), **common)
        reference = fit(ddp(), **common)
        assert_close(on_host(resumed.model), weights(reference.model))
        expected = reference.predict(reference.model, data(count=9))
        assert_close(resumed.predict(resumed.model, data(count=9)), expected)

        # The Trainer's accelerator is the CPU, although there is a GPU.
        on_cpu = fit(ShardlineStrategy(), **common)
        assert_close(weights(on_cpu.model), weights(fit(ddp(), **common).model))


def test_configure_model_and_a_grad_scaler():
    @on_ranks(2)
    def _(rank):
        torch.set_default_device(None)
        trainers = []
        for device, chosen, accelerator in (("cpu", ddp(), "cpu"), ("cuda", strategy(), OneCard())):
            scaler = torch.amp.GradScaler(device, init_scale=2.0**19)
            plugins = [MixedPrecision("16-mixed", device, scaler)]
            trainers.append(fit(chosen, Late, accelerator=accelerator, plugins=plugins))
        reference, trainer = trainers
        assert trainer.model.was_sharded and trainer.model.last.weight.device == GPU
        # It has skipped some of the six steps, and not all.
        assert 2**13 < trainer.scaler.get_scale() == reference.scaler.get_scale() < 2**19
        assert_close(on_host(trainer.model), weights(reference.model))


def test_lightnings_own_deepspeed_strategy_runs_under_the_alias(tmp_path):
    @on_ranks(2)
    def _(rank):
        torch.set_default_device(None)
        finder.install()
        deepspeed._validate_device_index_selection = lambda _: None  # It wants GPUs 0 and 1.
        reference = fit(ddp(), Late, max_epochs=3, gradient_clip_val=0.1)
        expected = reference.test(reference.model, data(), verbose=False)
        for stage in (2, 3):
            path = None
            for epochs in (2, 3):
                own = deepspeed.DeepSpeedStrategy(stage=stage, process_group_backend="gloo")
                common = {"accelerator": OneCard(), "gradient_clip_val": 0.1}
                trainer = fit(own, Late, path, max_epochs=epochs, **common)
                trainer.save_checkpoint(path := tmp_path / f"{stage}.ckpt")
            model = trainer.lightning_module
            assert_close(on_host(model), weights(reference.model))
            assert_close(trainer.test(model, data(), verbose=False), expected)
