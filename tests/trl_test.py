"""The mixins on TRL's trainers, against those trainers under DDP."""

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
import trl.kernels
from hf_runs import WORDS, arguments, auto_config, history, load, save_tiny_model
from parity import Pair, randint
from ranks import Setup, on_ranks

from shardline import hf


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
# The adapter is absent, or made by the trainer from `peft_config`, or made by the caller.
CASES = [
    ("SFT", None, {}, 1),
    ("SFT", None, {}, 3),
    ("SFT", "peft_config", {}, 3),
    ("DPO", None, {}, 1),
    ("DPO", None, {}, 3),
    ("DPO", None, PRECOMPUTED, 3),
    ("DPO", "wrapped", PRECOMPUTED, 2),
    ("GRPO", "peft_config", {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}, 3),
]


def reward(completions, **_):
    return [float(sum(text.encode()) % 7) for text in completions]


@pytest.mark.parametrize(("method", "adapter", "extra", "stage"), CASES, ids=str)
def test_trainer(method, adapter, extra, stage, tmp_path):
    tiny = str(save_tiny_model(tmp_path / "tiny"))
    theirs = getattr(trl, f"{method}Config"), getattr(trl, f"{method}Trainer")

    class Config(hf.ArgumentsMixin, theirs[0]):
        pass

    class Trainer(hf.TrainerMixin, theirs[1]):
        pass

    def run(config):
        directory = tmp_path / f"data{bool(config)}"  # TRL caches what it precomputes there.
        datasets.Dataset.from_list([ROWS[method](i) for i in range(24)]).save_to_disk(directory)

        @on_ranks(2)
        def _(rank):
            settings = {"bf16": False, "eval_strategy": "no", "save_strategy": "no", "max_steps": 3}
            args = arguments(tmp_path, config, Config, plain=theirs[0], **settings | extra)
            data = datasets.load_from_disk(directory)
            kind = Trainer if config else theirs[1]
            model, more = load(tiny), {"reward_funcs": reward} if method == "GRPO" else {}
            torch.manual_seed(0)
            lora = peft.LoraConfig(r=3, fan_in_fan_out=True, task_type="CAUSAL_LM")
            if adapter == "wrapped":
                model = peft.get_peft_model(model, lora)
            elif adapter:
                more[adapter] = lora
            trainer = kind(
                model, args=args, train_dataset=data, processing_class=tokenizer(), **more
            )
            trainer.train()
            torch.save(history(trainer), tmp_path / f"history{rank}.pt")

        return torch.load(tmp_path / "history0.pt")

    assert run(auto_config(Setup(stage, 2, "copying"))) == pytest.approx(run(None), rel=2e-4)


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
