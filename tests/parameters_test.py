"""Reading or writing a parameter works as in plain PyTorch, or raises an error that names it."""

import copy
import io

import pytest
import torch
from parity import ADAMW, Pair, mlp, randn, regression
from ranks import on_ranks, setups
from torch import nn

from shardline import utils
from shardline.zero import GatheredParameters

everywhere = setups(ranks=[3])
sharded = setups(stages=[3], ranks=[3])
precisions = pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])


@everywhere
def test_aliases_and_copies(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight, plain = pair.model[2].weight, pair.reference.model[2].weight
        aliases = [weight.data, weight.detach(), pair.model.state_dict()["2.weight"]]
        corner = weight.detach().t()[3:, ::2]
        pair.train()
        assert isinstance(weight, nn.Parameter)
        assert all(torch.equal(alias, weight) for alias in aliases)
        torch.testing.assert_close(corner.clone(), plain.t()[3:, ::2])
        assert weight.tolist() == weight.clone().tolist()
        assert torch.equal(weight.detach().view(torch.int16), weight.clone().view(torch.int16))

        file = io.BytesIO()
        torch.save(pair.model.state_dict(), file)
        file.seek(0)
        loaded = mlp()
        loaded.load_state_dict(torch.load(file))
        for twin in (loaded, copy.deepcopy(pair.model)):
            assert type(twin[2].weight) is nn.Parameter
            assert torch.equal(twin[2].weight, weight)
        if rank == 0:  # These need no other rank.
            assert repr(weight)
            assert torch.zeros_like(weight).shape == weight.shape == (29, 37)


@everywhere
@precisions
def test_writes_on_every_rank_apply_once(setup, bf16):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(bf16={"enabled": bf16}))
        model = pair.model
        with torch.no_grad():
            model[0].weight.mul_(0.5)
            model[2].weight.data[5:, 1].fill_(2)
            model[4].weight.data = torch.ones_like(model[4].weight)
        changes = {
            0: lambda w: w.mul_(0.5),
            2: lambda w: w[5:, 1].fill_(2),
            4: lambda w: w.fill_(1),
        }
        pair.reference.write(lambda index, master: changes.get(index, id)(master))
        pair.train(steps=2)

        values = {name: randn(7, *value.shape) / 4 for name, value in model.state_dict().items()}
        model.load_state_dict(values)
        model.to(pair.engine.device)
        rounded = [value.to(model[0].weight.dtype) for value in values.values()]
        pair.reference.write(lambda index, master: master.copy_(rounded[index]))
        pair.check()
        pair.train(steps=2)


@sharded
def test_what_cannot_work_names_the_parameter(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight = pair.model[2].weight
        for action in (
            lambda: weight.detach().numpy(),
            lambda: int(weight.data.data_ptr()),
            lambda: weight.data_ptr() + 4,
            lambda: {weight.data_ptr()},
            lambda: weight.data.resize_(0),
            weight.data.t_,
            lambda: setattr(weight, "data", torch.empty(0)),
            lambda: torch.from_dlpack(weight.detach()),
            weight.share_memory_,
            weight.storage,
        ):
            with pytest.raises(RuntimeError, match=r"'2\.weight' is sharded"):
                action()
        rows = [weight.data, weight.data[1], weight.data[2]]
        remainders = [row.data_ptr() % 16 for row in rows]
        with GatheredParameters(weight):
            assert remainders == [row.data_ptr() % 16 for row in rows] == [0, 4, 8]
        pair.train(steps=1)


@setups(stages=[2, 3], ranks=[2], paths=["shared"])
def test_changing_the_model_after_initialize_is_an_error(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        for change in (
            lambda model: model.half(),
            lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
            lambda model: setattr(model[0], "weight", nn.Parameter(torch.zeros(37, 13))),
        ):
            pair = Pair(setup.config())
            with pytest.raises(RuntimeError, match=r"'0\.(weight|bias)'"):
                change(pair.model)
                pair.engine.backward(regression(pair.engine, 0))


@everywhere
@precisions
def test_gathered_parameters(setup, bf16):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(bf16={"enabled": bf16}))
        weight = pair.model[2].weight
        pair.train(steps=1)
        with GatheredParameters(pair.model.parameters()):
            if rank == 1:
                torch.testing.assert_close(weight.clone(), pair.reference.model[2].weight)
                assert "tensor([[" in repr(weight)
        with GatheredParameters([weight, None, torch.ones(1)], modifier_rank=2):
            if rank == 2:
                weight.data[0].fill_(0.25)
        with GatheredParameters(weight):
            weight.data[1].zero_()
        pair.reference.write(
            lambda i, master: i == 2 and (master[0].fill_(0.25), master[1].zero_())
        )
        pair.check()
        pair.train(steps=2)
        with pytest.raises(ValueError, match="modifier_rank is 3"):
            GatheredParameters(weight, modifier_rank=3)


@setups(stages=[3], ranks=[3], gpu=False)
def test_numpy_inside_gathered_parameters(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight = pair.model[2].weight
        with GatheredParameters(weight):
            weight.detach().numpy()[0] = 5
            with pytest.raises(RuntimeError, match=r"cannot update '2\.weight'"):
                pair.engine.step()
        assert torch.equal(weight[0], torch.full((37,), 5.0))
        with GatheredParameters(weight, modifier_rank=0):
            array = weight.detach().numpy()
            array[:] = 3 + rank
        assert torch.equal(weight, torch.full((29, 37), 3.0))
        assert array.sum() == 3 * array.size
        assert not array.flags.writeable


@everywhere
@pytest.mark.parametrize("fp16", [False, True], ids=["fp32", "fp16"])
def test_full_values_can_be_read_and_set(setup, fp16):
    @on_ranks(setup.ranks)
    def _(rank):
        precision = {"enabled": fp16, "loss_scale": 64}
        pair = Pair(setup.config(fp16=precision, gradient_accumulation_steps=2), mlp, ADAMW)
        engine, weight, master = pair.engine, pair.model[2].weight, pair.reference.masters[2]
        pair.train(steps=1)
        assert utils.safe_get_full_grad(weight) is None

        pair.reference_backward(regression, micro_steps=1)
        engine.backward(regression(engine, pair.seed(rank)))
        torch.testing.assert_close(utils.safe_get_full_grad(weight), master.grad)
        master.grad = randn(1, 29, 37)
        utils.safe_set_full_grad(weight, master.grad)

        state = pair.reference.optimizer.state[master]
        for key, value in state.items():
            ours = utils.safe_get_full_optimizer_state(weight, key)
            torch.testing.assert_close(ours, value, check_device=key != "step")
            utils.safe_set_full_optimizer_state(weight, value.mul_(2), key)
        pair.reference.write(lambda index, value: index == 2 and value.add_(0.0123))
        utils.safe_set_full_fp32_param(weight, master)
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        pair.reference_step()

        assert utils.safe_get_full_fp32_param(torch.ones(1)) is None
        with pytest.raises(ValueError, match="no state 'momentum'"):
            utils.safe_get_full_optimizer_state(weight, "momentum")
        with pytest.raises(ValueError, match=r"'2\.weight' has the shape \[29, 37\]"):
            utils.safe_set_full_grad(weight, torch.ones(3))


@sharded
def test_collectives_on_a_weight_need_the_context(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight = pair.model[2].weight
        with pytest.raises(RuntimeError, match=r"'2\.weight' is sharded, and torch\.distributed"):
            torch.distributed.all_reduce(weight.data)
        with GatheredParameters(weight):
            torch.distributed.all_reduce(weight.data)
        pair.reference.write(lambda index, master: index == 2 and master.mul_(3))
        pair.train(steps=1)


@everywhere
def test_write_on_one_rank_is_an_error_that_can_be_mended(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        weight = pair.model[2].weight
        with GatheredParameters(weight):
            if rank == 1:
                weight.data.fill_(7)
        with pytest.raises(RuntimeError, match=r"'2\.weight' was written .*on rank 1"):
            pair.engine.step()
        everything = GatheredParameters(pair.model.parameters())
        with everything, GatheredParameters(weight, modifier_rank=1):
            weight.data.fill_(rank / 10)
        pair.reference.write(lambda index, master: index == 2 and master.fill_(0.1))
        pair.train(steps=1)


@sharded
def test_one_rank_evaluates_inside_the_context(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        pair.train(steps=1)
        with GatheredParameters(pair.model.parameters()), torch.no_grad():
            if rank == 0:
                regression(pair.engine, 0)
        pair.model[4].weight.norm()
        pair.train(steps=1)
