"""Models of transformers, split by their own `tp_plan`, train as they do in one plain process."""

import copy
import functools
import runpy
import sys

import hf_runs
import mesh_parity as parity
import pytest
import torch
from accelerate import ParallelismConfig
from mesh_parity import VOCABULARY, batch, config_of
from parity import ADAMW
from ranks import Setup, as_torchrun, on_ranks
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import LlamaForCausalLM, Qwen3ForCausalLM
from transformers.distributed import DistributedConfig

import shardline
from shardline.utils import safe_get_full_fp32_param

pytestmark = pytest.mark.cpu_only
SIZES = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "head_dim": 4}
AUTO_TP = {"tensor_parallel": {"autotp_size": 2}}


def tiny(kind=Qwen3ForCausalLM, words=VOCABULARY, heads=4):
    """Qwen 3 has norms that each rank applies to its own heads, and sums their gradients."""
    config = kind.config_class(
        vocab_size=words,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2 or 1,
        tie_word_embeddings=True,
        initializer_range=0.2,
        use_cache=False,
        **SIZES,
    )
    return kind(config)


def own_loss(model, seed):
    tokens, _ = batch(seed)
    return model(tokens, labels=tokens).loss


def test_autotp_and_a_loaded_plan_train_as_one_process(tmp_path):
    torch.manual_seed(0)
    tiny().save_pretrained(tmp_path)

    @on_ranks(4)
    def _(rank):
        as_torchrun()
        expected = parity.plain_run(2, tiny, own_loss)
        config = config_of(Setup(3, 4, "copying"), "initialize", **AUTO_TP)
        torch.manual_seed(rank)
        model = tiny()
        norms, engine = parity.train(model, "initialize", config, rank // 2, loss_of=own_loss)
        assert isinstance(model.lm_head.weight, DTensor)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert engine.train_batch_size() == 2 * parity.MICRO_BATCHES
        parity.assert_same_run(model, norms, expected, tolerance=1e-5)

        shardline.zero.load_safetensors(model, tmp_path)
        stored, name = (
            load_file(tmp_path / "model.safetensors"),
            "model.layers.1.mlp.down_proj.weight",
        )
        assert torch.equal(safe_get_full_fp32_param(model.get_parameter(name)), stored[name])

        torch.manual_seed(rank)
        model = shardline.tp_model_init(tiny(), 2, torch.float32)
        config = config_of(Setup(1, 4, "copying"), "shard")
        norms, _ = parity.train(model, "shard", config, rank // 2, loss_of=own_loss)
        parity.assert_same_run(model, norms, expected, tolerance=1e-5)

        for model, match in (
            (tiny(heads=2), "2 tensor ranks cannot share the model's num_key_value_heads of 1"),
            (parity.TinyModel(), "has a `tp_plan`.*the TinyModel is not"),
        ):
            config = Setup(2, 4, "copying").config(**AUTO_TP)
            with pytest.raises(ValueError, match=match):
                shardline.initialize(
                    model=model, optimizer=ADAMW(model.parameters()), config=config
                )
            assert not any(isinstance(param, DTensor) for param in model.parameters())

        marked = tiny()  # As releases that keep plain local tensors leave it.
        marked._tp_size = 2
        with pytest.raises(ValueError, match="into plain tensors"):
            shardline.shard(marked, None)

    @on_ranks(2)
    def _(rank):
        as_torchrun()
        plan = DistributedConfig(tp_size=2)
        model = Qwen3ForCausalLM.from_pretrained(tmp_path, distributed_config=plan).train()
        config = config_of(Setup(3, 2, "copying"), "shard")
        norms, _ = parity.train(model, "shard", config, 0, loss_of=own_loss)
        parity.assert_same_run(model, norms, parity.plain_run(1, tiny, own_loss), tolerance=1e-5)


def test_mistakes_that_would_train_wrongly_are_named():
    @on_ranks(2)
    def _(rank):
        config = config_of(Setup(3, 2, "copying"), "shard", bf16={"enabled": True})
        untied = tiny()
        parallelize_module(untied, parity.mesh_of(tp=2), {"lm_head": ColwiseParallel()})
        with pytest.raises(ValueError, match=r"untied 'lm_head\.weight' from"):
            shardline.shard(untied, None, config=config)

        model = shardline.tp_model_init(tiny(), 2)
        with pytest.raises(TypeError, match="would compute with the original's weights"):
            copy.deepcopy(model)
        before = own_loss(model, 0).item()
        shardline.shard(model, None, config=config)
        assert own_loss(model, 0).item() == pytest.approx(before, rel=0.02)  # Now in bf16.
        with pytest.raises(RuntimeError, match=r"ranks \[0, 1\] gave .* different tokens"):
            own_loss(model, rank)


def _run_trainer(directory, config, load, samples, **extra):
    """Returns the logs, and the labels that a prediction gathers."""
    sizes = {
        "per_device_train_batch_size": 4 // samples,
        "per_device_eval_batch_size": 2 // samples,
    }
    steps = {"max_steps": 2, "save_steps": 2, "eval_strategy": "no"}
    args = hf_runs.arguments(directory, config, **sizes, **steps, **extra)
    trainer = hf_runs.make_trainer(args, load())
    trainer.train()
    predicted = trainer.predict(hf_runs.texts(7))
    return hf_runs.history(trainer), predicted.label_ids, predicted.predictions


def test_the_trainer_gives_tensor_ranks_one_batch(tmp_path):
    torch.manual_seed(0)
    tiny(LlamaForCausalLM, hf_runs.WORDS).save_pretrained(tmp_path / "model")
    load = functools.partial(LlamaForCausalLM.from_pretrained, tmp_path / "model")

    def weights(name):
        return load_file(tmp_path / name / "checkpoint-2/model.safetensors")

    def check(name, config, load, samples, **extra):
        found = _run_trainer(tmp_path / name, config, load, samples, **extra)
        expected = torch.load(tmp_path / "expected", weights_only=False)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(weights(name), weights("plain"), atol=1e-5, rtol=0)

    @on_ranks(1)
    def _(rank):
        torch.save(_run_trainer(tmp_path / "plain", None, load, 1), tmp_path / "expected")

    @on_ranks(4)
    def _(rank):
        as_torchrun()
        check("auto", hf_runs.auto_config(Setup(3, 4, "copying"), **AUTO_TP), load, 2)

    @on_ranks(2)
    def _(rank):
        as_torchrun()
        split = functools.partial(load, distributed_config=DistributedConfig(tp_size=2))
        check("loaded", hf_runs.auto_config(Setup(3, 2, "copying")), split, 1)
        config = hf_runs.auto_config(Setup(1, 2, "copying"))
        check("sized", config, load, 1, parallelism_config=ParallelismConfig(tp_size=2))
        with pytest.raises(ValueError, match="cannot have a cp_size"):
            hf_runs.arguments(tmp_path, config, parallelism_config=ParallelismConfig(cp_size=2))


def test_the_example_learns_and_resumes_on_another_mesh(tmp_path, capfd):
    def run(arguments, rank):
        sys.argv = ["tensor_parallel.py", *arguments, f"--output={tmp_path}"]
        runpy.run_path("examples/tensor_parallel.py", run_name="__main__")
        sys.stdout.flush()

    on_ranks(4, stress=False)(functools.partial(run, ["--epochs=1"]))
    on_ranks(1, stress=False)(functools.partial(run, ["--epochs=3", "--tensor-ranks=1"]))
    lines = [line.split() for line in capfd.readouterr().out.splitlines() if ": loss" in line]
    assert [line[1] for line in lines] == ["0:", "1:", "2:"]
    assert float(lines[-1][-1]) < float(lines[0][-1]) - 0.5
