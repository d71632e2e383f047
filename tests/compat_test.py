"""The rest of DeepSpeed's names, and what the engine reports."""

import copy

import pytest
import torch
from parity import Pair, regression
from ranks import Setup, on_ranks, setups
from resuming import BF16, Net, optimizer_state, start, train
from torch import nn

import shardline as deepspeed
import shardline.comm as comm
from shardline.accelerator import get_accelerator
from shardline.runtime.zero.partition_parameters import ZeroParamStatus
from shardline.utils import zero_to_fp32


@setups(ranks=[2], paths=["copying"], tiers=False)
def test_a_parameters_attributes(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = Pair(setup.config()).model
        weight, small = model[0].weight, model[4].bias
        assert hasattr(weight, "ds_id") == hasattr(small, "ds_id") == (setup.stage == 3)
        if setup.stage == 3:
            assert len({param.ds_id for param in model.parameters()}) == 6
            assert (weight.ds_numel, weight.ds_shape, small.ds_numel) == (481, (37, 13), 3)
            assert weight.ds_status == ZeroParamStatus.NOT_AVAILABLE
            with deepspeed.zero.GatheredParameters(weight):
                assert weight.ds_status == small.ds_status == ZeroParamStatus.AVAILABLE
        assert not any(hasattr(param, "ds_id") for param in copy.deepcopy(model).parameters())


def test_comm_accelerator_and_checkpointing():
    def recomputed(model, seed):
        return deepspeed.checkpointing.checkpoint(regression, model, seed)

    @on_ranks(2)
    def _(rank):
        value, both = torch.tensor([rank + 1.0]), torch.zeros(2)
        comm.all_gather_into_tensor(output_tensor=both, tensor=value, log_name="ours")
        comm.all_reduce(value, op=comm.ReduceOp.MAX)
        assert (both.tolist(), value.item(), comm.get_rank()) == ([1, 2], 2, rank)
        pair = Pair(Setup(3, 2, "copying").config())
        assert torch.device(get_accelerator().current_device_name()) == pair.engine.device
        assert 0 < get_accelerator().memory_allocated() < get_accelerator().total_memory()
        assert deepspeed.utils.set_z3_leaf_modules(pair.model, ["Tanh"]) == list(pair.model[1::2])
        with pytest.raises(ValueError, match="no module"):
            deepspeed.utils.set_z3_leaf_modules(pair.model, [nn.ReLU])
        deepspeed.checkpointing.configure(None)
        assert deepspeed.checkpointing.is_configured()
        pair.train(recomputed)


def test_zero_to_fp32(tmp_path):
    @on_ranks(2)
    def _(rank):
        engine = train(start(Setup(3, 2, "shared").config(**BF16)), 2)
        engine.save_checkpoint(tmp_path, "tag")
        master = optimizer_state(engine)["master/first.weight"]
        read = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
        assert torch.equal(read(tmp_path)["tied.weight"], master)
        lazy = read(tmp_path, "tag", exclude_frozen_parameters=True, lazy_mode=True)
        assert torch.equal(lazy["first.weight"].contiguous(), master)
        assert read(tmp_path).keys() - lazy.keys() == {"frozen.weight", "frozen.bias"}
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(tmp_path, tmp_path / str(rank))
        Net().load_state_dict(torch.load(tmp_path / str(rank) / "pytorch_model.bin"))
        loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(Net(), tmp_path)
        assert torch.equal(loaded.first.weight, master)
