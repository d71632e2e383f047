"""`shardline checkpoint`, and the checkpoints that every release must open."""

import json
import os
import shutil
from pathlib import Path

import kept_run
import pytest
import torch
from ranks import Setup, on_ranks
from resuming import BF16, assert_same, start, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import shardline
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._cli.main import main

KEPT = Path(__file__).with_name("checkpoints")
VERSION_1 = KEPT / "version1-3-fp16"
VERSION_2 = KEPT / "version2-3-fp16"  # The same state, in the regions of two tensor ranks.
CODED = KEPT / "version2-8bit"  # And with its moments in 8 bits.


@pytest.fixture
def run(capfd):
    def run(*arguments, code=0):
        assert main(["checkpoint", *map(str, arguments)]) == code
        output = capfd.readouterr()
        if code != 0:
            assert output.err.count("\n") == 1
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def resumes(directory, kept, ranks):
    precision = kept.name.rpartition("-")[2]

    @on_ranks(ranks)
    def _(rank):
        engine = kept_run.start(shardline, 2, precision, ranks, scale_power=3)
        assert engine.load_checkpoint(directory)[1] == kept_run.CLIENT_STATE
        assert_same(kept_run.state_of(shardline, engine), load_file(kept / "saved.safetensors"))
        assert engine.global_steps == engine.lr_scheduler.last_epoch == kept_run.STEPS
        assert engine.optimizer.loss_scale == (512 if precision == "fp16" else 1)
        kept_run.train(engine)
        state, later = kept_run.state_of(shardline, engine), load_file(kept / "later.safetensors")
        tolerance = 1e-6 if precision == "fp32" else 2e-3  # A step moves a weight by 1e-2.
        torch.testing.assert_close(state, later, rtol=0, atol=tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("directory", [VERSION_1, VERSION_2, CODED], ids=["1", "2", "8bit"])
def test_each_version_resumes(directory, ranks):
    resumes(directory, VERSION_1, ranks)


def test_coded_moments_keep_their_values(run):
    coded, exact = OpenCheckpoint.open(CODED), OpenCheckpoint.open(VERSION_1)
    moments = [key for key in exact.arrays if "_moment/" in key]
    assert len(moments) == 10
    for key in moments:
        torch.testing.assert_close(coded.read(key), exact.read(key), rtol=1 / 16, atol=0)
    described = run("inspect", CODED, "--json")["tensors"]["second_moment/last.weight"]
    assert described == {"dtype": "uint8", "shape": [3, 5], "encoding": "log8"}


@pytest.mark.parametrize("stages", [0, 2**40])
def test_a_mesh_that_does_not_fit_the_files_is_refused(stages):
    checkpoint = OpenCheckpoint.open(VERSION_2)
    checkpoint.common["mesh"]["stages"] = stages
    with pytest.raises(ValueError, match="its mesh does not fit its files"):
        checkpoint.of_rank(0)


@pytest.mark.parametrize("name", ["1-fp32", "2-bf16", "3-fp32", "3-fp16"])
def test_a_run_of_deepspeeds_goes_on(run, name, tmp_path):
    kept = KEPT / f"deepspeed-{name}"
    assert run("import", kept, tmp_path, "--json")["left_out"] == []
    resumes(tmp_path, kept, ranks=1)


def test_import_names_what_is_wrong(run, tmp_path):
    assert "shardline checkpoint import" in run("verify", KEPT / "deepspeed-3-fp32", code=1)
    assert "no *_optim_states.pt" in run("import", VERSION_1, tmp_path / "out", code=2)
    copy = shutil.copytree(KEPT / "deepspeed-3-fp32", tmp_path / "copy")
    last = max(copy.glob("*/*optim_states.pt"))
    last.chmod(0o644)
    os.truncate(last, 500)
    assert last.name in run("import", copy, tmp_path / "out", code=2)
    last.unlink()
    assert "missing" in run("import", copy, tmp_path / "out", code=2)
    assert not (tmp_path / "out").exists()


def test_import_runs_no_code(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "ran"))

    copy = shutil.copytree(KEPT / "deepspeed-1-fp32", tmp_path / "copy")
    (file,) = copy.glob("*/*model_states.pt")
    state = torch.load(file, weights_only=True)
    file.unlink()
    torch.save(state | {"trap": Trap()}, file)
    assert run("import", copy, tmp_path / "out", "--json")["left_out"] == ["client_state['trap']"]
    assert not (tmp_path / "ran").exists()


def test_inspect_and_verify(run, tmp_path):
    facts = run("inspect", VERSION_1, "--json")
    assert (facts["version"], facts["world_size"], facts["loss_scale"]) == (1, 2, 512)
    assert facts["tensors"]["master/last.weight"] == {"dtype": "float32", "shape": [3, 5]}
    assert "global_steps: 3" in run("inspect", VERSION_1 / "global_step3")
    assert "is whole" in run("verify", VERSION_1)
    later = run("inspect", VERSION_2, "--json")
    assert (later["version"], later["world_size"], later["elements"]) == (2, 4, facts["elements"])
    for directory in (VERSION_1, VERSION_2):
        run("export", directory, tmp_path / directory.name)
    exports = [load_file(tmp_path / d.name / "model.safetensors") for d in (VERSION_1, VERSION_2)]
    assert_same(*exports)

    file = max(shutil.copytree(VERSION_1, tmp_path / "copy").glob("*/shard*"))
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.unlink()
    file.write_bytes(data)
    assert file.name in run("verify", tmp_path / "copy", code=1)
    assert "none" in run("inspect", tmp_path / "none", code=1)


def test_export_of_tied_weights_loads_strictly_with_the_same_logits(run, tmp_path):
    tokens = torch.arange(16)[None]

    def make_model():
        return GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=24, n_layer=1, n_head=2)).eval()

    @on_ranks(3)
    def _(rank):
        engine = start(Setup(3, 3, "shared").config(**BF16), make_model=make_model)
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        engine.save_checkpoint(tmp_path / "run")
        engine.save_16bit_model(tmp_path / "live")
        master = shardline.utils.safe_get_full_fp32_param(engine.module.lm_head.weight)
        torch.save((weights(engine), master, engine(tokens).logits), tmp_path / f"{rank}.pt")

    trained, master, logits = torch.load(tmp_path / "0.pt")
    run("export", tmp_path / "run", tmp_path / "as_trained")
    for name in ("as_trained", "live"):
        model, info = AutoModelForCausalLM.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(info.values())
        assert model.lm_head.weight is model.transformer.wte.weight
        assert_same(dict(model.state_dict()), trained)
        torch.testing.assert_close(model(tokens).logits, logits)

    run("export", tmp_path / "run", tmp_path / "fp32", "--dtype", "fp32")
    model = make_model()
    model.load_state_dict(load_file(tmp_path / "fp32/model.safetensors"), strict=True)
    assert_same(model.lm_head.weight, master)
