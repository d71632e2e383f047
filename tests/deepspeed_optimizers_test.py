"""DeepSpeed's Lion and Muon: their arithmetic by itself, and then under an engine."""

import functools

import gpus
import pytest
import torch
from parity import Pair, mlp, randn
from ranks import on_ranks, setups
from torch import nn

import shardline
from shardline.ops.adagrad import DeepSpeedCPUAdagrad
from shardline.ops.lion import DeepSpeedCPULion, FusedLion
from shardline.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam


@pytest.mark.parametrize(("kind", "at_zero"), [(FusedLion, 1), (DeepSpeedCPULion, -1)])
def test_lion_follows_the_sign_of_the_mixed_gradient(kind, at_zero):
    param = nn.Parameter(torch.ones(3))
    optimizer = kind([param], lr=0.5, betas=(0.5, 0.75), weight_decay=0.5)
    param.grad = torch.tensor([4.0, -4.0, 0.0])
    optimizer.step()
    assert param.tolist() == [0.25, 1.25, 0.75 + 0.5 * at_zero]
    param.grad = torch.tensor([-0.5, 2.0, 1.0])  # The momentum of 1 outweighs only the first.
    optimizer.step()
    assert param[:2].tolist() == [0.25 * 0.75 - 0.5, 1.25 * 0.75 - 0.5]
    assert optimizer.state[param]["exp_avg"].tolist() == [0.625, -0.25, 0.25]


def by_singular_values(matrices):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values.unsqueeze(-2) @ right).float()


@pytest.mark.parametrize(("method", "tolerance"), [("gram", 0.01), ("standard", 0.06)])
@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (12, 12), (2, 6, 16), (6, 4, 2, 2)], ids=str)
def test_muon_orthogonalises_nesterovs_momentum(method, tolerance, shape):
    matrix, bias, twin = (nn.Parameter(randn(0, *size)) for size in (shape, [5], [5]))
    groups = [
        {"params": [matrix], "use_muon": True, "lr": 1.0, "momentum": 0.5, "ns_method": method},
        {"params": [bias], "use_muon": False},
    ]
    muon = MuonWithAuxAdam([group | {"weight_decay": 0.1} for group in groups])
    adam = torch.optim.AdamW([twin], 3e-4, (0.9, 0.95), 1e-10, 0.1)
    momentum = 0
    for seed in (1, 2):
        matrix.grad, bias.grad, twin.grad = randn(seed, *shape), randn(seed, 5), randn(seed, 5)
        momentum = (momentum + matrix.grad) / 2
        ahead = (momentum + matrix.grad) / 2
        expected = by_singular_values(ahead.flatten(1) if len(shape) == 4 else ahead).view(shape)
        expected *= max(1, shape[-2] / shape[-1]) ** 0.5
        before = matrix.detach().clone()
        muon.step()
        adam.step()
        assert (0.9 * before - matrix - expected).norm() < tolerance * expected.norm()
        torch.testing.assert_close(bias, twin)


def test_muon_refuses_what_it_cannot_update():
    vector = [nn.Parameter(torch.ones(3))]
    for group, text in (
        ({}, "must say `use_muon`"),
        ({"use_muon": True}, "only matrices"),
        ({"use_muon": True, "ns_method": "svd"}, "'gram' or 'standard'"),
    ):
        with pytest.raises(ValueError, match=text):
            MuonWithAuxAdam([{"params": vector, **group}])


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.Embedding, self.body, self.lm_head = nn.Linear(13, 9), mlp(9, 20, 11), nn.Linear(11, 3)

    def forward(self, inputs):
        return self.lm_head(self.body(self.Embedding(inputs)))


def plain_muon(params):
    matrices = [params[2], params[4]]
    rest = [param for param in params if all(param is not other for other in matrices)]
    return MuonWithAuxAdam(
        [
            {"params": matrices, "use_muon": True, "lr": 0.02, "momentum": 0.9},
            {"params": rest, "use_muon": False, "lr": 0.01, "eps": 1e-3},
        ]
    )


@setups(ranks=[2], paths=["copying"])
def test_the_configs_types_train_as_one_process_does(setup, tmp_path):
    @on_ranks(setup.ranks)
    def _(rank):
        lion = {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1}
        muon = {"lr": 0.01, "muon_lr": 0.02, "momentum": 0.9, "eps": 1e-3}
        for name, params, plain in (
            ("Lion", lion, functools.partial(FusedLion, **lion)),
            ("Muon", muon, plain_muon),
        ):
            pair = Pair(setup.config(optimizer={"type": name, "params": params}), Named, plain)
            assert pair.engine.optimizer_name() == name.lower()
            if name == "Muon" and gpus.CUDA:  # A GPU orthogonalises in fp16.
                pair.tolerance = 1e-3
            # Its state is sharded without `optimizer_needs`.
            update = pair.engine._session.managed.update
            assert update.needs == "tensors" if name == "Muon" else update is None
            pair.train(steps=2)
            pair.engine.save_checkpoint(tmp_path / name)
            pair.engine.backward(pair.engine(randn(0, 13)).sum())
            pair.engine.step()
            pair.engine.load_checkpoint(tmp_path / name)
            pair.train(steps=1)
        Pair(setup.config(), mlp, functools.partial(DeepSpeedCPUAdagrad, eps=1e-2)).train(steps=1)


@setups(stages=[1], ranks=[1], paths=["copying"], tiers=False)
def test_the_configs_muon_keeps_the_scripts_groups(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        model = Named()
        groups = [
            {"params": model.body.parameters(), "weight_decay": 0.0},
            {"params": model.lm_head.parameters()},
        ]
        optimizer = {"type": "Muon", "params": {"adam_lr": 0.5, "weight_decay": 0.1}}
        config = setup.config(optimizer=optimizer)
        built = shardline.initialize(model=model, model_parameters=groups, config=config)[1]
        assert [(g["use_muon"], g["lr"], g["weight_decay"]) for g in built.param_groups] == [
            (True, 0.02, 0.0),
            (False, 0.5, 0.0),
            (False, 0.5, 0.1),
        ]
        for params, text in (({"nesterov": True}, "Muon does not take it"), ({"lr": "x"}, "lr")):
            optimizer["params"] = params
            with pytest.raises(ValueError, match=text):
                shardline.initialize(model=Named(), config=config)
