"""Optimizers that the engine has no kernel for, and the options of precision."""

import functools

import pytest
import torch
from optimizer_kinds import UnfusedAdafactor
from parity import ADAMW, SGD, Pair, mlp, regression
from ranks import Setup, on_ranks, setups
from resuming import start, train, weights
from torch import nn, optim

import shardline
from shardline._deepspeed.engine import session_of
from shardline.ops.adam import DeepSpeedCPUAdam, FusedAdam
from shardline.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

ELEMENTWISE = [
    functools.partial(optim.RMSprop, eps=1e-2, momentum=0.5, centered=True),
    functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
    functools.partial(optim.Adam, lr=0.01, eps=1e-3, amsgrad=True),
    functools.partial(optim.NAdam, eps=1e-3),
    functools.partial(optim.RAdam, eps=1e-3),
    functools.partial(optim.Adamax, eps=1e-3),
    optim.Adadelta,
    optim.ASGD,
]


class Normalised(optim.Optimizer):
    """It looks at all gradients at once, and nothing says so."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.state[self.param_groups[0]["params"][0]]["is_first"] = True

    @torch.no_grad()
    def step(self):
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        largest = max(param.grad.abs().max() for param in params)
        for param in params:
            speed = self.state[param].setdefault("speed", torch.zeros_like(param))
            param.sub_(speed.lerp_(param.grad / largest, 0.5), alpha=self.param_groups[0]["lr"])


def matrices():
    return nn.Sequential(nn.Linear(13, 37, bias=False), nn.Tanh(), nn.Linear(37, 3, bias=False))


@setups(ranks=[3], paths=["shared", "copying"])
def test_optimizers_give_plain_pytorchs_numbers(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        config = setup.config(gradient_accumulation_steps=2, gradient_clipping=0.5)
        for optimizer in (*ELEMENTWISE[setup.stage :: 4], UnfusedAdafactor, Normalised):
            Pair(config, mlp, optimizer).train()
        muon = Pair(config, matrices, functools.partial(optim.Muon, lr=0.02))
        muon.tolerance = 1e-3  # It orthogonalises in bf16. A step moves weights by about 1e-2.
        muon.train()


@pytest.mark.parametrize("optimizer", [SGD, optim.Adafactor])
def test_step_hooks_are_called_once(optimizer):
    @on_ranks(1)
    def _(rank):
        pair, calls = Pair(Setup(3, 1, "shared").config(), mlp, optimizer), []
        for name, hooked in (("returned", pair.optimizer), ("own", pair.engine.basic_optimizer)):
            hooked.register_step_pre_hook(lambda *_, name=name: calls.append(f"before {name}"))
            hooked.register_step_post_hook(lambda *_, name=name: calls.append(f"after {name}"))
        for step in (pair.engine.step, pair.optimizer.step):
            pair.engine.backward(regression(pair.engine, 0))
            step()
            assert sorted(calls) == ["after own", "after returned", "before own", "before returned"]
            calls.clear()


def test_state_is_sharded():
    @on_ranks(3)
    def _(rank):
        def share(optimizer):
            pair = Pair(Setup(1, 3, "shared").config(), lambda: mlp(13, *[40] * 6, 3), optimizer)
            pair.train(steps=1)
            states = (
                session_of(pair.engine).managed.view.store.entries,
                pair.reference.optimizer.state,
            )
            own, plain = (sum(v.numel() for s in ss.values() for v in s.values()) for ss in states)
            return own / plain

        assert share(ELEMENTWISE[0]) < 0.4
        assert share(UnfusedAdafactor) < 0.6


@pytest.mark.parametrize(
    ("optimizer", "exact"),
    [(ELEMENTWISE[3], False), (ELEMENTWISE[3], True), (optim.Adafactor, True), (Normalised, True)],
)
def test_their_state_resumes_on_other_ranks(optimizer, exact, tmp_path):
    def config(stage, ranks):
        config = Setup(stage, ranks, "shared").config(gradient_accumulation_steps=6 // ranks)
        return config | {"shardline": config["shardline"] | {"reproducible": exact}}

    @on_ranks(3)
    def _(rank):
        engine = train(start(config(3, 3), optimizer=optimizer), 2)
        engine.save_checkpoint(tmp_path)
        torch.save(weights(train(engine, 2)), tmp_path / f"{rank}.pt")

    @on_ranks(2)
    def _(rank):
        engine = start(config(1, 2), seed=1, optimizer=optimizer)
        engine.load_checkpoint(tmp_path)
        actual, expected = weights(train(engine, 2)), torch.load(tmp_path / "0.pt")
        del actual["calls"], expected["calls"]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0 if exact else 2e-6)
        with pytest.raises(ValueError, match="load_optimizer_states=False"):
            start(config(1, 2)).load_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", [FusedAdam, DeepSpeedCPUAdam])
def test_deepspeeds_adam_is_adamw_in_the_engine(kind):
    @on_ranks(2)
    def _(rank):
        pair = Pair(Setup(2, 2, "shared").config(), mlp, functools.partial(kind, **ADAMW.keywords))
        pair.reference.optimizer = ADAMW(pair.reference.masters)
        pair.train()
        assert session_of(pair.engine).managed.update is None


@setups(ranks=[2], paths=["shared"])
def test_bf16_masters_and_moments(setup):
    def run(**options):
        torch.manual_seed(0)
        config = setup.config(bf16={"enabled": True, **options})
        engine = shardline.initialize(model=mlp(), optimizer=ADAMW, config=config)[0]
        for step in range(4):
            engine.backward(regression(engine, 10 * step + engine.global_rank))
            engine.step()
        weight, tiers = engine.module[2].weight, engine.memory_report()["memory"].values()
        held = sum(tier.get("optimizer state", 0) for tier in tiers)
        return (
            safe_get_full_fp32_param(weight),
            safe_get_full_optimizer_state(weight, "exp_avg"),
            held,
        )

    @on_ranks(setup.ranks)
    def _(rank):
        full = run()
        half = run(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
        for wide, narrow in zip(full[:2], half[:2], strict=True):
            assert not torch.equal(wide, wide.bfloat16().float())
            assert torch.equal(narrow, narrow.bfloat16().float())
            assert (wide - narrow).norm() < 0.03 * wide.norm()
        if setup.tiers[0] != "nvme":  # There each of these small arrays takes a page.
            assert 0 < half[2] < 0.5 * full[2]


@setups(stages=[0, 2], ranks=[3], paths=["shared", "gloo"], tiers=False, gpu=False)
def test_gradients_are_rounded_for_travel(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = nn.Linear(50, 1, bias=False)
        config = setup.config(communication_data_type="BF16")
        engine = shardline.initialize(model=model, optimizer=SGD, config=config)[0]
        inputs = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
        engine.backward(engine(inputs[rank]).sum())
        gradient = shardline.utils.safe_get_full_grad(model.weight)[0]
        sent = inputs if (setup.stage, setup.path) == (0, "gloo") else inputs.bfloat16().float()
        torch.testing.assert_close(gradient, sent.mean(0))


@setups(stages=[1, 3], ranks=[2], paths=["shared"], tiers=False, gpu=False)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(setup, dtype):
    def loss_of(model, seed):
        with torch.autocast("cpu", dtype, enabled=not isinstance(model, shardline.DeepSpeedEngine)):
            assert model(torch.zeros(13)).dtype == dtype
            return regression(model, seed)

    @on_ranks(setup.ranks)
    def _(rank):
        autocast = {"enabled": True, "dtype": str(dtype)}
        pair = Pair(setup.config(torch_autocast=autocast, fp16={"initial_scale_power": 8}))
        assert pair.optimizer.loss_scale == (256 if dtype == torch.float16 else 1)
        pair.train(loss_of, steps=1)
        assert pair.model[0].weight.dtype == torch.float32
