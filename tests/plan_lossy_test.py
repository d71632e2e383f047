"""The prices of optimizers and lossy options, and who names those when they would help."""

import functools
import json
import re
from unittest import mock

import pytest
import torch
import transformers
from parity import mlp
from ranks import on_ranks

import shardline
from shardline._cli import plan_run
from shardline._cli.main import main
from shardline._deepspeed.engine import session_of
from shardline.utils import logger

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}
INT8, INT4 = 68 / 64, 36 / 64
STATE, MASTERS = "shardline.optimizer_state", "bf16.bf16_master_weights_and_grads"
WEIGHTS, GRADIENTS = (f"zero_optimization.zero_quantized_{k}" for k in ("weights", "gradients"))
TRAFFIC = "--quantized-weights --quantized-gradients"


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """It traces the model once for each set-up, and returns JSON unless it is asked for text."""
    monkeypatch.setattr(plan_run, "trace_model", functools.cache(plan_run.trace_model))

    def plan(arguments, hardware=None, model=LLAMA, text=False):
        (tmp_path / "config.json").write_text(json.dumps(model))
        (tmp_path / "hardware").write_text(json.dumps({"base": "a100"} | (hardware or {})))
        given = f"--sequence-length 16 --hardware {tmp_path}/hardware {arguments}"
        code = main(["plan", str(tmp_path), *given.split(), *["--json"] * (not text)])
        output = capsys.readouterr()
        assert code < 2, output.err
        return output.out if text else json.loads(output.out)

    return plan


def test_the_state_of_each_optimizer(plan):
    def per_parameter(flags):
        result = plan(f"--world-size 2 --stage 3 {flags}")
        memory = result["memory"]["device"]
        held = memory["optimizer state"], memory["gradient shards"]
        return pytest.approx([2 * count / result["parameters"] for count in held], rel=2e-3)

    assert per_parameter("") == [12, 4]
    assert per_parameter("--optimizer-state 8-bit") == [4 + 2 * INT8, 4]
    assert per_parameter("--no-master-weights") == [8, 4]
    smallest = "--no-master-weights --optimizer-state 8bit"
    assert per_parameter(smallest) == [2 * INT8, 2]
    assert per_parameter(f"{smallest} --accumulation-steps 2") == [2 * INT8, 4]
    assert per_parameter("--optimizer lion") == [8, 4]
    assert per_parameter("--optimizer Lion --optimizer-state 8bit") == [4 + INT8, 4]

    def own_state(flags, ranks):
        result = plan(f"--world-size {ranks} --stage 3 --dtype fp32 {flags}")
        return pytest.approx(result["memory"]["device"]["optimizer state"], rel=0.01)

    config = transformers.AutoConfig.for_model(**LLAMA | {"num_hidden_layers": 2})
    with torch.device("meta"):
        named = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    factors = sum(sum(param.shape) for param in named.values())
    assert own_state("--optimizer adafactor", 2) == 4 * factors
    for_muon = [p.numel() for name, p in named.items() if name.endswith("proj.weight")]
    everything = sum(param.numel() for param in named.values())
    assert own_state("--optimizer muon", 1) == 8 * everything - 4 * sum(for_muon)
    sharded = 8 * (everything - sum(for_muon)) / 64
    assert own_state("--optimizer muon", 64) == 4 * max(for_muon) + sharded  # Matrices stay whole.


def test_the_bytes_on_the_disk(plan):
    common = "--world-size 1 --device-memory 150MiB --host-memory 150MiB --nvme-path /nvme"
    exact, small = (plan(f"{common} {flags}") for flags in ("", "--optimizer-state 8bit"))
    assert exact["config"]["zero_optimization"]["offload_optimizer"]["device"] == "nvme"
    assert small["config"]["shardline"]["optimizer_state"] == "8bit"
    saved = exact["traffic"]["disk"] - small["traffic"]["disk"]
    assert saved >= 2 * (8 - 2 * INT8) * len(small["plan"]["offloaded_state"]) > 0
    assert small["step_seconds"] < 0.7 * exact["step_seconds"]


def test_quantised_traffic_on_each_kind_of_link(plan):
    common = "--stage 3 --disabled-passes keep"

    def compare(flags, per_host, **more):
        hardware = {"ranks_per_host": per_host, "network_rate": 1e8, **more}
        return [plan(f"{common} {flags} {lossy}", hardware) for lossy in ("", TRAFFIC)]

    exact, coded = compare("--world-size 4", 1)
    count = exact["parameters"]
    ratio = coded["traffic"]["gathered"] / exact["traffic"]["gathered"]
    assert ratio == pytest.approx(INT8 / 2, rel=1e-3)
    assert coded["traffic"]["reduced"] == pytest.approx(INT4 * count * 3 / 4, rel=1e-3)
    for result in (exact, coded):
        sent = sum(result["traffic"].values())
        assert result["step_seconds"] == pytest.approx(sent / 1e8, rel=0.02)
    assert coded["config"]["zero_optimization"] == {
        "stage": 3,
        "zero_quantized_weights": True,
        "zero_quantized_gradients": True,
    }

    # Exact rows within a host, and then one copy of the other host's half leaves each.
    for on_host in (False, True):
        flags = "--world-size 4 --stage 2 --dtype bf16"
        exact, coded = compare(flags, 2, on_host=on_host)
        assert coded["traffic"]["reduced"] == pytest.approx((2 / 2 + INT4 / 4) * count, rel=1e-3)
        assert coded["without_effect"] == ["--quantized-weights"]
        assert "zero_quantized_weights" not in coded["config"]["zero_optimization"]
        published = 2 * count * (1 if on_host else 3 / 2)
        assert coded["bytes_between_hosts"] == pytest.approx(published + INT4 * count, rel=1e-3)
        assert coded["step_seconds"] == pytest.approx(coded["bytes_between_hosts"] / 2e8, rel=0.05)

    _, coded = compare("--world-size 4 --shard-size 2", 2)
    assert coded["bytes_between_hosts"] == pytest.approx((INT4 + INT8) * count, rel=1e-3)

    # Where the link is as fast as the memory, the coding takes more than it saves.
    fast = {"link_rate": 1e12, "memory_rate": 1e11}
    exact, coded = (plan(f"{common} --world-size 4 {f}", fast) for f in ("", "--quantized-weights"))
    assert coded["step_seconds"] > exact["step_seconds"]


def test_it_names_what_would_help_and_turns_nothing_on(plan):
    def offers(result):
        assert result["lossy"] == [] and not re.search("8bit|quant|master", str(result["config"]))
        return {tuple(offer["keys"]): offer for offer in result["lossy_offers"]}

    roomy = plan("--world-size 1")
    assert (roomy["limit"], offers(roomy)) == (None, {})

    tight = "--world-size 2 --stage 3 --device-memory 190MiB"
    result = plan(tight)
    found = offers(result)
    assert (result["fits"], result["limit"]) == (False, "memory")
    assert (found[MASTERS,]["fits"], found[STATE,]["fits"]) == (False, True)
    assert max(map(len, found)) > 1
    for offer in found.values():
        again = plan(f"{tight} {' '.join(offer['flags'])}")
        assert (again["fits"], again["step_seconds"]) == (offer["fits"], offer["step_seconds"])
    text = plan(tight, text=True)
    assert "Memory is the limit" in text and "They are lossy" in text and STATE in text
    assert STATE not in str(plan(f"{tight} --optimizer muon")["lossy_offers"])

    slow = {"ranks_per_host": 1, "network_rate": 1e8}
    result = plan("--world-size 2 --stage 3", slow)
    assert (result["limit"], list(offers(result))) == (
        "link",
        [(WEIGHTS,), (GRADIENTS,), (WEIGHTS, GRADIENTS)],
    )
    assert offers(result)[WEIGHTS, GRADIENTS]["step_seconds"] < result["step_seconds"] / 2
    assert "The link is the limit" in plan("--world-size 2 --stage 3", slow, text=True)


def test_it_names_options_that_help_only_together(plan):
    slow = {"ranks_per_host": 1, "network_rate": 1e8}
    common = "--world-size 2 --device-memory 140MiB"
    result = plan(common, slow)
    assert (result["offloads"], result["limit"]) == (True, "link")
    on_device = [offer["keys"] for offer in result["lossy_offers"] if not offer["offloads"]]
    assert on_device[0] == [STATE, MASTERS]

    result = plan(f"{common} --stage 3", slow)
    first, *_, last = (offer for offer in result["lossy_offers"] if offer["fits"])
    assert first["keys"] == [STATE, MASTERS] and GRADIENTS in last["keys"]
    assert last["step_seconds"] < 0.9 * first["step_seconds"]
    text = plan(f"{common} --stage 3", slow, text=True)
    assert "would fit with the lossy --optimizer-state 8bit --no-master-weights." in text


def test_it_advises_only_what_is_left_to_try(plan):
    def advice(flags):
        text = plan(f"--world-size 2 --device-memory 1MiB {flags}", text=True)
        return re.search(r"It does not fit\. Try (.*)\.", text)[1].split(", or ")

    assert advice("") == ["--activation-checkpointing", "more ranks", "--nvme-path"]
    assert advice("--nvme-path x") == ["--activation-checkpointing", "more ranks"]
    assert advice("--stage 3")[2].startswith("--stage auto")


def test_a_config_stands_for_the_flags(plan, tmp_path):
    flags = f"--optimizer lion --optimizer-state 8bit --no-master-weights {TRAFFIC} --stage 3"
    expected = plan(f"--world-size 2 {flags} --accumulation-steps 3")
    (tmp_path / "ds.json").write_text(json.dumps(expected["config"]))
    common = f"--world-size 2 --config {tmp_path}/ds.json"
    assert plan(common) == expected
    other = plan(f"{common} --optimizer-state 32bit --global-batch-size 4")
    assert (other["accumulation_steps"], other["lossy"]) == (2, expected["lossy"][1:])

    (tmp_path / "ds.json").write_text(
        '\ufeff{"bf16": {"enabled": "auto"}, "train_batch_size": "auto", // For a Trainer.\r\n'
        '"zero_optimization": {"stage": 2, "overlap_comm": true,'
        '"zero_quantized_gradients": "true", "offload_optimizer": {"device": "cpu"},}}'
    )
    text = plan(common, text=True)
    assert "at stage 2" in text and "Lossy options: reductions in int4." in text
    assert "Not priced, of the config: zero_optimization.offload_optimizer.device." in text

    own = {"gradient_clipping": 0, "optimizer": {"type": "Lion", "params": {"lr": 0.5}}}
    (tmp_path / "ds.json").write_text(json.dumps(expected["config"] | own))
    text = plan(common, text=True)
    assert "keys of your config: optimizer.params.lr, gradient_clipping." in text


@pytest.mark.cpu_only
def test_the_engine_names_them_with_true_figures():
    def start(budget=None, masters=False, **own):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "optimizer": {"type": "AdamW"},
            "bf16": {"enabled": True, "bf16_master_weights_and_grads": masters},
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
            },
            "shardline": {"share_memory": False, "memory_budget": {"host": budget}, **own},
        }
        return shardline.initialize(model=mlp(13, 301, 303, 3), config=config)[0]

    def refusal(**settings):
        with pytest.raises(ValueError, match="can be met is") as caught:
            start(1, **settings)
        text = str(caught.value)
        return [int(count) for count in re.findall(r"(\d+) bytes(?:\. That| with)", text)], text

    def train(engine, steps):
        for _ in range(steps):
            engine.backward(engine(torch.ones(2, 13, dtype=torch.bfloat16)).sum())
            engine.step()
        return engine.memory_report()

    @on_ranks(2, stress=False)
    def _(rank):
        (least, eight, no_masters, both), text = refusal()
        assert re.search(f"lossy .*{STATE}.*{MASTERS}", text) and both < eight < no_masters < least
        assert refusal(optimizer_state="8bit")[0] == [eight, both]
        assert refusal(masters=True)[0] == [no_masters, both]
        counts, text = refusal(masters=True, optimizer_state="8bit")
        assert counts == [both] and "lossy" not in text
        train(start(both, masters=True, optimizer_state="8bit"), 1)

        exact, small = train(start(), 1), train(start(optimizer_state="8bit"), 1)
        assert list(exact["lossy_savings"]) == [STATE, MASTERS, WEIGHTS, GRADIENTS]
        assert STATE not in small["lossy_savings"]
        state = [report["memory"]["device"]["optimizer state"] for report in (exact, small)]
        assert exact["lossy_savings"][STATE] == {"device": state[0] - state[1]}

        with mock.patch.object(logger, "warning") as warning:
            train(start(least), 3)  # It has no room for activations.
        texts = [call.args[0] % call.args[1:] for call in warning.call_args_list]
        assert any(re.search(f"cannot be met.*lossy.*{STATE}", t) for t in texts) == (rank == 0)

        for rate, is_limit in ((1e3, True), (1e18, False)):
            engine = start("1GiB")
            runtime = session_of(engine).runtime
            native = mock.Mock(wraps=runtime.native)
            native.report = lambda real=runtime.native, rate=rate: (
                real.report() | {"machine": {"link_rate": rate}}
            )
            with mock.patch.object(logger, "info") as info:
                for _ in range(3):
                    engine.backward(engine(torch.ones(2, 13, dtype=torch.bfloat16)).sum())
                    with mock.patch.object(runtime, "native", native):
                        engine.step()
            texts = [call.args[0] % call.args[1:] for call in info.call_args_list]
            said = [t for t in texts if re.search(f"link is the limit.*lossy.*{GRADIENTS}", t)]
            assert len(said) == (is_limit and rank == 0)
