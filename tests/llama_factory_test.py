"""LLaMA-Factory's own ZeRO-3 examples on a tiny model, against the same commands under DDP.

It downloads LLaMA-Factory, with the older transformers, Accelerate and PEFT that it pins, so it
runs only on demand.
"""

import json
import os
import subprocess
import sys
import tarfile

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

SOURCE = (
    "llamafactory==0.9.5 "
    "--hash=sha256:1702c0bfb864e80577a59521d2edcacd2aab05ec6aee06188fcba335a589681f"
)
# What its training needs beyond our own Python's packages.
PACKAGES = """
accelerate==1.11.0 certifi==2026.10.19.post1 charset-normalizer==3.5.3 datasets==4.0.0 dill==0.3.8
docstring_parser==0.18.0 einops==0.8.2 fire==0.7.1 fsspec==2025.3.0 httpcore==1.0.9 httpx==0.29.0
huggingface_hub==1.33.0 kernels==0.12.3 llamafactory==0.9.5 multiprocess==0.70.16 omegaconf==2.4.0
peft==0.18.1 requests==2.34.2 shtab==1.14.2 termcolor==3.4.0 tokenizers==0.22.2 torchdata==0.11.0
transformers==5.6.0 trl==0.24.0 tyro==0.8.14 urllib3==2.8.1
"""
EXAMPLES = {
    "full": ("examples/train_full/qwen3_full_sft.yaml", "model.safetensors"),
    "lora": ("examples/train_lora/qwen3_lora_sft_ds3.yaml", "adapter_model.safetensors"),
}
SMALLER = """
cutoff_len=96 max_samples=16 max_steps=6 learning_rate=0.001 adam_epsilon=0.001 logging_steps=1
save_steps=3 val_size=4 eval_strategy=steps eval_steps=3 per_device_eval_batch_size=1
preprocessing_num_workers=1 dataloader_num_workers=0 plot_loss=false use_cpu=true
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The directory of its source, with `packages` and `tiny` in it."""
    directory = tmp_path_factory.mktemp("factory")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    (directory / "source.txt").write_text(SOURCE)
    download = ["download", "--no-deps", "--no-binary=llamafactory", "-r", "source.txt"]
    subprocess.run([*pip, *download], cwd=directory, check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory, filter="data")
    home = next(path for path in directory.iterdir() if path.is_dir())
    install = ["install", "--no-deps", "--no-compile", "--only-binary=:all:", "--target=packages"]
    subprocess.run([*pip, *install, *PACKAGES.split()], cwd=home, check=True)
    # It is imported, but used only for sound, and PyPI's does not load with conda's torch.
    (home / "packages/torchaudio.py").touch()
    torchrun = home / "packages/bin/torchrun"
    torchrun.write_text('#!/bin/sh\nexec "$_SHARDLINE_PYTHON" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    save_tiny_qwen(home / "tiny")
    return home


def save_tiny_qwen(path):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(path)
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    # Stage 3 shards the embedding and the MLP, which have over 100,000 elements.
    sizes = {
        "vocab_size": 259,
        "hidden_size": 448,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
    }
    config = transformers.Qwen3Config(tie_word_embeddings=True, **heads, **sizes)
    transformers.Qwen3ForCausalLM(config).save_pretrained(path)


def train(home, example, output, *overrides):
    """Returns the losses by step, and the weights that it has saved."""
    variables = {
        "PYTHONPATH": os.pathsep.join([str(home / "packages"), *sys.path]),
        "PATH": os.pathsep.join([str(home / "packages/bin"), os.environ["PATH"]]),
        "HF_HOME": str(home / "cache"),
        "HF_HUB_OFFLINE": "1",
        "FORCE_TORCHRUN": "1",
        "NPROC_PER_NODE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    path, weights = EXAMPLES[example]
    command = [sys.executable, "-m", "shardline", "as-deepspeed", "llamafactory-cli", "train", path]
    command += ["model_name_or_path=tiny", f"output_dir={output}", *SMALLER.split(), *overrides]
    done = subprocess.run(
        command,
        cwd=home,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stands in for DeepSpeed") == ("deepspeed=null" not in overrides)
    logs = json.loads((output / "trainer_state.json").read_text())["log_history"]
    losses = {(log["step"], k): log[k] for log in logs for k in ("loss", "eval_loss") if k in log}
    print(example, *overrides, losses)
    return losses, safetensors.torch.load_file(output / weights)


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example, home, tmp_path):
    expected, weights = train(home, example, tmp_path / "ddp", "bf16=false", "deepspeed=null")
    assert len(expected) == 8
    resume = f"resume_from_checkpoint={tmp_path}/whole/checkpoint-3"
    for name, overrides in (("whole", []), ("resumed", [resume])):
        losses, saved = train(home, example, tmp_path / name, "bf16=false", *overrides)
        assert losses == pytest.approx(expected, rel=2e-4)
        saved = {key: saved[key] for key in weights}  # A tied weight may have both its names.
        torch.testing.assert_close(saved, weights, rtol=0, atol=1e-4)
    assert not (tmp_path / "resumed/checkpoint-3").exists()  # It has not started anew.
    if example == "full":  # As the example has it. DDP would keep the weights in fp32.
        assert train(home, example, tmp_path / "bf16")[0] == pytest.approx(expected, rel=2**-7)
