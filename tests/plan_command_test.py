"""`shardline plan`."""

import http.server
import json
import math
import re
import threading
import xml.etree.ElementTree as ET

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh

import shardline
from shardline._cli.hardware import PRESETS, Spread
from shardline._cli.main import main
from shardline._cli.mesh_shape import MeshShape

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
SMALL = "--world-size 2 --sequence-length 8 --hardware h100"
LLAMA_7B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
LLAMA = LLAMA_70B | {
    "vocab_size": 512,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(model, arguments):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = str(tmp_path / "config.json")
        code = main(["plan", model, *arguments.split()])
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


def test_a_group_gets_its_share_of_the_network():
    h100, card = PRESETS["h100"], 0.75 * 50e9
    rates = [h100.link(Spread(*group))["rate"] for group in ((8, 1), (64, 8), (8, 8), (16, 8))]
    assert rates == pytest.approx([0.75 * 450e9, 8 * card, card, 2 * card])


@pytest.mark.parametrize(
    ("mesh", "names", "spread"),
    [
        ("dp_shard=4,tp=8", ["tp"], (8, 1)),
        ("dp_shard=4,tp=8", ["dp_shard"], (4, 4)),
        (" tp = 8, dp = 4,", ["tp"], (8, 4)),
        ("dp_replicate=8,dp_shard=3", ["dp_shard"], (3, 2)),
        ("dp_shard=4,cp=2,tp=2", ["dp_shard", "cp"], (8, 2)),
    ],
)
def test_a_meshs_order_decides_which_groups_leave_a_host(mesh, names, spread):
    assert MeshShape.parse(mesh).spread(names, 8) == Spread(*spread)


def test_the_bytes_between_two_hosts_of_cpus(plan, tmp_path):
    profile = {"base": "a100", "on_host": True, "ranks_per_host": 2, "network_rate": 1e8}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    common = (
        f"--world-size 4 --sequence-length 64 --hardware {tmp_path}/profile.json --stage 3 "
        "--accumulation-steps 4 --disabled-passes keep,defer --json"
    )
    flags = ("", "--hpz-partition-size 2", "--shard-size 2")
    flat, hpz, hybrid = (plan(LLAMA, f"{common} {flag}")[1] for flag in flags)
    model, root = 4 * flat["parameters"], 4 * 2 * 512 * 1024
    # A gather brings each host half of the weights. In a round each rank sends half of a gradient.
    expected = [root + 8 * (model - root) + 8 * model, model + 8 * model, 2 * model]
    for result, count in zip((flat, hpz, hybrid), expected, strict=True):
        assert result["bytes_between_hosts"] == pytest.approx(count, rel=1e-3)
        assert result["step_seconds"] == pytest.approx(count / 2 / 1e8, rel=0.05)
    assert hybrid["traffic"]["gathered"] < model / 100  # It has the shared path.
    assert [r["config"]["shardline"]["shard_size"] for r in (flat, hpz, hybrid)] == [4, 4, 2]
    assert hpz["config"]["zero_optimization"] == {"stage": 3, "zero_hpz_partition_size": 2}
    state = [r["memory"]["device"]["optimizer state"] for r in (flat, hpz, hybrid)]
    assert state == pytest.approx([model / 2, model / 2, model], rel=0.01)


def test_the_config_and_code_for_a_mesh_give_the_engine_that_was_priced(plan, tmp_path):
    profile = {"base": "a100", "on_host": True, "ranks_per_host": 1}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    common = (
        f"--sequence-length 8 --stage 3 --hardware {tmp_path}/profile.json --json "
        "--disabled-passes keep"
    )
    meshes = ("dp_shard=2,dp_replicate=2", "dp=4 --hpz-partition-size 2")
    model = GPT2 | {"n_layer": 1, "n_embd": 192}
    results = [plan(model, f"{common} --mesh {mesh}")[1] for mesh in meshes]

    @on_ranks(4, stress=False)
    def _(rank):
        for result in results:
            config = result["config"]
            config["shardline"]["transport"] = "gloo"
            settings = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
            names = {
                "model": transformers.AutoModelForCausalLM.from_config(settings),
                "config": config,
                "shardline": shardline,
                "init_device_mesh": init_device_mesh,
            }
            *lines, call = result["code"] or ["shardline.initialize(model=model, config=config)"]
            exec("\n".join([*lines, f"engine, *_ = {call}"]), names)
            engine = names["engine"]
            for tokens in torch.randint(501, (2, 1, 8)):
                engine.backward(engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
            report = engine.memory_report()
            assert report["prediction"]["traffic"] == result["traffic"]
            for kind in ("weight shards", "gradient shards", "optimizer state"):
                assert report["memory"]["device"][kind] == result["memory"]["device"][kind]


def test_tensor_and_context_ranks_divide_the_work_and_exchange_activations(plan):
    common = "--sequence-length 4096 --hardware h100 --stage 3 --accumulation-steps 3 --json"
    _, alone = plan(LLAMA, f"{common} --world-size 2 --activation-checkpointing")
    mesh = "--mesh dp_replicate=2,dp_shard=1,cp=2,tp=4"
    _, split = plan(LLAMA, f"{common} {mesh} --activation-checkpointing")
    hidden, keys_and_values = 2 * 2048 * 1024, 2 * 4096 * 2 * 128
    # In each of 3 passes and 4 layers: forward, once more, and backward.
    assert split["traffic"]["tp"] == 3 * 4 * (4 + 4 + 4) * hidden * 3 // 4
    assert split["traffic"]["cp"] == 3 * 4 * (1 + 1 + 2) * keys_and_values // 2
    assert split["compute_seconds"] == pytest.approx(alone["compute_seconds"] / 8)
    sent = split["traffic"]["tp"] + split["traffic"]["cp"]
    latencies = 3 * 4 * (12 * 6e-6 + 4 * 2e-6)
    assert split["waiting_seconds"] == pytest.approx(sent / (0.75 * 450e9) + latencies)
    assert split["global_batch_size"] == alone["global_batch_size"] == 6
    # Only the replicas leave a host. Each of 16 ranks sends an fp32 shard, an eighth of the model.
    assert split["bytes_between_hosts"] == pytest.approx(8 * split["parameters"], rel=0.01)
    before, after = (result["memory"]["device"] for result in (alone, split))
    assert after["optimizer state"] == pytest.approx(before["optimizer state"] / 4, rel=0.01)
    assert after["activations"] == pytest.approx(before["activations"] / 8, rel=0.05)
    assert split["code"][0] == (
        'mesh = init_device_mesh("cuda", (2, 1, 2, 4), '
        'mesh_dim_names=("dp_replicate", "dp_shard", "cp", "tp"))'
    )


def test_a_pipeline_has_a_bubble_and_its_first_stage_holds_most(plan):
    common = "--sequence-length 4096 --hardware h100 --accumulation-steps 8 --json"
    _, alone = plan(LLAMA, f"{common} --world-size 1")
    _, piped = plan(LLAMA, f"{common} --mesh pp=4")
    assert piped["stage"] < 3 and "optimizer" not in piped["config"]
    # The last stage is the slowest, by its head. The bubble is one micro-batch of the other three.
    assert 1 < 4 * piped["compute_seconds"] / alone["compute_seconds"] < 1.15
    others = alone["compute_seconds"] - piped["compute_seconds"] + 5 * piped["waiting_seconds"]
    assert piped["bubble_seconds"] == pytest.approx(others / 8)
    # Six messages cross three borders for each micro-batch, and four ranks share them.
    assert piped["traffic"]["pp"] == 8 * 6 * (2 * 4096 * 1024) // 4
    before, after = (result["memory"]["device"] for result in (alone, piped))
    layer, embedding = (alone["parameters"] - 2 * 512 * 1024) / 4, 512 * 1024
    assert after["whole weights"] == pytest.approx(2 * (layer + embedding), rel=1e-3)
    # One layer for each of four micro-batches.
    assert after["activations"] == pytest.approx(before["activations"], rel=0.1)


def test_experts_are_divided_and_their_tokens_travel(plan):
    model = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    common = "--sequence-length 1024 --hardware h100 --stage 3 --json --disabled-passes keep"
    _, flat = plan(model, f"{common} --world-size 8")
    _, split = plan(model, f"{common} --mesh dp_shard=2,ep=4")
    experts = 4 * 8 * 3 * 1024 * 2048
    assert flat["compute_seconds"] > 6 * 1024 * experts / 4 / (0.65 * 989e12)
    assert split["traffic"]["ep"] == 4 * 4 * (2 * 1024 * 1024 * 2) * 3 // 4
    # A rank reduces a quarter of the experts with one other rank, in bf16.
    dense = 2 * (flat["parameters"] - experts) * 7 / 8
    assert split["traffic"]["reduced"] == pytest.approx(dense + 2 * experts / 4 / 2, rel=1e-3)
    state = [result["memory"]["device"]["optimizer state"] for result in (flat, split)]
    assert state[0] == state[1]


def test_the_recommendation_follows_the_network_and_the_memory(plan, tmp_path):
    (tmp_path / "slow.json").write_text('{"base": "h100", "network_rate": 1e9}')
    common = f"--sequence-length 2048 --hardware {tmp_path}/slow.json --json"
    model = LLAMA | {"num_hidden_layers": 3}
    _, best = plan(model, f"{common} --world-size 16 --mesh auto --global-batch-size 64")
    rows = best["meshes"]
    assert rows[0]["mesh"] == best["mesh"] and len(rows) == 6
    assert best["mesh"] == {"dp_replicate": 2, "dp_shard": 8}
    assert best["step_seconds"] <= 1.02**2 * min(row["step_seconds"] for row in rows)
    for row in rows:
        samples = math.prod(size for name, size in row["mesh"].items() if name.startswith("dp"))
        assert samples * row["accumulation_steps"] == 64
    sizes = ",".join(f"{name}={size}" for name, size in best["mesh"].items())
    hpz = f"--hpz-partition-size {best['hpz_partition_size']}"
    _, again = plan(model, f"{common} --mesh {sizes} {hpz} --global-batch-size 64")
    assert again == best | {"meshes": []}

    # One sample's activations fill more than four cards, and four is the most for tp.
    long = "--sequence-length 8192 --hardware h100 --world-size 8 --mesh auto"
    code, text = plan(model, f"{long} --device-memory 450MiB --stage 3")
    assert code == 0 and re.search(r"Recommended mesh: \S*cp=2,tp=4", text), text
    assert "does not fit" in text and "mesh=mesh)" in text


def test_less_memory_means_offload_and_then_a_refusal(plan):
    common = "--world-size 1 --sequence-length 512 --hardware a100 --device-memory 8GiB"
    _, result = plan(LLAMA_7B, f"{common} --json")
    assert result["config"]["zero_optimization"]["offload_optimizer"] == {"device": "cpu"}
    code, text = plan(LLAMA_7B, f"{common} --host-memory 2GiB")
    assert code == 1 and "It does not fit" in text
    code, text = plan(LLAMA_7B, f"{common} --host-memory 2GiB --nvme-path /nvme")
    assert code == 0 and '"nvme_path": "/nvme"' in text and text.startswith("Prediction")


@pytest.mark.parametrize(
    ("flags", "lora"),
    [
        ("", None),
        ("--lora-rank 4", {"r": 4}),
        (
            "--lora-rank 16 --lora-target-modules c_fc,attn.c_proj --lora-modules-to-save ln_f "
            # In 16 bits, deferring two passes saves no bytes, so the measured latency would decide.
            "--dtype bf16 --disabled-passes defer",
            {"r": 16, "target_modules": ["c_fc", "attn.c_proj"], "modules_to_save": ["ln_f"]},
        ),
    ],
    ids=["full", "lora", "lora-bf16"],
)
def test_its_config_trains_in_the_memory_that_it_predicts(plan, tmp_path, flags, lora):
    profile = {"base": "a100", "on_host": True, "ranks_per_host": 1, "network_rate": 1e8}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    shape = "--sequence-length 256 --micro-batch-size 4 --accumulation-steps 2"
    model = GPT2 | {"attn_pdrop": 0}
    _, result = plan(
        model, f"--world-size 2 {shape} --stage 3 --hardware {tmp_path}/profile.json --json {flags}"
    )

    @on_ranks(2, stress=False)
    def _(rank):
        config = result["config"]
        config["shardline"]["transport"] = "gloo"
        settings = transformers.AutoConfig.from_pretrained(tmp_path, use_cache=False)
        built = transformers.AutoModelForCausalLM.from_config(settings)
        if lora:
            built = peft.get_peft_model(built, peft.LoraConfig(**lora))
            counts = result["trainable_parameters"], result["parameters"]
            assert built.get_nb_trainable_parameters() == counts
        engine = shardline.initialize(model=built, config=config)[0]
        for tokens in torch.randint(501, (6, 4, 256)):
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
        report = engine.memory_report()
        activations = report["prediction"]["memory"]["device"]["activations"]
        predicted = result["memory"]["device"]
        assert predicted["activations"] == pytest.approx(activations, rel=0.1)
        engines = report["prediction"]["memory"]["device"]
        assert predicted | {"activations": activations} == engines
        assert sum(predicted.values()) == pytest.approx(
            report["peak"]["device"] + activations, rel=0.1
        )


@pytest.mark.parametrize(
    ("targets", "modules", "count"),
    [
        ("all-linear", "c_attn, c_fc, c_proj", 4 * (4 + 2 + 5 + 5) * 128),
        (r".*\.\d{1,2}\.mlp\.c_fc", "c_fc", 4 * 5 * 128),
        ("c_attn,q_proj", "c_attn", 4 * 4 * 128),
    ],
)
def test_lora_targets_mean_what_they_mean_to_peft(plan, targets, modules, count):
    _, text = plan(GPT2, f"{SMALL} --lora-rank 2 --lora-target-modules {targets}")
    assert f"With LoRA on {modules}, {2 * count:,} of them train." in text


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine. Returns the requests that it gets."""
    body, requests = json.dumps(GPT2).encode(), []
    errors = {"gated": "GatedRepo", "adapter": "EntryNotFound", "absent": "RepoNotFound"}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            _, _, name, _, revision, *_ = self.path.split("/")
            error = errors.get(name, "" if revision == "main" else "RevisionNotFound")
            self.send_response(404 if error else 200)
            self.send_header(*(("X-Error-Code", error) if error else ("ETag", '"0123"')))
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield requests
        server.shutdown()
        thread.join()


def test_a_hub_name_takes_only_the_config_and_then_works_offline(plan, hub, monkeypatch):
    expected = plan(GPT2, f"{SMALL} --json")
    assert plan("some/gpt", f"{SMALL} --json") == expected
    assert set(hub) == {"/some/gpt/resolve/main/config.json"}
    for typed, message in {
        "some/gated": "it is gated",
        "some/adapter": "give its base model",
        "some/absent": "no such model",
        "some/gpt --revision old": "no revision 'old'",
    }.items():
        name, _, flags = typed.partition(" ")
        code, text = plan(name, f"{SMALL} {flags}")
        assert code == 2 and message in text and text.count("\n") == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.clear()
    assert plan("some/gpt", f"{SMALL} --json") == expected
    assert "the cache lacks the model" in plan("some/other", SMALL)[1]
    assert hub == []


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (GPT2, "--hardware v100", "is no file, and not cpu"),
        (GPT2, "--hardware PROFILE", "unknown key 'flop'"),
        (GPT2, "--hardware cpu --host-memory 1GB --device-memory 1GB", "one memory"),
        (GPT2, "--hardware h100 --stage 3 --nvme-path x", "needs --stage auto"),
        (GPT2 | {"n_positions": 4}, "--hardware h100", "only 4 positions"),
        (GPT2, "--hardware h100 --lora-target-modules c_fc", "need --lora-rank"),
        (GPT2, "--hardware h100 --lora-rank 2 --lora-target-modules q_proj", "not found"),
        (GPT2, "--hardware h100 --revision main", "is on the disk"),
        ("runs/config.json", "--hardware h100", "does not exist"),
        ("./gpt", "--hardware h100", "does not exist"),
        ({"model_type": "nothing"}, "--hardware h100", "cannot trace the model"),
        (GPT2, "--hardware h100 --mesh dp_shard=2,tp=2", "has 4 ranks, but --world-size is 2"),
        (GPT2, "--hardware h100 --mesh data=2", "has the dimension 'data'"),
        (GPT2, "--hardware h100 --mesh tp=0", "positive whole number for tp"),
        (GPT2, "--hardware h100 --mesh dp=2,dp_shard=1", "dp_shard twice"),
        (GPT2, "--hardware h100 --mesh tp=2 --shard-size 1", "--mesh or --shard-size"),
        (GPT2, "--hardware h100 --shard-size 3", "does not divide the 2 ranks"),
        (GPT2, "--hardware h100 --shard-size 1 --hpz-partition-size 2", "no replicas"),
        (GPT2, "--hardware h100 --hpz-partition-size 2 --stage 2", "need stage 3"),
        (GPT2, "--hardware h100 --global-batch-size 3", "takes 2 samples"),
        (GPT2, "--hardware h100 --optimizer muon --optimizer-state 8", "cannot be 8bit"),
        (GPT2, "--hardware h100 --dtype fp16 --no-master-weights", "needs --dtype bf16"),
        (GPT2, "--hardware h100 --optimizer Muon --mesh tp=2", "needs whole tensors"),
        (GPT2, "--hardware h100 --config PROFILE", "unknown config key 'base'"),
        (GPT2, "--hardware h100 --config PROFILE.json", "profile.json"),
        (GPT2, "--hardware h100 --mesh ep=2", "has no experts"),
        (GPT2 | {"n_head": 1}, "--hardware h100 --mesh tp=2", "the 1 attention heads"),
        (GPT2, "--hardware h100 --mesh pp=2", "at least 2 accumulation steps"),
        (GPT2, "--hardware h100 --mesh pp=2 --stage 3", "needs stage 1 or 2"),
    ],
)
def test_bad_input_gets_one_line(plan, tmp_path, model, arguments, message):
    (tmp_path / "profile").write_text('{"base": "h100", "flop": 1}')
    arguments = arguments.replace("PROFILE", str(tmp_path / "profile"))
    code, text = plan(model, f"--world-size 2 --sequence-length 8 {arguments}")
    assert code == 2 and message in text and text.count("\n") == 1
