"""What users do on a GPU, with CUDA tensors: real ones, or those of simulated_cuda.py.

As in their scripts the default device is the CPU, so a tensor that nobody moves stays there.
"""

import functools
import gc
import signal
import threading

import gpus
import hf_runs
import pytest
import simulated_cuda
import torch
from parity import ADAMW, SGD, Pair, mlp, randn, regression
from ranks import Setup, on_ranks
from safetensors.torch import save_file
from torch import nn

import shardline
from shardline import utils, zero
from shardline._job import gpu
from shardline.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

pytestmark = pytest.mark.skipif(not gpus.CUDA, reason="it needs CUDA tensors: see gpus.py")
simulated = pytest.mark.skipif(gpus.MODE == "real", reason="it asks the simulator")

HOST, DISK = ("cpu", "cpu"), ("nvme", "nvme")
BF16 = {"bf16": {"enabled": True}}
MIB = 1 << 20


def on_gpus(size):
    def run(body):
        @on_ranks(size)
        def _(rank):
            torch.set_default_device(None)
            body(rank)

    return run


def config(stage, tiers=("none", "none"), **extra):
    """It leaves the choice of the device to `initialize`."""
    settings = Setup(stage, 0, "gpu", tiers).config(**extra)
    return settings | {"shardline": {"timeout_s": 60}}


def start(model, settings, optimizer=ADAMW, **arguments):
    return shardline.initialize(model=model, optimizer=optimizer, config=settings, **arguments)[0]


def step(engine, seed=0):
    engine.backward(regression(engine, seed))
    engine.step()


def waits_in(work):
    before = simulated_cuda.host_waits()
    work()
    return simulated_cuda.host_waits() - before


class Counter(nn.Module):
    """Like a metric, it moves its own state. Like a LightningModule, it notes where it is."""

    def __init__(self):
        super().__init__()
        self.seen, self.place = torch.zeros(3), torch.device("cpu")

    def _apply(self, function, recurse=True):
        self.seen = function(self.seen)
        return super()._apply(function, recurse)

    def forward(self, values):
        self.seen += values.detach().sum(0)
        return values + torch.zeros(3, device=self.place)


class Counted(nn.Sequential):
    def __init__(self):
        super().__init__(mlp(13, 37, 3), nn.BatchNorm1d(3), Counter())

    def to(self, device):
        self[2].place = device
        return super().to(device)

    def cuda(self):
        return self.to(torch.device("cuda"))


@simulated
def test_the_simulated_device_refuses_what_a_real_one_gets_wrong(monkeypatch):
    monkeypatch.setattr(gpus, "check", lambda: None)

    @on_gpus(1)
    def _(rank):
        values = torch.ones(4, device="cuda")
        for mixed in (torch.add, torch.dot, lambda *both: torch.cat(both)):
            with pytest.raises(RuntimeError, match="on the same device"):
                mixed(values, torch.ones(4))
        with pytest.raises(RuntimeError, match="cuda:0 is another rank's GPU"):
            values.to("cuda:0")

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.add_(1)
        assert not simulated_cuda.violations()
        values.mul_(2)
        assert "aten::mul races with aten::add" in simulated_cuda.violations()


@pytest.mark.parametrize(
    "settings",
    [
        config(0),
        config(1, ("cpu", "none"), gradient_accumulation_steps=2),
        config(2, gradient_clipping=0.1),
        config(3),
        config(3, HOST),
    ],
    ids=["stage0", "stage1-host", "stage2", "stage3", "stage3-host"],
)
def test_a_model_from_the_cpu_trains_on_the_current_stream(settings):
    def slowly(model, seed):
        if gpus.MODE == "real":
            torch.cuda._sleep(50_000_000)
        return regression(model, seed)

    @on_gpus(2)
    def _(rank):
        pair = Pair(settings, Counted, ADAMW)
        pair.tolerance = 2e-5  # Batch norm magnifies rounding.
        device = torch.device("cuda", torch.cuda.current_device())
        tensors = (*pair.model.parameters(), *pair.model.buffers(), pair.model[2].seen)
        assert {tensor.device for tensor in tensors} == {pair.engine.device} == {device}
        for stream in (torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()):
            stream.wait_stream(before := torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                pair.train(slowly, steps=1)
            before.wait_stream(stream)


def test_a_parameter_keeps_its_hooks_and_attributes_on_the_way():
    @on_gpus(2)
    def _(rank):
        model, seen = mlp(13, 37, 3), []
        weight = model[0].weight
        weight.decays = False
        weight.register_hook(lambda gradient: seen.append(gradient.device.type))
        step(start(model, config(3)))
        assert model[0].weight is weight
        assert (weight.decays, seen) == (False, ["cuda"])


@simulated
def test_the_backward_pass_runs_where_signal_handlers_do():
    @on_gpus(1)
    def _(rank):
        engine = start(mlp(), config(2))
        threads = []
        loss = engine(randn(0, 4, 13).to(engine.device)).sum()
        loss.register_hook(lambda _: threads.append(threading.current_thread()))
        engine.backward(loss)
        assert threads == [threading.main_thread()]
        assert torch._C._is_multithreading_enabled()


def test_a_rank_takes_the_gpu_of_its_local_rank():
    @on_gpus(2)
    def _(rank):
        torch.cuda.set_device(0)
        engine = start(mlp(), config(3))
        assert engine.device.index == torch.cuda.current_device() == simulated_cuda.INDEX


def test_torch_counts_the_engines_memory():
    @on_gpus(2)
    def _(rank):
        engine = start(mlp(1024, 1024), config(2, zero={"reduce_bucket_size": 100_000}), SGD)
        assert torch.cuda.memory_allocated() > 4 * MIB
        engine.backward(engine(torch.randn(4, 1024).to(engine.device)).square().mean())
        engine.step()
        before = torch.cuda.memory_allocated()
        engine.destroy()
        assert before - torch.cuda.memory_allocated() >= 2 * MIB  # The gradient shards.


@simulated
def test_a_model_that_fills_most_of_its_gpu_starts():
    @on_gpus(1)
    def _(rank):
        model = mlp(13, *[512] * 9, 3).cuda()
        model.row = model[2].weight[0]
        with torch.no_grad():
            expected = regression(model, 0).item()
        size = torch.cuda.memory_allocated()
        settings = config(2, ("cpu", "none"))

        simulated_cuda.set_capacity(size * 3 // 2)
        engine = start(model, settings)
        assert regression(engine, 0).item() == expected
        assert model.row.data_ptr() == model[2].weight.data_ptr()


@pytest.mark.parametrize("tiers", [("none", "none"), DISK], ids=["resident", "disk"])
def test_pretrained_weights_train_and_resume(tiers, tmp_path):
    def make():
        return nn.Sequential(mlp(13, 37, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))

    @on_gpus(2)
    def _(rank):
        torch.manual_seed(0)
        weights, settings = make().state_dict(), config(3, tiers)
        save_file(weights, file := tmp_path / f"{rank}.safetensors")
        with zero.Init(config_dict_or_path=settings):
            model = make()
        zero.load_safetensors(model, file)
        engine = start(model, settings)
        with zero.GatheredParameters(model.parameters()):
            found = {name: value.cpu() for name, value in model.state_dict().items()}
        torch.testing.assert_close(found, dict(weights), rtol=0, atol=0)
        step(engine, rank)
        engine.save_checkpoint(tmp_path / "run")
        step(engine, rank)

        with zero.Init(config_dict_or_path=settings), torch.device("cuda"):
            other = make()
        resumed = start(other, settings)
        resumed.load_checkpoint(tmp_path / "run")  # With the generator that dropout uses.
        step(resumed, rank)
        for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
            assert torch.equal(*map(utils.safe_get_full_fp32_param, (ours, theirs)))

        zero.load_safetensors(resumed, file)
        resumed.save_16bit_model(tmp_path / "out", "model.bin")
        saved = torch.load(tmp_path / "out/model.bin")
        assert all(value.is_cpu for value in saved.values())
        torch.testing.assert_close(dict(saved), dict(weights), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["none", "cpu"])
def test_an_optimizer_with_its_own_step_has_its_state_where_the_config_says(device, tmp_path):
    places = set()

    class Adagrad(torch.optim.Adagrad):
        """It makes its state before `initialize`."""

        def step(self):
            super().step()
            places.update(state["sum"].device.type for state in self.state.values())

    adagrad = functools.partial(Adagrad, lr=0.1, eps=1e-3)

    @on_gpus(2)
    def _(rank):
        pair = Pair(config(3, (device, "none")), lambda: mlp(13, 37, 3), adagrad)
        pair.train(steps=1)
        pair.engine.save_checkpoint(tmp_path)
        pair.engine.load_checkpoint(tmp_path)
        pair.reference_backward(regression)
        places.clear()
        step(pair.engine, pair.seed(rank))
        assert places == {"cpu" if device == "cpu" else "cuda"}
        pair.reference_step()


def test_a_scalars_state_that_was_saved_from_the_host_loads_onto_the_gpu(tmp_path):
    def run(device):
        model = mlp(13, 3)
        model.gain = nn.Parameter(torch.tensor(2.0))
        model.register_forward_hook(lambda module, _, output: module.gain * output)
        return start(model, config(2, (device, "none")), torch.optim.RMSprop)

    @on_gpus(1)
    def _(rank):
        step(engine := run("cpu"), 0)
        engine.save_checkpoint(tmp_path)
        (resumed := run("none")).load_checkpoint(tmp_path)
        step(engine, 2)
        step(resumed, 2)
        torch.testing.assert_close(resumed.module.gain, engine.module.gain)


@simulated
@pytest.mark.parametrize("optimizer", [ADAMW, torch.optim.RMSprop], ids=["fused", "own"])
def test_the_hosts_waits_in_a_step_do_not_grow_with_the_weights(optimizer):
    @on_gpus(2)
    def _(rank):
        def waits(layers):
            engine = start(mlp(13, *[5] * layers, 3), config(1), optimizer)
            counts = []
            for _ in range(2):  # The first has no writes of the user's to compare, either.
                engine.backward(regression(engine, rank))
                counts.append(waits_in(engine.step))
            engine.destroy()  # Freeing its pinned memory is a wait too.
            return counts

        few = waits(1)
        assert waits(4) == few
        assert optimizer is not ADAMW or few == [1, 1]


def test_what_the_getters_return_may_go_to_another_stream():
    getters = (
        utils.safe_get_full_fp32_param,
        utils.safe_get_full_grad,
        functools.partial(utils.safe_get_full_optimizer_state, optim_state_key="exp_avg"),
    )

    @on_gpus(2)
    def _(rank):
        engine, side = start(mlp(13, 37, 3), config(3, **BF16)), torch.cuda.Stream()
        engine.backward(regression(engine, rank))
        for getter in getters:
            values = getter(engine.module[0].weight)
            expected = values.sum().item()
            with torch.cuda.stream(side):
                total = values.sum()
            values.record_stream(side)
            del values
            # They would take its memory, if torch had ignored `record_stream`.
            filled = [torch.ones(37 * 13, device="cuda") for _ in range(20)]
            torch.cuda.current_stream().wait_stream(side)
            assert total.item() == expected
            del filled


def test_ctrl_c_in_an_allocation_stays_a_keyboard_interrupt(monkeypatch):
    @on_gpus(1)
    def _(rank):
        pair, allocate = Pair(config(2, **BF16), lambda: mlp(13, 3)), gpu.Gpu.allocate

        def interrupted(self, size):
            monkeypatch.setattr(gpu.Gpu, "allocate", allocate)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        monkeypatch.setattr(gpu.Gpu, "allocate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            utils.safe_get_full_fp32_param(pair.model[0].weight)
        pair.train(steps=1)


@pytest.mark.parametrize(("stage", "new_head"), [(2, False), (3, False), (3, True)])
def test_a_second_engine_ends_the_first_without_the_garbage_collector(stage, new_head):
    """Ending NCCL's communicators is collective, so it must not wait for a collection."""

    @on_gpus(2)
    def _(rank):
        gc.disable()
        model = mlp(13, 37, 3)
        step(engine := start(model, config(stage)))
        closing = engine._session.runtime._close
        engine.destroy()
        if new_head:
            model[2], engine = nn.Linear(37, 3), None
        second = start(model, config(stage))
        assert not closing.alive
        step(second)


def test_the_loader_feeds_a_gpu_from_forked_workers():
    @on_gpus(1)
    def _(rank):
        data = list(randn(0, 4, 13))
        engine = start(mlp(13, 3), config(1, ("cpu", "none")), training_data=data)
        for _ in range(2):
            seen = []
            for batch in engine.training_dataloader:
                engine.backward(engine(batch.to(engine.device, non_blocking=True)).sum())
                engine.step()
                seen += batch.tolist()
            assert sorted(seen) == sorted(row.tolist() for row in data)


def test_the_trainer_trains_as_it_does_on_the_cpu(tmp_path):
    path = hf_runs.save_tiny_model(tmp_path / "model", n_layer=1)
    short = {"max_steps": 2, "gradient_accumulation_steps": 1, "save_steps": 1}

    def train(name, settings, batch, resume=None):
        args = hf_runs.arguments(
            tmp_path / name, settings, per_device_train_batch_size=batch, **short
        )
        trainer = hf_runs.make_trainer(args, hf_runs.load(path))
        trainer.evaluate()
        trainer.train(resume)
        return trainer

    @on_ranks(1)
    def _(rank):
        torch.set_default_device(None)
        torch.save(hf_runs.history(train("plain", None, 2)), tmp_path / "expected")

    @on_gpus(1)
    def _(rank):
        expected = torch.load(tmp_path / "expected")
        for resume in (None, str(tmp_path / "ours/checkpoint-1")):
            trainer = train("ours", hf_runs.auto_config(Setup(3, 1, "gpu")), 2, resume)
            assert trainer.model.device.type == "cuda"
            assert hf_runs.history(trainer) == pytest.approx(expected, rel=1e-4)


def test_muon_takes_gradients_beyond_the_range_of_fp16():
    @on_ranks(1)
    def _(rank):
        def update(size):
            matrix = nn.Parameter(torch.zeros(64, 192, device="cuda"))
            matrix.grad = size * randn(0, 64, 192).cuda()
            MuonWithAuxAdam([{"params": matrix, "use_muon": True, "momentum": 0}]).step()
            return matrix.detach()

        expected = update(1)
        for size in (3e-8, 1e5):
            assert (update(size) - expected).norm() < 0.1 * expected.norm(), size
