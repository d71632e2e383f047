"""A tensor that is assigned to a parameter, or taken from it, shares what it would in PyTorch."""

import copy
import gc

import pytest
import torch
from parity import ADAMW, SGD, Pair, mlp, randn, regression
from ranks import Setup, on_ranks, setups
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import swa_utils

import shardline
from shardline.utils import safe_get_full_fp32_param


class Plain:
    """The loop that a scenario sees. Every rank has the same batch."""

    def __init__(self, make_optimizer):
        torch.manual_seed(0)
        self.model = mlp()
        self.params = list(self.model.parameters())
        self.optimizer = make_optimizer(self.params)

    def step(self):
        regression(self.model, 1).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self):
        self.saved = copy.deepcopy(self.model.state_dict())
        return list(self.saved.values())

    def load(self):
        self.model.load_state_dict(self.saved)


class Sharded(Plain):
    def __init__(self, make_optimizer, config, directory):
        super().__init__(make_optimizer)
        self.directory = directory
        self.engine, *_ = shardline.initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )

    def step(self):
        self.engine.backward(regression(self.engine, 1))
        self.engine.step()

    def save(self):
        self.engine.save_checkpoint(self.directory, "tag")
        self.engine.save_16bit_model(self.directory)
        return list(torch.load(self.directory / "pytorch_model.bin").values())

    def load(self):
        self.engine.load_checkpoint(self.directory, "tag", load_module_only=True)


def others(run):
    return [randn(seed, *param.shape) / 4 for seed, param in enumerate(run.params)]


def assign(run, values):
    for param, value in zip(run.params, values, strict=True):
        param.data = value


def swap_save_and_swap_back(run):
    old, averages = [param.data for param in run.params], others(run)
    assign(run, averages)
    yield regression(run.model, 2), *run.save(), *old
    assign(run, old)
    for average in averages:
        average.add_(1)
    run.step()
    yield *old, *averages
    run.load()
    yield *old, *averages


def train_on_the_assigned_tensors(run):
    earlier, values = list(run.model.state_dict().values()), others(run)
    values[2] = values[2].t().contiguous().t()
    assign(run, values)
    run.step()
    yield *earlier, *values
    for value in values:
        value.data.mul_(0.5)
    yield regression(run.model, 2), *run.save()
    run.params[2].data[3].add_(1)
    run.step()
    yield values
    run.load()
    yield values
    values[0].neg_()
    run.params[2].data = values[2].contiguous()
    del values, value


def one_vector(run):
    vector = parameters_to_vector(run.params).detach() / 2
    vector_to_parameters(vector, run.params)
    run.step()
    yield [vector]
    vector.neg_()
    del vector


def assign_between_forward_and_backward_passes(run):
    for _ in range(2):
        assign(run, [param.data.clamp(-0.1, 0.1) for param in run.params])
        run.step()
        yield ()


def set_and_swap_tensors(run):
    values = others(run)
    with torch.no_grad():
        run.params[0].set_(values[0])
        run.params[5].set_(values[5])
    spares = [nn.Parameter(values[i]) for i in (2, 3)]
    for _ in range(2):
        for param, spare in zip(run.params[2:4], spares, strict=True):
            torch.utils.swap_tensors(param, spare)
        yield regression(run.model, 2).detach(), *run.save()
        run.step()
        yield *spares, *values


def exchange_with_a_copy(run):
    twin = copy.deepcopy(run.model)
    averaged = swa_utils.AveragedModel(run.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        run.step()
        averaged.update_parameters(run.model)
        for param, other in zip(run.params, twin.parameters(), strict=True):
            param.data, other.data = other.data, param.data
        yield regression(twin, 2), *twin.parameters(), *averaged.parameters()


def point_a_copy_at_the_weights(run):
    twin = mlp()
    for param, other in zip(run.params, twin.parameters(), strict=True):
        other.data = param.data
    twin[2].weight.data.mul_(0.5)
    run.step()
    yield regression(twin, 2), *twin.parameters()
    twin[2].weight.data = torch.ones(2)
    run.params[0].data.data = torch.ones(2)
    yield twin.parameters()


SCENARIOS = [
    swap_save_and_swap_back,
    train_on_the_assigned_tensors,
    one_vector,
    assign_between_forward_and_backward_passes,
    set_and_swap_tensors,
    exchange_with_a_copy,
    point_a_copy_at_the_weights,
]


def observe(scenario, run):
    seen = []
    for tensors in scenario(run):
        seen.append([tensor.detach().clone() for tensor in (*tensors, *run.params)])
        del tensors
    run.step()
    return [*seen, [param.detach().clone() for param in run.params]]


@pytest.mark.parametrize(
    ("setup", "make_optimizer"),
    [
        pytest.param(setup, make, id=str(setup), marks=pytest.mark.cpu_only)
        for setup, make in [
            (Setup(3, 3, "copying"), SGD),
            (Setup(3, 2, "shared", ("nvme", "none")), SGD),
            (Setup(1, 2, "copying"), torch.optim.ASGD),
        ]
    ],
)
def test_assigned_data_is_shared_as_in_pytorch(setup, make_optimizer, tmp_path):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        plain, ours = Plain(make_optimizer), Sharded(make_optimizer, setup.config(), tmp_path)
        guard = ours.engine._session.write_guard
        for scenario in SCENARIOS:
            message = f"{scenario.__name__}: {{}}".format
            torch.testing.assert_close(
                observe(scenario, ours), observe(scenario, plain), msg=message
            )
            # The script has let go of everything, so steps are plain ones again.
            gc.collect(0)
            guard.check()
            assert not guard._homes.away, scenario
            assert not guard._pending.aliases, scenario

        # Another process would see this bias, which is small enough to be whole.
        memory = ours.params[5].share_memory_().data
        before = memory.clone()
        ours.step()
        assert torch.equal(memory, ours.save()[5])
        assert not torch.equal(memory, before)

        # A loop of assignments does not keep all of the new values.
        for param in ours.params * 2:
            param.data = param.data + 1
            assert len(guard._pending.aliases) <= 2

        ours.params[1].data = ours.params[0].data.view(-1)[:37]
        with pytest.raises(ValueError, match=r"'0\.(weight|bias)' and '0\.\w+' share memory"):
            ours.step()


@setups(stages=[2, 3], ranks=[2], paths=["copying"], tiers=False)
def test_a_swap_and_a_save_leave_the_masters_alone(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(bf16={"enabled": True}), mlp, ADAMW)
        pair.params = list(pair.model.parameters())
        pair.train(steps=1)
        old = [param.data for param in pair.params]
        averages = [value.bfloat16() for value in others(pair)]
        assign(pair, averages)
        pair.engine.save_checkpoint(tmp_path, client_state={"trained": old[3]})
        averages[2].add_(1)
        assert torch.equal(safe_get_full_fp32_param(pair.params[2]).bfloat16(), averages[2])
        averages[2].copy_(others(pair)[2])
        trained = old[3].clone()
        assign(pair, old)
        pair.check()
        pair.train(steps=1)

        _, state = pair.engine.load_checkpoint(tmp_path)
        assert torch.equal(state["trained"].to(trained.device), trained)
        assert all(map(torch.equal, pair.params, averages))


class ReadsItsData(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        bias = self.layers[4].bias
        return self.layers(inputs) + bias.data * bias.detach()


@setups(stages=[3], ranks=[1], paths=["copying"], tiers=False)
def test_compiled_code_follows_assigned_data(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config(), ReadsItsData)
        pair.engine.compile(backend="aot_eager", compile_kwargs={"fullgraph": True})
        pair.params = list(pair.model.parameters())
        values = others(pair)
        assign(pair, values)
        for value in values:
            value.mul_(2)
        pair.reference.write(lambda index, master: master.copy_(values[index]))
        pair.train(steps=2)
        assert all(map(torch.equal, pair.params, values))
