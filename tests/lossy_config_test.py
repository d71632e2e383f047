"""The config keys of the lossy options: what they take, what they refuse, and what is said."""

from unittest import mock

import pytest
import torch
from parity import mlp, regression
from ranks import on_ranks

import shardline
from shardline._config.config import Config
from shardline._deepspeed.engine import session_of
from shardline._deepspeed.optimizers import make_optimizer
from shardline._runtime.engine_options import engine_options
from shardline.utils import logger

FIELDS = ("eight_bit_moments", "quantized_weights", "quantized_gradients")
TRAFFIC = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
EIGHT = {"optimizer_state": "8bit"}


def config(stage=3, zero=None, own=None, **extra):
    threshold = {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **threshold, **(zero or {})},
        "shardline": own or {},
        **extra,
    }


def turned_on(source):
    engine = engine_options(Config(source, 1).options, on_gpu=False)
    return [field for field in FIELDS if engine.get(field)]


def test_only_what_is_named_is_on():
    assert turned_on(config()) == []
    for spelling in ("8bit", "8-bit", "8 Bit", "8_bits", "INT8", "8", 8):
        assert turned_on(config(own={"optimizer_state": spelling})) == ["eight_bit_moments"]
    for spelling in ("32bit", "fp32", "float32", 32, None, "auto"):
        assert turned_on(config(own={"optimizer_state": spelling})) == []
    for key, field in zip(TRAFFIC, FIELDS[1:], strict=True):
        for value in (True, "true", 1):
            assert turned_on(config(zero={key: value})) == [field]
        for value in (False, "false", 0, None, "auto"):
            assert turned_on(config(zero={key: value})) == []
    assert turned_on(config(zero={"zero_quantized_nontrainable_weights": True})) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *(
            (config(own={"optimizer_state": value}), 'optimizer_state\' must be "8bit" or "32bit')
            for value in ("4bit", "bf16", "fp8", "", True, [8])
        ),
        (config(zero={"zero_quantized_weights": "int8"}), "weights' must be true or false"),
        (config(zero={"zero_quantised_weights": True}), "did you mean '.*zero_quantized_weights'"),
        (config(optimizer_state="8bit"), "did you mean 'shardline.optimizer_state'"),
        (config(zero=TRAFFIC, own={"share_memory": True}), "weights' needs the copying path"),
        (config(1, TRAFFIC, {"share_memory": True}), "gradients' needs the copying path"),
        (config(zero=TRAFFIC, own={"reproducible": True}), "combined with .*quantized_gradients"),
        (
            config(
                own={"optimizer_state": "32bit"},
                bf16={"enabled": True, "bf16_optimizer_states": True},
            ),
            "is \"32bit\", but 'bf16.bf16_optimizer_states' is true",
        ),
    ],
)
def test_errors_name_the_keys(source, message):
    with pytest.raises(ValueError, match=message):
        Config(source, 1)


def test_an_optimizers_section_gets_only_apt_hints():
    def error(kind, **params):
        source = Config(config(optimizer={"type": kind, "params": params}), 1)
        with pytest.raises(ValueError) as caught:
            make_optimizer(None, None, mlp(), source)
        return str(caught.value)

    assert "did you mean" not in error("Lion", eps=1e-8) + error("Muon", nesterov=True)
    for typed, meant in {"beta1": "betas", "epsilon": "eps", "weightdecay": "weight_decay"}.items():
        assert f"did you mean 'optimizer.params.{meant}'" in error("AdamW", **{typed: 1})
    for text in (error("AdamW", optim_bits=8), error("AdamW8bit"), error("paged_lion_8bit")):
        assert "'shardline.optimizer_state'" in text and "did you mean" not in text


def test_an_optimizer_is_not_given_less_than_it_needs():
    class Logged(torch.optim.Adafactor):
        def step(self, closure=None):
            return super().step(closure)

    @on_ranks(1, stress=False)
    def _(rank):
        own = {"optimizer_needs": "elements"}
        cases = [(config(own=own, optimizer={"type": "Muon"}), None)]
        cases += [(config(own=own), k) for k in (torch.optim.Adafactor, torch.optim.Muon, Logged)]
        for source, kind in cases:
            model = torch.nn.Linear(4, 4, bias=False)
            with pytest.raises(ValueError, match=r"optimizer_needs.* needs whole tensors"):
                shardline.initialize(model=model, optimizer=kind, config=source)


def start(source, route="initialize"):
    """Returns whether memory is shared, the keys without effect, and the lossy options."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with mock.patch.object(logger, "warning") as warning, mock.patch.object(logger, "info") as info:
        if route == "shard":
            shardline.shard(model, optimizer, config=source)
            shares = None
        else:
            engine = shardline.initialize(model=model, optimizer=optimizer, config=source)[0]
            shares = session_of(engine).runtime.shares_memory
            engine.backward(regression(engine, 0))
            engine.step()
            engine.destroy()
    idle = {
        call.args[1].rpartition(".")[2]: call.args[2]
        for call in warning.call_args_list
        if "has no effect" in call.args[0]
    }
    lossy = [call.args[1] for call in info.call_args_list if call.args[0].startswith("lossy")]
    return shares, idle, "".join(lossy)


@pytest.mark.cpu_only
def test_the_start_says_what_is_on_and_what_has_no_effect():
    @on_ranks(2)
    def _(rank):
        def check(source, shares, idle, lossy, route="initialize"):
            found = start(source, route)
            assert found[0] is shares
            if rank == 0:
                assert found[1] == idle
                assert [part.partition(" (")[0] for part in found[2].split(", ") if part] == lossy

        everything = ["moments in 8 bits", "gathers in int8", "reductions in int4"]
        check(config(), True, {}, [])
        check(config(zero=TRAFFIC, own=EIGHT), False, {}, everything)
        source = config(zero=TRAFFIC, own=EIGHT)
        del source["train_micro_batch_size_per_gpu"]
        check(source, None, {}, everything, "shard")
        idle = {"zero_quantized_weights": "it is for stage 3"}
        check(config(2, TRAFFIC), False, idle, ["reductions in int4"])
        check(config(2, {"zero_quantized_weights": True}), True, idle, [])
        idle |= {"zero_quantized_gradients": "it is for stages 1 to 3"}
        check(config(0, TRAFFIC), True, idle, [])
        whole = {"zero_quantized_weights": True, "stage3_param_persistence_threshold": 10**6}
        check(config(zero=whole), False, {"zero_quantized_weights": "no weight is sharded"}, [])
        halves = dict.fromkeys(
            ("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states"), True
        )
        idle = {"bf16_optimizer_states": "shardline.optimizer_state keeps them in 8 bits"}
        check(config(own=EIGHT, bf16=halves), True, idle, [everything[0], "no master weights"])

        for key, source in {
            "optimizer_state": config(own=EIGHT if rank else None),
            **{key: config(zero={key: bool(rank)}) for key in TRAFFIC},
        }.items():
            with pytest.raises(ValueError, match=f"{key}'.*rank 1"):
                start(source)

    @on_ranks(1)
    def _(rank):
        assert start(config(zero=TRAFFIC))[1:] == (dict.fromkeys(TRAFFIC, "there is one rank"), "")
        _, idle, lossy = start(config(zero=TRAFFIC, own={"share_memory": False}))
        assert not idle and "int8" in lossy and "int4" in lossy
        for make, cause in (
            (torch.optim.Adagrad, "Adagrad keeps its own state"),
            (lambda params: torch.optim.Adam(params, amsgrad=True), "Adam keeps its own state"),
            (torch.optim.SGD, "SGD has no moments"),
        ):
            model = mlp()
            with pytest.raises(ValueError, match=f"optimizer_state' asks for .* {cause}"):
                shardline.shard(model, make(model.parameters()), config={"shardline": EIGHT})
            assert all(type(param) is torch.nn.Parameter for param in model.parameters())
