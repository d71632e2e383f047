"""DeepSpeed's config classes, estimators and small helpers, and the names that Shardline lacks."""

import copy
import json

import pytest
import torch
from parity import ADAMW, Pair, mlp, randn
from ranks import Setup, on_ranks, setups
from torch import nn

import shardline
from shardline import zero
from shardline.runtime.config import DeepSpeedConfig, get_gradient_clipping
from shardline.runtime.lr_schedules import OneCycle, WarmupLR
from shardline.runtime.precision_config import get_bfloat16_config
from shardline.runtime.zero import stage3, stage_1_and_2
from shardline.runtime.zero.config import DeepSpeedZeroConfig

COPYING = Setup(3, 2, "copying")
GIB = 2**30


def test_config_classes_show_the_checked_config(tmp_path):
    zero_keys = {"stage": 3, "cpu_offload": True, "stage3_max_live_parameters": "1e6"}
    written = {
        "train_batch_size": 12,
        "gradient_accumulation_steps": 3,
        "bfloat16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.5}},
        "zero_optimization": zero_keys | {"reduce_bucket_size": "auto"},
    }
    (path := tmp_path / "config.json").write_text(json.dumps(written))
    config = DeepSpeedConfig(path)
    assert (config.world_size, config.train_micro_batch_size_per_gpu) == (1, 4)
    assert (config.bfloat16_enabled, config.fp16_enabled) == (True, False)
    assert (config.optimizer_name, config.optimizer_params) == ("adamw", {"lr": 0.5})
    assert (config.gradient_clipping, config.gradient_allreduce_op) == (1.0, "mean")
    assert config.zero_config.reduce_bucket_size == "auto"
    for section in (config.zero_config, DeepSpeedZeroConfig(**zero_keys)):
        assert (section.stage, section.max_live_parameters) == (3, 10**6)
        assert (section.offload_optimizer.device, section.offload_param) == ("cpu", None)
        assert section.overlap_comm
    assert DeepSpeedZeroConfig(leaf_module={"names": "a.b"}).leaf_module.names == ["a.b"]
    assert get_bfloat16_config(written).enabled
    assert get_gradient_clipping({"gradient_clipping": 0}) == 0
    with pytest.raises(shardline.DeepSpeedConfigError, match="did you mean 'train_batch_size'"):
        DeepSpeedConfig({"train_batch_sise": 1})
    with pytest.raises(ValueError, match=r"zero_optimization\.stage"):
        DeepSpeedZeroConfig(stage=4)

    @on_ranks(2)
    def _(rank):
        config = DeepSpeedConfig(written)
        assert (config.global_rank, config.train_micro_batch_size_per_gpu) == (rank, 2)


def test_estimates_have_the_bytes_of_each_parameter(capsys):
    """2 for the weight, 4 for the gradient and 12 for Adam, and buffers that do not grow."""
    count, layer, job = 64 * 10**9, 10**8, {"num_gpus_per_node": 8, "num_nodes": 2}
    estimate = stage3.estimate_zero3_model_states_mem_needs
    for offloads, on_gpu in (((False, False), 18), ((True, False), 2), ((True, True), 0)):
        host, gpu, _ = estimate(count, layer, 8, 2, *offloads, additional_buffer_factor=1)
        assert 0 < gpu - on_gpu * count / 16 < 3 * GIB
        assert 0 <= host - (18 - on_gpu) * count / 2 < 8 * GIB
    assert estimate(count, layer, zero_init=False, cpu_offload=False, **job)[0] == 48 * count
    _, gpu = stage_1_and_2.estimate_zero2_model_states_mem_needs(count, cpu_offload=False, **job)
    assert 0 < gpu - 3 * count < 6 * GIB

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False) for _ in range(16)))
    model[:8].requires_grad_(False)
    stage3.estimate_zero3_model_states_mem_needs_all_live(model)
    *_, resident = capsys.readouterr().out.splitlines()
    assert resident.endswith("offload_optimizer=none, offload_param=none, zero_init=0")
    assert float(resident.split()[3]) == pytest.approx(2 * 2 + 2 * 18, abs=0.01)
    stage_1_and_2.estimate_zero2_model_states_mem_needs_all_cold(2851e6, 8)
    assert "2,851,000,000 parameters" in capsys.readouterr().out
    with pytest.raises(ValueError, match="`num_nodes` must be"):
        estimate(count, layer, num_nodes=0)


def test_a_missing_name_says_that_shardline_lacks_it():
    for module in (shardline, shardline.utils, shardline.comm, shardline.runtime.zero.config):
        assert not hasattr(module, "absent")
        with pytest.raises(AttributeError, match=r"'absent'.*Shardline lacks it"):
            _ = module.absent
        with pytest.raises(ImportError, match=r"'absent'.*Shardline lacks it"):
            exec(f"from {module.__name__} import absent")

    @on_ranks(1)
    def _(rank):
        engine = Pair(COPYING.config()).engine
        for owner in (engine, engine.optimizer):
            assert not hasattr(owner, "absent")
            with pytest.raises(AttributeError, match="Shardline lacks it") as caught:
                _ = owner.absent
            assert "Sequential" not in str(caught.value)
            assert "SGD" not in str(caught.value)


def tiled():
    return nn.Sequential(zero.TiledLinear(13, 37, in_splits=2, out_splits=3), mlp(37, 3))


def test_a_tiled_layer_is_the_linear_one():
    plain, inputs = nn.Linear(13, 10), randn(0, 2, 5, 13)
    layer = zero.TiledLinear(13, 10, in_splits=3, out_splits=4, init_linear=plain)
    assert (layer.in_parts, layer.out_parts) == ([0, 5, 9, 13], [0, 3, 6, 8, 10])
    torch.testing.assert_close(layer(inputs), plain(inputs))
    layer.input_is_already_split, layer.combine_out_splits = True, False
    torch.testing.assert_close(torch.cat(layer(inputs.split([5, 4, 4], -1)), -1), plain(inputs))
    with pytest.raises(RuntimeError, match="`in_splits` must be from 1"):
        zero.TiledLinear(2, 2, in_splits=3)


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_helpers_around_an_engine(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), tiled, ADAMW)
        pair.train(steps=2)
        with zero.unwrap_model_for_generation(pair.engine) as model, torch.no_grad():
            for _ in range(2 * rank):  # No other rank takes part.
                torch.testing.assert_close(model(randn(0, 13)), pair.reference.model(randn(0, 13)))
        pair.train(steps=1)

        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model.register_buffer("table", torch.ones(2))
        fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
        config = setup.config(fp16=fp16, data_types={"buffer_dtype": "fp16"})
        engine, optimizer, *_ = shardline.initialize(model=model, optimizer=ADAMW, config=config)
        assert (model.table.dtype, model[1].running_var.dtype) == (torch.half, torch.float32)
        scaler = optimizer.loss_scaler
        engine.backward(engine(randn(0, 3, 4).half()).sum() * torch.inf)
        engine.step()
        assert (scaler.cur_scale, scaler.cur_iter, optimizer.dynamic_loss_scale) == (8, 1, True)
        with pytest.raises(AttributeError):
            scaler.cur_scale = 2
        with pytest.raises(AssertionError, match="scalar"):  # As DeepSpeed's scripts expect.
            engine.scale(torch.ones(2))


def test_schedulers_show_their_settings():
    optimizer = torch.optim.Adam(mlp().parameters(), lr=1.0)
    warmup = WarmupLR(copy.deepcopy(optimizer), warmup_num_steps=10, warmup_type="linear")
    warmup.warmup_num_steps = 4
    warmup.step(1)
    assert warmup.get_lr() == [0.25]
    cycle = OneCycle(optimizer, 0.1, 0.2, cycle_first_step_size=3, cycle_second_step_size=1)
    assert (cycle.step_ratio, cycle.get_mom()) == (0.75, [(0.9, 0.99)])


def test_pin_handles_share_locked_tensors_with_aio():
    handle = shardline.ops.op_builder.PinMemoryBuilder().load().pin_handle()
    locked = handle.new_cpu_locked_tensor(8, torch.empty(0))
    assert shardline.aio.aio_handle().is_pinned(locked)
    assert handle.free_cpu_locked_tensor(locked)
    assert not handle.is_pinned(locked)
