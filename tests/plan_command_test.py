"""`shardline plan`."""

import json
import xml.etree.ElementTree as ET

import pytest
import torch
import transformers
from ranks import on_ranks

import shardline
from shardline._cli.hardware import PRESETS
from shardline._cli.main import main

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 501, "n_embd": 128, "n_layer": 4, "n_head": 4}
LLAMA_7B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(model, arguments):
        (tmp_path / "config.json").write_text(json.dumps(model))
        code = main(["plan", str(tmp_path / "config.json"), *arguments.split()])
        output = capsys.readouterr()
        return code, json.loads(output.out) if "--json" in arguments else output.out + output.err

    return plan


def test_llama_70b_on_1024_gpus(plan, tmp_path):
    code, result = plan(
        LLAMA_70B,
        "--world-size 1024 --sequence-length 8192 --hardware h100 --activation-checkpointing "
        f"--json --picture {tmp_path}/plan.svg --trace {tmp_path}/trace.json",
    )
    assert (code, result["prediction"], result["stage"]) == (0, True, 3)
    assert result["parameters"] == 70_553_706_496
    memory = result["memory"]["device"]
    assert memory["optimizer state"] == pytest.approx(12 * result["parameters"] / 1024, rel=0.01)
    assert sum(memory.values()) <= result["limits"]["device"]
    assert result["traffic"]["reduced"] == pytest.approx(2 * result["parameters"], rel=0.01)
    # With recomputation, 8 operations for each parameter and token at the profile's rate.
    least = 8 * (result["parameters"] - 2 * 128256 * 8192) * 8192 / (0.65 * 989e12)
    assert 0.85 * least < result["compute_seconds"] < 1.5 * least
    assert result["compute_seconds"] < result["step_seconds"]

    texts = [node.text for node in ET.parse(tmp_path / "plan.svg").iter() if node.text]
    assert texts[0].startswith("Prediction") and {"activations", "gather"} <= set(texts)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    end = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
    assert end == pytest.approx(1e6 * result["step_seconds"])


def test_a_rings_latency_grows_with_its_ranks():
    latencies = [PRESETS["h100"].machine(ranks)["link_latency_seconds"] for ranks in (2, 8, 1024)]
    assert latencies == pytest.approx([2e-6, 14e-6, 896 * 2e-6 + 127 * 4e-6])


def test_less_memory_means_offload_and_then_a_refusal(plan):
    common = "--world-size 1 --sequence-length 512 --hardware a100 --device-memory 8GiB"
    _, result = plan(LLAMA_7B, f"{common} --json")
    assert result["config"]["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    code, text = plan(LLAMA_7B, f"{common} --host-memory 2GiB")
    assert code == 1 and "It does not fit" in text
    code, text = plan(LLAMA_7B, f"{common} --host-memory 2GiB --nvme-path /nvme")
    assert code == 0 and '"nvme_path": "/nvme"' in text and text.startswith("Prediction")


def test_its_config_trains_in_the_memory_that_it_predicts(plan, tmp_path):
    profile = {"base": "a100", "on_host": True, "ranks_per_host": 1, "network_rate": 1e8}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    shape = "--sequence-length 256 --micro-batch-size 4 --accumulation-steps 2"
    model = GPT2 | {"attn_pdrop": 0}
    _, result = plan(
        model, f"--world-size 2 {shape} --stage 3 --hardware {tmp_path}/profile.json --json"
    )

    @on_ranks(2, stress=False)
    def _(rank):
        config = result["config"]
        config["shardline"]["transport"] = "gloo"
        settings = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
        built = transformers.AutoModelForCausalLM.from_config(settings)
        engine = shardline.initialize(model=built, config=config)[0]
        for tokens in torch.randint(501, (6, 4, 256)):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
        report = engine.memory_report()
        activations = report["prediction"]["memory"]["device"]["activations"]
        predicted = result["memory"]["device"]
        assert predicted["activations"] == pytest.approx(activations, rel=0.1)
        assert sum(predicted.values()) == pytest.approx(
            report["peak"]["device"] + activations, rel=0.1
        )


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (GPT2, "--hardware v100", "is no file, and not cpu"),
        (GPT2, "--hardware PROFILE", "unknown key 'flop'"),
        (GPT2, "--hardware cpu --host-memory 1GB --device-memory 1GB", "one memory"),
        (GPT2, "--hardware h100 --stage 3 --nvme-path x", "needs --stage auto"),
        (GPT2 | {"n_positions": 4}, "--hardware h100", "only 4 positions"),
        ({"model_type": "nothing"}, "--hardware h100", "cannot trace the model"),
    ],
)
def test_bad_input_gets_one_line(plan, tmp_path, model, arguments, message):
    (tmp_path / "profile").write_text('{"base": "h100", "flop": 1}')
    arguments = arguments.replace("PROFILE", str(tmp_path / "profile"))
    code, text = plan(model, f"--world-size 2 --sequence-length 8 {arguments}")
    assert code == 2 and message in text and text.count("\n") == 1
