"""`offload_states` frees a GPU's memory, and training goes on as if it had not been called."""

import copy
import functools
import logging
import weakref

import gpus
import pytest
import torch
from parity import ADAMW, Pair, mlp, randn, regression
from ranks import on_ranks, setups

import shardline
from shardline import utils, zero
from shardline.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

on_gpus = pytest.mark.skipif(not gpus.MODE, reason="on the CPU there is nowhere to offload to")
BF16 = {"bf16": {"enabled": True}}
RMSPROP = functools.partial(torch.optim.RMSprop, lr=0.01, eps=1e-2)
# What stays: norms, step counts, and the buffers that small gathers and offloaded gradients use.
COUNTERS = 512
SCRATCH = 1 << 20  # The kernels' own, which is no state.


def on_device(engine):
    memory = engine.memory_report()["memory"]["device"]
    return {kind: size for kind, size in memory.items() if "staging" not in kind}


def loss_of(model, seed):
    """As `regression`, but its data is on the GPU wherever the weights are."""
    outputs = model(randn(seed, 4, 13))
    return (outputs - randn(seed + 1, 4, 3)).square().mean()


def wide():
    return mlp(13, 96, 80, 3)


@on_gpus
@setups(ranks=[1, 2])
def test_all_state_leaves_and_comes_back(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(gradient_accumulation_steps=2), wide, ADAMW)
        engine, weight = pair.engine, pair.model[2].weight
        engine.offload_states()  # Before there is any state.
        pair.train(loss_of, steps=3)
        before = on_device(engine)
        moment = utils.safe_get_full_optimizer_state(weight, "exp_avg")

        engine.offload_states(pin_memory=bool(rank))
        engine.offload_states()
        engine.empty_partition_cache()
        engine.zero_grad()
        assert torch.equal(utils.safe_get_full_optimizer_state(weight, "exp_avg"), moment)
        assert sum(on_device(engine).values()) < COUNTERS, on_device(engine)
        engine.reload_states()
        assert on_device(engine).get("optimizer state") == before["optimizer state"]
        pair.train(loss_of, steps=1)
        assert on_device(engine) == before

        # Nothing needs `reload_states`: a write, a save, a load, a pass and an update.
        engine.offload_states()
        with torch.no_grad():
            for param in pair.model.parameters():
                param.mul_(0.5)
        pair.reference.write(lambda _, master: master.mul_(0.5))
        engine.save_checkpoint(tmp_path)
        for seed in range(2):
            engine.backward(loss_of(engine, seed))
            engine.step()
        engine.offload_states()
        engine.load_checkpoint(tmp_path)
        pair.reference_backward(loss_of)
        for micro_step in range(2):
            engine.offload_states()
            engine.backward(
                loss_of(engine if micro_step else pair.model, pair.seed(rank, micro_step))
            )
            engine.offload_states()  # With the window's gradients.
            assert sum(on_device(engine).values()) < COUNTERS, on_device(engine)
            engine.step()
        pair.reference_step()

        engine.offload_states()
        engine.destroy()
        assert all(param.device == engine.device for param in pair.model.parameters())
        for param, expected in zip(pair.model.parameters(), pair.reference.masters, strict=True):
            torch.testing.assert_close(param.detach().clone(), expected.detach())


@on_gpus
@setups(stages=[2, 3], ranks=[2], tiers=False)
def test_each_kind_frees_its_own_memory(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(**BF16), wide, ADAMW)
        engine = pair.engine
        pair.train(steps=1)
        before = on_device(engine)
        own = sum(utils.safe_get_local_fp32_param(p).numel() for p in pair.model.parameters())
        least = {"optim_states": 8, "hp_params": 4, "lp_params": 2, "lp_grads": 4}
        for kind in OffloadStateTypeEnum:
            engine.offload_states([kind], OffloadDeviceEnum.cpu, non_blocking=True)
            freed = sum(before.values()) - sum(on_device(engine).values())
            assert freed >= max(1, least.get(kind, 0) * own), kind
            if kind.endswith(("states", "hp_params", "grads")):
                assert freed < (least[kind] + 1) * own, kind
            engine.reload_states()
            assert on_device(engine) == before
        pair.train(steps=1)


@on_gpus
@setups(stages=[3], ranks=[2], tiers=False)
def test_what_the_planner_has_brought_to_the_gpu_leaves_too(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        movable = {"offload_opt_states": True, "offload_parameters": True}
        pair = Pair(setup.config(compile=movable), wide, ADAMW)
        pair.train(loss_of, steps=6)
        before = on_device(pair.engine)
        assert before["optimizer state"] > 10 * COUNTERS
        pair.engine.offload_states()
        assert sum(on_device(pair.engine).values()) < COUNTERS
        pair.train(loss_of, steps=1)
        assert on_device(pair.engine) == before
        pair.engine.offload_states()
        pair.engine.replan()
        pair.train(loss_of, steps=1)


@on_gpus
@setups(stages=[2, 3], ranks=[2], tiers=False)
def test_weights_can_be_gathered_while_they_are_away(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), wide, ADAMW)
        pair.train(loss_of, steps=1)
        pair.engine.offload_states()
        with zero.GatheredParameters(pair.model.parameters(), modifier_rank=1):
            for param in pair.model.parameters() if rank else ():
                param.data.mul_(0.5)
        pair.reference.write(lambda _, master: master.mul_(0.5))

        pair.reference_backward(loss_of)
        loss = loss_of(pair.engine, pair.seed(rank))
        pair.engine.offload_states()  # Between the two passes.
        pair.engine.backward(loss)
        pair.engine.step()
        pair.reference_step()


@on_gpus
@setups(stages=[3], ranks=[2], tiers=False)
def test_nothing_stays_when_every_weight_is_sharded(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config({"stage3_param_persistence_threshold": 0}), wide, ADAMW)
        pair.engine.offload_states()
        assert sum(on_device(pair.engine).values()) < COUNTERS, on_device(pair.engine)
        pair.train(loss_of, steps=1)


@on_gpus
@setups(stages=[3], ranks=[1, 2])
def test_a_save_in_the_background_outlasts_the_return(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config()
        config["shardline"]["async_save"] = True
        config["shardline"].pop("share_memory")  # So that a lone rank reads its shards in place.
        pair = Pair(config, wide, ADAMW)
        pair.train(loss_of, steps=2)
        pair.engine.offload_states()
        pair.engine.save_checkpoint(tmp_path)
        pair.engine.backward(loss_of(pair.engine, 0))
        pair.engine.step()
        pair.engine.load_checkpoint(tmp_path)
        pair.train(loss_of, steps=1)


@pytest.mark.skipif(not gpus.CUDA, reason="it needs CUDA tensors: see gpus.py")
@setups(stages=[0, 2], ranks=[2], tiers=False)
def test_torchs_own_count_falls_to_nothing(setup, caplog):
    @on_ranks(setup.ranks)
    def _(rank):
        torch.manual_seed(0)
        model, empty = mlp(13, 400, 400, 3).cpu(), torch.cuda.memory_allocated()
        engine = shardline.initialize(model=model, optimizer=RMSPROP, config=setup.config())[0]
        engine.backward(regression(engine, 0))
        engine.step()
        assert torch.cuda.memory_allocated() - empty > SCRATCH + (1 << 20)
        engine.offload_states()
        assert torch.cuda.memory_allocated() - empty < SCRATCH + (32 << 10)
        assert all(param.is_cpu for param in model.parameters())

        for make, key in ((RMSPROP, "square_avg"), (torch.optim.Adafactor, "row_var")):
            pair = Pair(setup.config(), wide, make)
            pair.train(loss_of, steps=1)
            before = utils.safe_get_full_optimizer_state(pair.model[0].weight, key)
            pair.engine.offload_states()
            parked = utils.safe_get_full_optimizer_state(pair.model[0].weight, key)
            assert torch.equal(parked.cpu(), before.cpu())
            pair.train(loss_of, steps=1)

        # A view would come apart from its weight, so the weights stay.
        view = pair.model[0].weight.detach()
        utils.logger.addHandler(caplog.handler)
        with caplog.at_level(logging.WARNING):
            pair.engine.offload_states()
        assert "shares the memory of '0.weight'" in caplog.text
        pair.train(loss_of, steps=1)
        assert torch.equal(view, pair.model[0].weight)


@pytest.mark.skipif(not gpus.CUDA, reason="it needs CUDA tensors: see gpus.py")
@setups(stages=[2, 3], ranks=[2], tiers=False)
def test_a_call_of_the_compiled_model_brings_its_weights_back(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), wide, ADAMW)
        pair.engine.compile(backend="aot_eager")
        pair.train(loss_of, steps=1)
        pair.engine.offload_states()
        with torch._dynamo.config.patch(error_on_recompile=True):
            pair.train(lambda model, seed: loss_of(getattr(model, "module", model), seed), steps=1)


class Writer(torch.nn.Linear):
    def generate(self, inputs):
        """Like transformers' method, it first moves its inputs to the weights."""
        return self(inputs.to(self.weight.device))


@pytest.mark.skipif(not gpus.CUDA, reason="it needs CUDA tensors: see gpus.py")
@setups(stages=[2], ranks=[2], tiers=False)
def test_generate_finds_the_weights_on_the_gpu(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair, inputs = Pair(setup.config(), lambda: Writer(13, 3)), randn(0, 4, 13)
        expected = pair.model.generate(inputs)
        pair.engine.offload_states()
        twin = copy.deepcopy(pair.model)
        torch.testing.assert_close(twin.generate(inputs), expected.cpu())
        assert pair.model.weight.is_cpu
        assert torch.equal(pair.model.generate(inputs), expected)
        assert "generate" not in vars(pair.model)


class Momentum(torch.optim.Optimizer):
    """Shardline does not know what it needs, so at stage 0 its state outlasts the engine."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            mean = self.state[param].setdefault("mean", torch.zeros_like(param))
            param.sub_(mean.lerp_(param.grad, 0.5), alpha=0.1)


@pytest.mark.skipif(not gpus.CUDA, reason="it needs CUDA tensors: see gpus.py")
@setups(stages=[0], ranks=[2], tiers=False)
def test_state_that_outlasts_the_engine_comes_back_and_the_rest_is_freed(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), wide, Momentum)
        pair.train(loss_of, steps=1)
        optimizer, (weight, bias) = pair.engine.basic_optimizer, pair.model[0].parameters()
        pair.engine.offload_states()
        assert optimizer.state[weight]["mean"].is_cpu
        dropped = weakref.ref(optimizer.state[bias].pop("mean"))
        assert dropped() is None
        pair.engine.destroy()
        assert optimizer.state[weight]["mean"].device == weight.device == pair.engine.device


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_bad_arguments_move_nothing(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), make_optimizer=ADAMW)
        pair.train(loss_of, steps=1)
        before = on_device(pair.engine)
        with pytest.raises(ValueError, match="and not 'weights'"):
            pair.engine.offload_states(["optim_states", "weights"])
        with pytest.raises(ValueError, match="must be 'cpu', not 'nvme'"):
            pair.engine.offload_states(device=OffloadDeviceEnum.nvme)
        pair.engine.offload_states(device="none")
        assert on_device(pair.engine) == before
        pair.engine.offload_states("optim_states")
        pair.train(loss_of, steps=1)
