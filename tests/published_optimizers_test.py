"""Every optimizer of four published packages, against plain PyTorch, through a save and a resume.

It downloads the packages, so it runs only on demand.
"""

import collections
import contextlib
import inspect
import json
import os
import random
import sys
import warnings

import published_packages
import pytest
import torch
from parity import randn
from ranks import Setup, on_ranks
from torch import nn

import shardline
from shardline.utils import safe_get_full_fp32_param, safe_get_full_grad

CLOSURE, GRADIENTS, NO_STEP = "closure|evaluates the model", "further gradients", "has no `step`"
NOT_TORCHS = "no torch Optimizer"
REFUSED = {
    "pytorch_optimizer": {
        **dict.fromkeys(("LBFGS", "AliG", "SAM", "BSAM", "WSAM"), CLOSURE),
        **dict.fromkeys(("LookSAM", "FriendlySAM", "SSAM", "GSAM"), CLOSURE),
        **dict.fromkeys(("AdaHessian", "SophiaH"), GRADIENTS),
        **dict.fromkeys(("LOMO", "AdaLOMO"), NO_STEP),
        **dict.fromkeys(("DeMo", "DistributedMuon"), "divides its work"),
        "SafeFP16Optimizer": "has no `param_groups`",
    },
    "schedulefree": {
        **{f"{name}ScheduleFreeClosure": CLOSURE for name in ("AdamW", "RAdam", "SGD")},
        **dict.fromkeys(("ScheduleFreeWrapper", "ScheduleFreeWrapperReference"), NOT_TORCHS),
    },
    "prodigyopt": {},
    "bitsandbytes.optim": {},
}
# How many match, as the manual says.
MATCHING = {"pytorch_optimizer": 126, "schedulefree": 6, "prodigyopt": 1, "bitsandbytes.optim": 40}
# So that projections, masks and preconditioners exist, and are renewed on both sides of the save.
BUSY = {
    "update_proj_gap": 2,
    "precondition_frequency": 2,
    "preconditioning_compute_steps": 2,
    "start_preconditioning_step": 1,
    "keep_num": 2,
    "s_prev": 0.1,
    "density": 0.5,
    "min_8bit_size": 256,
}
STEPS, SAVED_AFTER = 7, 3


@pytest.fixture(scope="module", autouse=True)
def packages(tmp_path_factory):
    published_packages.install_in(tmp_path_factory.mktemp("packages"))


def optimizers_of(name):
    package = __import__(name, fromlist=["_"])
    found = [*vars(package).values(), *vars(getattr(package, "optimizer", package)).values()]
    abstract = ("Optimizer", "BaseOptimizer", "Optimizer8bit", "Optimizer1State", "Optimizer2State")
    return {
        kind.__name__: kind
        for kind in found
        if inspect.isclass(kind) and hasattr(kind, "step") and hasattr(kind, "zero_grad")
        if kind.__name__ not in abstract
    }


def make_model():
    sizes = [(13, 37), (37, 29), (29, 3)]
    return nn.Sequential(*(m for size in sizes for m in (nn.Linear(*size), nn.Tanh())))


def build(kind, model):
    name, accepted = kind.__name__, inspect.signature(kind).parameters
    params = list(model.parameters())
    matrices, vectors = ([p for p in params if p.dim() == dim] for dim in (2, 1))
    if "use_muon" in inspect.getsource(sys.modules[kind.__module__]):
        params = [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
    elif name in ("GaLore", "APOLLO", "Fira", "Conda"):
        projected = {"rank": 2, "update_proj_gap": 2, "scale": 1.0, "projection_type": "std"}
        params = [{"params": matrices, **projected}, {"params": vectors}]
    elif name in ("SpectralSphere", "LoRARite"):
        params = matrices[:2] if name == "LoRARite" else matrices
    available = {
        "params": params,
        "model": model,
        "num_data": 100,
        "num_iterations": 20,
        "base_optimizer": torch.optim.SGD,
        "rho_scheduler": collections.namedtuple("Constant", "step")(lambda: 0.05),
        "momentum": 0.9,
        "lr": 0.01,
    }
    if {"optimizer", "base"} & accepted.keys() or name == "GSAM":
        inner = torch.optim.AdamW(model.parameters(), lr=0.01)
        available |= {"optimizer": inner, "base": inner, "base_optimizer": inner}
    required = [key for key, p in accepted.items() if p.default is p.empty and key in available]
    required += ["momentum"] * (
        kind.__module__.startswith("bitsandbytes") and "momentum" in accepted
    )
    return kind(
        **{k: available[k] for k in required}, **{k: BUSY[k] for k in BUSY if k in accepted}
    )


class Dice:
    """The random numbers of the plain process, which are those of rank 0."""

    def __init__(self):
        seed(0)
        self.state = torch.get_rng_state(), random.getstate()

    @contextlib.contextmanager
    def used(self):
        outer = torch.get_rng_state(), random.getstate()
        torch.set_rng_state(self.state[0]), random.setstate(self.state[1])
        yield
        self.state = torch.get_rng_state(), random.getstate()
        torch.set_rng_state(outer[0]), random.setstate(outer[1])


def seed(number):
    torch.manual_seed(number)
    random.seed(number)


def loss_of(model, step, rank):
    number = 100 * step + 2 * rank
    return (model(randn(number, 4, 13)) - randn(number + 1, 4, 3)).square().mean()


def compare(kind, config, rank, ranks, directory):
    def start(number):
        seed(number)
        model = make_model()
        return shardline.initialize(model=model, optimizer=build(kind, model), config=config)[:2]

    def switch(mode):
        for each in (optimizer, plain):
            getattr(each, mode, lambda: None)()

    def check():
        for ours, theirs in zip(engine.parameters(), model.parameters(), strict=True):
            actual = safe_get_full_fp32_param(ours)
            torch.testing.assert_close(actual, theirs.detach(), rtol=0, atol=1e-6)

    dice = Dice()
    with dice.used():
        model = make_model()
        plain = build(kind, model)
    engine, optimizer = start(rank)
    first = [param.detach().clone() for param in model.parameters()]
    has_trained = False
    for step in range(STEPS):
        switch("train")
        engine.backward(loss_of(engine, step, rank))
        model.zero_grad()
        (sum(loss_of(model, step, other) for other in range(ranks)) / ranks).backward()
        for ours, theirs in zip(engine.parameters(), model.parameters(), strict=True):
            # Many optimizers take signs or roots, which would magnify the sum's rounding.
            torch.testing.assert_close(gradient := safe_get_full_grad(ours), theirs.grad)
            theirs.grad = gradient
        with dice.used():
            plain.step()
        engine.step()
        engine.zero_grad()  # For the parameters that are not in the optimizer.
        check()
        has_trained |= not all(map(torch.equal, first, model.parameters()))
        if step + 1 in (SAVED_AFTER, STEPS):
            switch("eval")
            check()
        if step + 1 == SAVED_AFTER:
            engine.save_checkpoint(directory)
            engine.destroy()
            engine, optimizer = start(10 + rank)
            engine.load_checkpoint(directory)
    engine.destroy()
    assert has_trained


@pytest.mark.parametrize("setup", [Setup(3, 3, "copying"), Setup(1, 2, "shared")], ids=str)
@pytest.mark.parametrize("package", REFUSED)
def test_each_matches_or_is_refused_at_the_start(package, setup, tmp_path):
    kinds = optimizers_of(package)
    kinds.pop("CPUOffloadOptimizer", None)  # It cannot be built without CUDA.
    if only := os.environ.get("SHARDLINE_OPTIMIZERS"):
        kinds = {name: kind for name, kind in kinds.items() if name in only.split(",")}

    @on_ranks(setup.ranks, stress=False, timeout_s=1800)
    def _(rank):
        warnings.simplefilter("ignore")
        outcomes = {}
        for name, kind in kinds.items():
            try:
                if reason := REFUSED[package].get(name):
                    with pytest.raises(ValueError, match=reason):
                        optimizer = build(kind, model := make_model())
                        shardline.initialize(
                            model=model, optimizer=optimizer, config=setup.config()
                        )
                else:
                    compare(kind, setup.config(), rank, setup.ranks, tmp_path / name)
                outcomes[name] = "refused" if reason else "matches"
            except (Exception, pytest.fail.Exception) as error:
                if os.environ.get("SHARDLINE_OPTIMIZERS"):
                    raise
                outcomes[name] = f"{name}: {error!r}"[:400]
        (tmp_path / f"{rank}.json").write_text(json.dumps(outcomes))

    outcomes = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    wrong = {text for each in outcomes for text in each.values()} - {"matches", "refused"}
    assert not wrong, "\n".join(sorted(wrong))
    expected = collections.Counter(matches=MATCHING[package], refused=len(REFUSED[package]))
    assert only or collections.Counter(outcomes[0].values()) == expected
