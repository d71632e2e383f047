"""What scripts do around a Trainer, by shardline.hf and unedited, against the same under DDP."""

import contextlib
import io
import logging
import os
import pickle
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from hf_runs import (
    arguments,
    auto_config,
    history,
    load,
    save_tiny_model,
    texts,
    unedited_arguments,
)
from ranks import Setup, on_ranks

import shardline
from shardline import hf

SHORT = {"max_steps": 2, "warmup_steps": 0, "eval_strategy": "no", "save_strategy": "no"}
ROUTES = (arguments, unedited_arguments)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), n_layer=1)


def config_of(stage):
    return auto_config(Setup(stage, 2, "copying"))


def trainer_of(args, model, kind=transformers.Trainer, **extra):
    return kind(model, args, train_dataset=texts(), eval_dataset=texts(4), **extra)


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))


def loss_of(trainer):
    return trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(("stage", "route"), [(2, arguments), (3, unedited_arguments)])
def test_several_trainers_have_the_same_weights(stage, route, tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        def run(config):
            def new(model):
                return trainer_of(route(tmp_path, config, **SHORT), model)

            def with_weights_of(model):
                (fresh := load(tiny)).load_state_dict(model.state_dict())
                return fresh

            model = load(tiny)
            first = new(model)
            first.train()
            second = new(model)
            seen = [loss_of(second if config else first)]  # DDP cannot follow an evaluation.
            first.train()  # With its optimizer's state.
            second.train()
            seen += [loss_of(first), loss_of(second)]
            if config:
                with pytest.raises(RuntimeError, match=r"was freed.*trainer\.optimizer = None"):
                    first.train()
            else:  # Accelerate wraps no model in DDP that it has evaluated.
                first = new(model := with_weights_of(model))
            first.optimizer = None
            first.train()
            seen.append(loss_of(first))
            adapted = new(with_lora(model if config else with_weights_of(model)))
            adapted.train()
            seen += [loss_of(adapted), loss_of(first if config else adapted)]
            with shardline.zero.GatheredParameters([*adapted.model.parameters()], modifier_rank=0):
                adapted.model = adapted.model.merge_and_unload()
            return [*seen, loss_of(adapted)]

        expected = run(None)
        assert run(config_of(stage)) == pytest.approx(expected, rel=2e-5)


def test_no_optimizer_starts_anew_unasked(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        def new(model, **extra):
            return trainer_of(arguments(tmp_path, config_of(2), **SHORT), model, **extra)

        model = load(tiny)
        given = torch.optim.Adam(model.parameters()), None
        first = new(model, optimizers=given)
        first.train()
        with pytest.raises(RuntimeError, match="belongs to the engine of another Trainer"):
            new(model, optimizers=(first.optimizer, None)).train()
        with pytest.raises((RuntimeError, ValueError), match="has freed the state"):
            new(model, optimizers=given).train()

        # One rank alone still has the Trainer whose engine could serve.
        first = new(model := load(tiny))
        first.train()
        expected = loss_of(first)
        first = first if rank == 0 else None
        assert loss_of(new(model)) == expected


def test_a_subclass_of_ours_gets_the_model_itself(tiny, tmp_path):
    class Own(hf.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            seen.append((model, self.deepspeed.config))
            return super().compute_loss(model, *args, **kwargs)

    seen = []

    @on_ranks(2)
    def _(rank):
        model = with_lora(load(tiny))
        trainer = trainer_of(arguments(tmp_path, config_of(3), **SHORT), model, Own)
        for action in (trainer.evaluate, trainer.train, trainer.evaluate):
            action()
        assert len(seen) == 6
        assert all(given is model and config is model.config for given, config in seen)
        assert trainer.deepspeed is trainer.engine


def test_arguments_may_change_after_they_are_built(tiny, tmp_path):
    changes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    changes |= {"max_grad_norm": 0.5}

    @on_ranks(2)
    def _(rank):
        plain = trainer_of(arguments(tmp_path, None, **SHORT | changes), load(tiny))
        plain.train()
        for route in ROUTES:
            for was_used in (False, True):
                args = route(tmp_path, {"zero_optimization": {"stage": 2 + was_used}}, **SHORT)
                if was_used:
                    trainer_of(args, load(tiny))
                vars(args).update(changes)
                trainer = trainer_of(args, load(tiny))
                trainer.train()
                assert history(trainer) == pytest.approx(history(plain), rel=2e-4)
        args = arguments(tmp_path, {"gradient_clipping": 1.0}, **SHORT)
        args.max_grad_norm = 0.5
        with pytest.raises(ValueError, match=r"'gradient_clipping' is 1\.0, but max_grad_norm"):
            trainer_of(args, load(tiny))


def test_inputs_are_cast_only_for_a_16_bit_section(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1).bfloat16()

        def forward(self, x, labels):
            self.dtypes = x.dtype, labels.dtype
            return {"loss": (self.layer(x).float() - labels).pow(2).mean()}

    rows = [{"x": torch.ones(4).bfloat16(), "labels": torch.ones(1).double()}] * 8

    @on_ranks(2)
    def _(rank):
        for route in ROUTES:
            for bf16, labels in ((False, torch.float64), (True, torch.bfloat16)):
                args = route(tmp_path, config_of(2), bf16=bf16, use_cpu=True, **SHORT)
                transformers.Trainer(model := Model(), args, train_dataset=rows).train()
                assert model.dtypes == (torch.bfloat16, labels)
                assert pickle.loads(pickle.dumps(args)).bf16 == bf16


@pytest.mark.parametrize("own_backend", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_ranks_may_wait_for_each_other_in_on_save(own_backend, tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        if own_backend:
            dist.barrier()
            dist.destroy_process_group()
            store = dist.FileStore(str(tmp_path / "store"), 2)
            dist.init_process_group("shardline", store=store, rank=rank, world_size=2)

        class Saver(transformers.TrainerCallback):
            def on_save(self, args, state, control, model, **_):
                model.save_pretrained(tmp_path / "all", is_main_process=rank == 0)
                dist.barrier()
                if rank == 0:
                    model.save_pretrained(tmp_path / "one")
                dist.broadcast_object_list(["saved"])
                if rank == 0:
                    model.save_pretrained(tmp_path / "again")
                trainer.save_model(tmp_path / "trainer")
                with shardline.zero.GatheredParameters(list(model.parameters())):
                    trainer.accelerator.wait_for_everyone()
                self.loss = loss_of(trainer)

        config = auto_config(Setup(3, 2, "copying"), timeout_s=60)
        args = unedited_arguments(tmp_path, config, **SHORT | {"save_strategy": "steps"})
        trainer = trainer_of(args, load(tiny), callbacks=[saver := Saver()])
        trainer.train()
        assert saver.loss == loss_of(trainer)

    expected = load(tmp_path / "checkpoint-2").state_dict()
    for name in ("all", "one", "again", "trainer"):
        torch.testing.assert_close(load(tmp_path / name).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.cpu_only
def test_the_devices_must_agree_and_the_users_switch_stays(tiny, tmp_path):
    @on_ranks(1)
    def _(rank):
        for own in ({"transport": "shm"}, {"transport": "gloo"}, {"share_memory": True}):
            config = {"zero_optimization": {"stage": 1}, "shardline": own}
            args = unedited_arguments(tmp_path, config, **SHORT)
            with (
                mock.patch.object(type(args), "device", torch.device("cuda", 0)),
                pytest.raises(ValueError, match=f"{next(iter(own))}' puts.*use_cpu=True"),
            ):
                trainer_of(args, load(tiny))
        args = arguments(tmp_path, {"zero_optimization": {"stage": 1}}, **SHORT)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "1"
        trainer_of(args, load(tiny))
        assert "ACCELERATE_USE_DEEPSPEED" in os.environ


def test_what_a_user_is_told_about_saving(tiny, tmp_path, caplog):
    key = "stage3_gather_16bit_weights_on_model_save"

    @on_ranks(2)
    def _(rank):
        logging.getLogger("shardline").addHandler(caplog.handler)
        config = config_of(3)
        config["zero_optimization"][key] = False  # As `accelerate launch` adds it.
        trainer = trainer_of(unedited_arguments(tmp_path, config, **SHORT), load(tiny))
        transformers.utils.logging.enable_progress_bar()
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            trainer.save_model()
        assert "0it" not in shown.getvalue()
        assert key not in caplog.text and key in trainer.engine.config["zero_optimization"]
        if rank == 0:
            with pytest.raises(RuntimeError, match="every rank must call `save_model`"):
                trainer.save_model()
        else:
            with pytest.raises(RuntimeError):
                trainer.engine(torch.tensor([[1]]))
