"""Configs as people write them."""

import json

import pytest
import torch.distributed as dist
from parity import mlp, regression

import shardline
from shardline._config.file import loads

# In the style of files in the wild: old names, computed sizes, sections that are off.
WILD = """\ufeff{
  // A comment, with a "quote" and a {brace.
  "train_batch_size": 4, "train_micro_batch_size_per_gpu": "auto", /* another */
  "gradient_accumulation_steps": 2.0,
  "optimizer": {"type": "ADAMW", "params": {"lr": 1e-2, "betas": [0.8, 0.99,], "eps": "auto",},},
  "scheduler": {"type": "warmuplr", "params": {"warmup_min_lr": 1e-3, "warmup_num_steps": 2}},
  "bfloat16": {"enabled": true}, "fp16": {"enabled": "auto", "loss_scale": 0},
  "zero_optimization": {
    "stage": 3, "reduce_bucket_size": 5e8, "prefetch_bucket_size": 15099494.4,
    "param_persistence_threshold": 0, "cpu_offload": false, "zero_quantized_weights": false,
    "offload_param": {"device": "None", "nvme_path": "//no//comment"}, "overlap_comm": true,
    "stage3_gather_fp16_weights_on_model_save": true,
  },
  "flops_profiler": {"enabled": false, "detailed": true}, "amp": {"enabled": "auto"},
  "_comment": "a note",
  "wall_clock_breakdown": false,
}
"""


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    monkeypatch.setattr(shardline.utils.logger, "propagate", True)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_from_the_wild_trains(tmp_path, encoding, caplog):
    (tmp_path / "c.json").write_bytes(WILD.replace("\n", "\r\n").encode(encoding))
    engine = shardline.initialize(model=mlp(), config=str(tmp_path / "c.json"))[0]
    losses = []
    for _ in range(12):
        losses.append(engine.backward(regression(engine, 0)).item())
        engine.step()
    assert losses[-1] < 0.8 * losses[0]
    assert engine.get_batch_info() == (4, 2, 2)
    assert (engine.get_lr(), engine.get_mom()) == ([pytest.approx(1e-2)], [(0.8, 0.99)])
    assert (engine.bfloat16_enabled(), engine.fp16_enabled()) == (True, False)
    assert caplog.text.count("'zero_optimization.overlap_comm' has no effect: Shardline") == 1
    assert "defaults: train_micro_batch_size_per_gpu, optimizer.params.eps, fp16.en" in caplog.text
    settings, memory = caplog.messages[-2:]
    assert "zero_optimization.stage3_prefetch_bucket_size=15099494," in settings
    assert "overlap_comm" not in settings
    assert memory.startswith("1,710 parameters, of which 1,710 train with AdamW, on 1 rank(s)")


def test_json_keeps_its_values_and_types():
    text = """{"a": [1.0, 1e3, -0.0, 7, 1e999, NaN, -Infinity , 12345678901234567890], "b": 2.0
    , "c": [true,null,false], "d": "x // y # z \\u00e9 '", "": {}}"""
    assert repr(loads(text)) == repr(json.loads(text))


def test_hjson_needs_no_quotes_or_commas():
    text = "stage: 3 # all\nshardline: {\n  transport: gloo\n  host: 20 GiB\n  on: true\n}"
    assert loads(text) == {
        "stage": 3,
        "shardline": {"transport": "gloo", "host": "20 GiB", "on": True},
    }


def test_the_announced_memory_is_what_training_holds(caplog):
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}
    engine = shardline.initialize(model=mlp(13, 2000, 2000, 3), config=config)[0]
    announced = float(caplog.text.partition("will hold ")[2].split()[0].replace(",", ""))
    engine.backward(regression(engine, 0))
    engine.step()
    held = sum(n for tier in engine.memory_report()["memory"].values() for n in tier.values())
    assert announced == pytest.approx(held / 2**20, rel=0.1)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"pipeline": {"stages": 2}}, "'pipeline' is refused: pipeline parallelism"),
        ({"tensor_parallel": {"autotp_size": 2}}, "'tensor_parallel' is refused"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "quantised traffic"),
        ({"gradient_cliping": 1}, "did you mean 'gradient_clipping'"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "are one key, and differ"),
        ({"zero_optimization": {"sub_group_size": -1e9}}, "sub_group_size' must be a number"),
        ({"optimizer": {"type": "AdamW", "params": {"beats": 1}}}, "mean 'optimizer.params.betas'"),
        ({"optimizer": {"type": "RMSporp"}}, "did you mean 'RMSprop'"),
        ({"optimizer": {"type": "LBFGS"}}, "evaluates the model itself"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps' is missing"),
        (
            {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}},
            "only hf.Trainer fills in",
        ),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": -1}}},
            "warmup_num_steps must be a whole number",
        ),
        ({"csv_monitor": {"enabled": True, "output_path": "/dev/null"}}, "output_path' cannot"),
    ],
)
def test_errors_name_the_key(extra, message):
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}} | extra
    with pytest.raises(ValueError, match=message):
        shardline.initialize(model=mlp(), config=config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"a": " " * 2**20}), "over 1 MiB"),
        ('{"a":' * 33 + "1" + "}" * 33, "nested past 32 levels"),
        ("[" * 10**6, "nested past 32 levels"),
        ('{"a": 1 /* never closed', "line 1"),
        ('{\n// note\n"a": [,]}', "line 3"),
        (
            '{"a": {"b": 1}\n',
            "a brace, a bracket or a comment is still open at the end of the file: line 2",
        ),
        ("\n", "it is empty"),
        ("{} // caf\xe9\n", "byte 0xe9.*save it as UTF-8"),
        ('{"a": 1}}', "Extra data: line 1 column 9"),
        ('{"a": {"b": 1, "b": 1}}', "'b' appears twice"),
        ('{\n"a": True,\n"b": 1\n}', "'True' is not true, .* line 2 column 6"),
        ("{\nnvme_path: /mnt/disk # fast\n}", "'/mnt/disk' is not .* in quotes: line 2"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text, "cp1252")
    with pytest.raises(ValueError, match=message):
        shardline.initialize(model=mlp(), config=tmp_path / "c.json")
