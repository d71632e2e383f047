"""TRL's trainers, unedited under the alias and with the mixins, against themselves under DDP."""

import importlib

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
import trl.kernels
from hf_runs import WORDS, auto_config, history, load, save_tiny_model
from parity import Pair, randint
from ranks import Setup, as_torchrun, on_ranks

import shardline
from shardline import hf
from shardline._alias import finder


def words(seed, count):
    return "".join(f" w{number}" for number in (2 + randint(seed, WORDS - 2, count)).tolist())


def tokenizer():
    vocabulary = {"<end>": 0, "<pad>": 1} | {f"w{number}": number for number in range(2, WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


ROWS = {
    "SFT": lambda i: {"text": words(i, 4 + i % 5)},
    "DPO": lambda i: {"prompt": words(i, 3), "chosen": words(-i, 4), "rejected": words(99 + i, 2)},
    "GRPO": lambda i: {"prompt": words(i, 3)},
}

PRECOMPUTED = {"precompute_ref_log_probs": True}
GRPO = {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
SERVED = GRPO | {"use_vllm": True, "vllm_mode": "server"}
FOLLOWING = {"sync_ref_model": True, "ref_model_sync_steps": 1}
# The adapter is absent, or made by the trainer from `peft_config`, or made by the caller. Each case
# has the runs that follow DDP's: a stage, and whether it is through the mixins of shardline.hf.
CASES = [
    ("SFT", None, {}, [(2, False), (3, False), (1, True)]),
    ("SFT", "peft_config", {}, [(2, False), (3, False), (3, True)]),
    ("DPO", None, {}, [(2, False), (3, False), (3, True)]),
    ("DPO", "peft_config", {}, [(2, False), (3, False)]),
    ("DPO", None, PRECOMPUTED, [(3, False)]),
    ("DPO", "wrapped", PRECOMPUTED, [(2, True)]),
    ("GRPO", None, GRPO, [(2, False), (3, False)]),
    ("GRPO", "peft_config", GRPO, [(2, False), (3, False), (3, True)]),
    ("GRPO", None, SERVED | FOLLOWING, [(3, False)]),
    ("GRPO", "peft_config", SERVED, [(3, False)]),
]
SETTINGS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "bf16": False,
    "logging_steps": 1,
    "save_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def reward(completions, **_):
    return [float(sum(text.encode()) % 7) for text in completions]


class Server:
    """Stands for TRL's client and its vLLM server, and keeps the weights of each update."""

    def __init__(self, **_):
        self.updates = []

    def init_communicator(self, device):
        pass

    def get_server_info(self):
        return {"model_config": {"logprobs_mode": "processed_logprobs"}}

    def reset_prefix_cache(self):
        pass

    def update_named_params(self, metadata, named_params):
        # As vLLM packs them: it takes views, and copies only when the gathers are over.
        views = [tensor.contiguous().view(torch.uint8).view(-1) for _, tensor in named_params]
        pieces = torch.cat(views).split([view.numel() for view in views])
        assert all(type(piece) is torch.Tensor for piece in pieces)
        self.updates.append(
            {
                name: piece.view(getattr(torch, dtype)).view(shape)
                for (name, dtype, shape), piece in zip(metadata, pieces, strict=True)
            }
        )

    def generate(self, prompts, n, max_tokens, **_):
        seeds = [sum(prompt) + index for prompt in prompts for index in range(n)]
        return {
            "prompt_ids": prompts,
            "completion_ids": [
                (2 + randint(seed, WORDS - 2, max_tokens)).tolist() for seed in seeds
            ],
            "logprobs": [[[-4.6]] * max_tokens for _ in seeds],
        }


def classes(method, mixed_in):
    theirs = getattr(trl, f"{method}Config"), getattr(trl, f"{method}Trainer")
    if not mixed_in:
        return theirs
    config = type("Config", (hf.ArgumentsMixin, theirs[0]), {"__module__": __name__})
    globals()["Config"] = config  # A checkpoint has a pickle of the arguments.
    return config, type("Trainer", (hf.TrainerMixin, theirs[1]), {})


def run(method, adapter, extra, directory, config=None, mixed_in=False, resume=False):
    """Returns the logs, and what the server has been sent."""
    kinds = classes(method, mixed_in)
    args = kinds[0](str(directory), deepspeed=config, use_cpu=not config, **SETTINGS | extra)
    data = directory / f"data{resume}"  # TRL caches what it precomputes there.
    if dist.get_rank() == 0:
        rows = [ROWS[method](i) for i in range(24)]
        splits = {"train": rows, "test": rows[:4]}
        splits = {name: datasets.Dataset.from_list(part) for name, part in splits.items()}
        datasets.DatasetDict(splits).save_to_disk(data)
    dist.barrier()
    data = datasets.load_from_disk(data)
    model, more = load(directory.parent / "tiny"), {}
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=3, fan_in_fan_out=True, task_type="CAUSAL_LM")
    if adapter == "wrapped":
        model = peft.get_peft_model(model, lora)
    elif adapter:
        more[adapter] = lora
    if method == "GRPO":
        more["reward_funcs"] = reward
    more |= {"train_dataset": data["train"], "eval_dataset": data["test"]}
    trainer = kinds[1](model, args=args, processing_class=tokenizer(), **more)
    trainer.train(resume_from_checkpoint=str(directory / "checkpoint-2") if resume else None)
    if config:
        assert all(
            hasattr(p, "ds_id") == (config["zero_optimization"]["stage"] == 3)
            for p in model.parameters()
        )
        assert isinstance(trainer.model_wrapped, shardline.DeepSpeedEngine)
    server = getattr(getattr(trainer, "vllm_generation", None), "vllm_client", None)
    return history(trainer), server and server.updates


@pytest.mark.parametrize(("method", "adapter", "extra", "runs"), CASES, ids=str)
def test_trainer(method, adapter, extra, runs, tmp_path):
    save_tiny_model(tmp_path / "tiny")
    generation = importlib.import_module("trl.generation.vllm_generation")
    classes(method, mixed_in=False)  # The ranks need not each import them.

    @on_ranks(2, stress=False)
    def _(rank):
        as_torchrun()
        vars(generation).update(VLLMClient=Server, is_vllm_available=lambda **_: True)
        expected, weights = run(method, adapter, extra, tmp_path / "ddp")
        assert {key for _, key in expected} == {"loss", "grad_norm", "learning_rate", "eval_loss"}
        finder.install()
        for index, (stage, mixed_in) in enumerate(runs):
            config = auto_config(Setup(stage, 2, "copying"), gradient_accumulation_steps="auto")
            arguments = (method, adapter, extra, tmp_path / str(index), config, mixed_in)
            logs, sent = run(*arguments)
            assert logs == pytest.approx(expected, rel=2e-4, abs=1e-7), (stage, mixed_in)
            torch.testing.assert_close(sent, weights)
            if "use_vllm" not in extra and not mixed_in:
                logs, _ = run(*arguments, resume=True)
                assert logs == pytest.approx(expected, rel=2e-4, abs=1e-7), (stage, "resumed")
        if weights:  # So a stale weight, or one without its adapter, would have shown.
            first, last = (update["transformer.h.0.attn.c_attn.weight"] for update in weights[::3])
            assert (first - last).abs().max() > 1e-4


def test_an_eight_bit_optim_beside_a_reference_model(tmp_path):
    save_tiny_model(tmp_path / "tiny", n_layer=1)
    classes("DPO", mixed_in=False)

    @on_ranks(1, stress=False)
    def _(rank):
        as_torchrun()
        finder.install()
        config = auto_config(Setup(3, 1, "copying"), gradient_accumulation_steps="auto")
        named = config | {"shardline": config["shardline"] | {"optimizer_state": "8bit"}}
        expected, _ = run("DPO", None, {}, tmp_path / "key", named)
        logs, _ = run("DPO", None, {"optim": "paged_adamw_8bit"}, tmp_path / "optim", config)
        assert logs == expected


@pytest.mark.parametrize("path", ["shared", "copying"])
def test_the_tiled_loss_on_unequal_numbers_of_tiles(path, tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny")

    def loss_of(model, seed):
        model = getattr(model, "module", model)
        tokens = randint(seed, WORDS, 1 + 150 * (seed % 3), 30)
        hidden = model.transformer(tokens).last_hidden_state.flatten(0, 1)
        tiled = trl.kernels.ChunkedLogProbFunction.apply
        return -tiled(hidden, model.lm_head.weight, None, tokens.flatten(), 1.0, 40)[0].mean()

    on_ranks(2)(lambda rank: Pair(Setup(3, 2, path).config(), lambda: load(tiny)).train(loss_of, 4))
