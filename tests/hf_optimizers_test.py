"""The Trainer's 8-bit and paged optimizers get the fused update, without their libraries."""

from unittest import mock

import pytest
import torch
import transformers
from hf_runs import arguments, auto_config, history, load, save_tiny_model, texts
from hf_runs import unedited_arguments as unedited
from ranks import Setup, as_torchrun, on_ranks

from shardline import hf
from shardline._deepspeed.engine import session_of
from shardline._hf.config import FUSED_OPTIMS
from shardline._optim.lion import Lion
from shardline._optim.optimizers import is_fused
from shardline.utils import logger

CONFIG = auto_config(Setup(3, 2, "copying"), gradient_accumulation_steps="auto")
EIGHT = CONFIG | {"shardline": CONFIG["shardline"] | {"optimizer_state": "8bit"}}
SHORT = {"max_steps": 3, "eval_strategy": "no", "gradient_accumulation_steps": 1}


def state_of(trainer):
    session = session_of(trainer.engine)
    assert is_fused(session.optimizer)
    kind = "lion" if isinstance(session.optimizer, Lion) else "adamw"
    return kind, "8bit" if session.options.eight_bit_moments else "32bit"


class OwnGroups(hf.Trainer):
    """As LLaVA and LoRA+ do it."""

    def create_optimizer(self, model=None):
        kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = kind(self.model.parameters(), **settings)
        return self.optimizer


def test_eight_bits_train_as_the_config_key_does_and_resume(tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny", n_layer=1)

    @on_ranks(2, stress=False)
    def _(rank):
        def train(name, config, make=arguments, kind=hf.Trainer, resume=None, **extra):
            args = make(tmp_path / name, config, **SHORT | extra)
            trainer = kind(load(tiny), args, train_dataset=texts())
            trainer.train(resume and str(tmp_path / resume / "checkpoint-2"))
            return history(trainer)

        as_torchrun()
        exact, expected = train("exact", CONFIG), train("key", EIGHT)
        assert expected != exact and expected == pytest.approx(exact, rel=0.02)
        assert train("named", CONFIG, optim="adamw_8bit") == expected
        assert train("again", CONFIG, resume="named", optim="adamw_8bit") == expected
        close = pytest.approx(exact, rel=0.02)
        assert train("again", CONFIG, resume="named") == close
        assert train("again", CONFIG, resume="exact", optim="paged_adamw_8bit") == close
        stock = {"make": unedited, "kind": transformers.Trainer, "optim": "adamw_bnb_8bit"}
        assert train("stock", CONFIG, **stock) == expected
        assert train("again", CONFIG, resume="stock", **stock) == expected
        lion = train("lion", CONFIG, optim="lion_8bit")
        assert train("again", CONFIG, resume="lion", optim="lion_8bit") == lion
        converted = train("again", CONFIG, resume="lion", optim="lion_32bit")
        assert converted == pytest.approx(lion, rel=0.02)
        train("other", CONFIG, optim="adafactor")
        with pytest.raises(ValueError, match="the state of the optimizer Adafactor"):
            train("again", CONFIG, resume="other", optim="adamw_8bit")


def test_each_name_and_what_outranks_it(tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny", n_layer=1)

    @on_ranks(1, stress=False)
    def _(rank):
        def start(optim, config=CONFIG, kind=hf.Trainer, own=None, **extra):
            settings = SHORT | {"max_steps": 1, "save_strategy": "no", "optim": optim} | extra
            args, model = arguments(tmp_path / "run", config, **settings), load(tiny)
            given = own and own(model.parameters())
            return kind(model, args, train_dataset=texts(), optimizers=(given, None))

        def trained(*args, **extra):
            (trainer := start(*args, **extra)).train()
            return state_of(trainer)

        stock = transformers.Trainer.get_optimizer_cls_and_kwargs
        assert set(FUSED_OPTIMS) < set(transformers.training_args.OptimizerNames)
        for name in FUSED_OPTIMS:
            wanted = "lion" if "lion" in name else "adamw", name.rpartition("_")[2]
            assert trained(name) == wanted, name
        assert transformers.Trainer.get_optimizer_cls_and_kwargs is stock
        assert trained("adamw_8bit", kind=OwnGroups) == ("adamw", "8bit")
        with mock.patch.object(logger, "warning") as warning:
            section = CONFIG | {"optimizer": {"type": "AdamW"}}
            assert trained("adamw_8bit", section) == ("adamw", "8bit")
            assert trained("adamw_8bit", EIGHT, own=torch.optim.AdamW) == ("adamw", "8bit")
            assert "stays exact" not in str(warning.call_args_list)
            assert trained("adamw_8bit", own=torch.optim.AdamW) == ("adamw", "32bit")
            assert "stays exact" in str(warning.call_args_list)
        automatic = CONFIG | {"shardline": {"optimizer_state": "auto"}}
        assert trained("adamw_torch", automatic) == ("adamw", "32bit")

        trainer = start("lion_8bit", adam_beta1=0.8, optim_args="block_size=256")
        with mock.patch.object(logger, "warning") as warning:
            assert trainer.create_optimizer().defaults["betas"] == (0.8, 0.999)
        assert "`optim_args` has no effect" in warning.call_args.args[0]
        for _ in range(2):
            trainer.train()
            assert state_of(trainer) == ("lion", "8bit")

        with pytest.raises(
            ValueError, match="is 8bit, but that of optim='paged_adamw_32bit' is 32"
        ):
            start("paged_adamw_32bit", EIGHT)
        with pytest.raises(ValueError, match="is AdamW, but optim is lion_8bit"):
            start("lion_8bit", section)

        # Only the library's class could go on from its own codes.
        start(
            "adamw_torch", None, transformers.Trainer, save_strategy="steps", save_steps=1
        ).train()
        checkpoint = tmp_path / "run/checkpoint-1"
        (trainer := start("adamw_8bit", max_steps=2)).train(str(checkpoint))
        assert state_of(trainer) == ("adamw", "8bit")
        theirs = {"step": 1, "state1": torch.zeros(3, dtype=torch.uint8)}
        torch.save({"state": {0: theirs}}, checkpoint / "optimizer.pt")
        with pytest.raises(ImportError, match="install `bitsandbytes`"):
            start("adamw_8bit").train(str(checkpoint))
