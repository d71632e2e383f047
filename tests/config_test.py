"""Configs as people write them."""

import base64
import json
import math

import pytest
import torch.distributed as dist
from parity import SGD, mlp, regression

import shardline
from shardline._config.file import loads
from shardline._hf.config import nested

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
        ({"pipeline": {"stages": 2}}, "'pipeline' is refused: use shardline.shard"),
        ({"shardline": {"shard_size": "node"}}, 'shard_size. must be a whole number .*, or "host"'),
        ({"zero_optimization": {"mics_shard_size": -2}}, "mics_shard_size. must be a whole number"),
        (
            {"shardline": {"shard_size": 2}, "zero_optimization": {"mics_shard_size": 4}},
            "mean the same, and differ",
        ),
        ({"gradient_cliping": 1}, "did you mean 'gradient_clipping'"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "are one key, and differ"),
        ({"zero_optimization": {"sub_group_size": -1e9}}, "sub_group_size' must be a number"),
        ({"optimizer": {"type": "AdamW", "params": {"beats": 1}}}, "mean 'optimizer.params.betas'"),
        ({"optimizer": {"type": "RMSporp"}}, "did you mean 'RMSprop'"),
        ({"optimizer": {"type": "LBFGS"}}, "evaluates the model itself"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "total_num_steps' is missing"),
        (
            {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}},
            "only the Trainer fills in",
        ),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": -1}}},
            "'scheduler.params.warmup_num_steps' must be a number",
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
        ("\n[" + "'''a'''," * 10**5, "past column 200: line 2"),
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


BASE = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}


def start(config):
    return shardline.initialize(model=mlp(), config=config)[0]


def with_argument(section, kind, **params):
    return BASE | {section: {"type": kind, "params": params}}


def test_the_arguments_of_optimizers_and_schedulers_are_checked():
    cases = [
        *(("Adam", "lr", value) for value in ("1e-3", True, math.nan, None, [0.1])),
        *(("Adam", "eps", value) for value in ("1e-8", True, math.nan, math.inf, -1)),
        *(("Adam", "betas", value) for value in ([0.9], [0.9, "0.99"], [0.9, 1], 0.9)),
        *(("AdamW", "amsgrad", value) for value in ("false", 2, None, [])),
        ("Adam", "adam_w_mode", "false"),
        ("Adam", "bias_correction", None),
        ("Adam", "foreach", "no"),
        ("SGD", "nesterov", "false"),
        ("SGD", "dampening", math.nan),
        ("RMSprop", "centered", "no"),
        ("Rprop", "etas", [0.5]),
        ("Adafactor", "eps", [None, None]),
        ("Adafactor", "beta2_decay", math.nan),
    ]
    for kind, name, value in cases:
        with pytest.raises(ValueError, match=f"'optimizer.params.{name}' must be"):
            start(with_argument("optimizer", kind, **{name: value}))
    cases = [
        *(("StepLR", "step_size", value) for value in (0, 1.5, "2", True)),
        *(("ExponentialLR", "gamma", value) for value in (math.nan, -0.5, "0.5")),
        *(("MultiStepLR", "milestones", value) for value in ("12", ["1"], 3)),
        ("CosineAnnealingLR", "T_max", 0),
        ("LambdaLR", "lr_lambda", "lambda step: 1"),
        ("ReduceLROnPlateau", "mode", "least"),
        ("LRRangeTest", "lr_range_test_staircase", "false"),
        ("OneCycle", "cycle_momentum", "false"),
        ("WarmupLR", "warmup_max_lr", ["1e-3"]),
    ]
    for kind, name, value in cases:
        with pytest.raises(ValueError, match=f"'scheduler.params.{name}' must be"):
            start(with_argument("scheduler", kind, **{name: value}))


def test_arguments_reach_their_class_with_the_types_that_it_takes():
    engine = start(with_argument("optimizer", "Adafactor", eps=[None, 1], maximize=1, foreach=None))
    group = engine.optimizer.param_groups[0]
    assert repr([group[key] for key in ("eps", "maximize")]) == "[(None, 1.0), True]"
    for kind, params, rates in [
        ("MultiStepLR", {"milestones": [1.0, 3], "gamma": 0.5}, [0.5, 0.5, 0.25]),
        ("LambdaLR", {"lr_lambda": lambda step: step}, [1, 2, 3]),
        ("WarmupLR", {"warmup_num_steps": 2.5, "warmup_type": "linear"}, [0, 0.4, 0.8]),
    ]:
        engine = start(with_argument("scheduler", kind, **params))
        for rate in rates:
            engine.backward(regression(engine, 0))
            engine.step()
            assert engine.get_lr() == [pytest.approx(rate * 1e-3)]


def test_what_deepspeed_takes_with_one_meaning():
    config = BASE | {
        "_read_the_docs": "https://example.org",
        "$schema": "schema.json",
        "Comment": ["two", "lines"],
        "zero_allow_untested_optimizer": 1,
        "zero_force_ds_cpu_optimizer": "false",
        "dataloader_drop_last": "true",
        "prescale_gradients": 0,
        "allgather_size": 5e8,
        "fp32_allreduce": False,
        "steps_per_print": math.inf,
        "gradient_allreduce_op": "MEAN",
        "tensor_parallel": {"autotp_size": 0},
        "compression_training": {"row_pruning": {"shared_parameters": {"enabled": False}}},
        "bf16": {"enabled": "off"},
        "fp16": {"enabled": "True", "loss_scale": "128", "loss_scale_window": 0},
        "csv_monitor": {"enabled": "no", "job_name": "1"},
        "zero_optimization": {
            "stage": "2",
            "reduce_bucket_size": "5e8",
            "cpu_offload": 1,
            "zero_quantized_weights": "false",
            "offload_optimizer": {"nvme_path": ""},
        },
    }
    for source in (config, base64.urlsafe_b64encode(json.dumps(config).encode()).decode()):
        engine = start(source)
        assert (engine.fp16_enabled(), engine.loss_scale()) == (True, 128)
        assert (engine.zero_optimization_stage(), engine.zero_cpu_offload()) == (2, True)
        assert (engine.dataloader_drop_last(), engine.steps_per_print()) == (True, None)
    text = "_docs: see https://example.org/a#b, or ask\n_more:\n  '''\n  a, b\n  '''\npath: /a//b"
    assert list(loads(text).values()) == ["see https://example.org/a#b, or ask", "a, b", "/a//b"]


def test_values_without_one_meaning():
    for path, value in [
        ("dataloader_drop_last", "false"),  # DeepSpeed would drop the batch.
        ("torch_autocast.enabled", "false"),
        ("gradient_clipping", None),
        ("gradient_clipping", "1.0"),
        ("zero_optimization.stage", True),
        ("zero_optimization.stage", "true"),
        ("zero_optimization.overlap_comm", "maybe"),
        ("zero_optimization.reduce_bucket_size", "nan"),
        ("bf16.loss_scale", []),
        ("dump_state", "sometimes"),
        ("wandb", True),
        ("activation_checkpointing", {"cpu_checkpointing": 5}),
    ]:
        with pytest.raises(ValueError, match=f"'{path}' must be"):
            start(BASE | nested({path: value}))
    with pytest.raises(ValueError, match="min_loss_scale' must be above 0 for a dynamic"):
        start(BASE | {"fp16": {"enabled": True, "min_loss_scale": 0}})


def test_auto_needs_a_trainer_where_a_default_would_change_the_run():
    base = {"train_batch_size": 1, "optimizer.type": "Adam", "scheduler.type": "WarmupLR"}
    for path in (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        *(f"{section}.enabled" for section in ("bf16", "fp16", "torch_autocast")),
        "optimizer.params.lr",
        "scheduler.params.warmup_max_lr",
        "scheduler.params.warmup_num_steps",
    ):
        with pytest.raises(ValueError, match=f"'{path}' is \"auto\", which only the Trainer"):
            start(nested(base | {path: "auto"}))
    config = with_argument("optimizer", "Adam", lr="auto")
    assert shardline.initialize(model=mlp(), optimizer=SGD, config=config)[0].get_lr() == [0.1]


def test_long_values_get_short_errors(tmp_path):
    long = "1" * 500_000 + "x"
    (tmp_path / "word").write_text("a: t" + ", x" * 300_000)
    (tmp_path / "number").write_text(f"train_batch_size: {long[:-1]}")
    for config, message in [
        (BASE | {"shardline": {"memory_budget": {"host": long}}}, "at most 4096 characters"),
        (BASE | {"shardline": {"memory_budget": {"host": long[-4096:]}}}, "a number of bytes"),
        (BASE | {"optimizer": {"type": long}}, "at most 4096 characters"),
        (BASE | {long: 1}, "unknown config key '111"),
        ({"train_batch_size": 10**20_000}, "'train_batch_size' must be .* thousands of digits"),
        (with_argument("optimizer", "Adam", betas=[0.9] * 500_000), "a list of two"),
        (tmp_path / "word", "unknown config key 'a'"),
        (tmp_path / "number", "over 1000 digits: line 1"),
        (long, "cannot read the config"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            start(config)
        assert len(str(caught.value)) < 400
