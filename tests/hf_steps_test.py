"""A Trainer's callbacks and subclasses take part in a step as in transformers' own."""

import pytest
import torch
import transformers
from hf_runs import arguments, auto_config, history, load, make_trainer, save_tiny_model, texts
from ranks import Setup, on_ranks

from shardline import hf


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def test_callbacks_see_and_change_the_clipped_gradients(tiny, tmp_path):
    class Meddler(transformers.TrainerCallback):
        def __init__(self):
            self.seen = []

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            layers = model.transformer
            self.seen.append([float(param.grad.norm()) for param in model.parameters()])
            layers.wte.weight.grad.mul_(30)  # Nothing clips it again.
            layers.wpe.weight.grad = None
            layers.ln_f.bias.grad[:5] = 0
            if state.global_step == 1:
                model.zero_grad()

        def on_optimizer_step(self, args, state, control, model, **_):
            self.seen.append(
                [float(p.grad.norm()) for p in model.parameters() if p.grad is not None]
            )

    @on_ranks(3)
    def _(rank):
        def run(config):
            settings = {"max_steps": 3, "eval_strategy": "no", "save_strategy": "no"}
            args = arguments(tmp_path, config, max_grad_norm=0.3, warmup_steps=0, **settings)
            trainer = make_trainer(args, load(tiny), callbacks=[meddler := Meddler()])
            trainer.train()
            weights = [param.clone() for param in trainer.model.parameters()]
            return meddler.seen, list(history(trainer).values()), weights

        expected = run(None)
        result = run(auto_config(Setup(3, 3, "copying")))
        torch.testing.assert_close(result, expected, rtol=2e-4, atol=2e-5)


class OwnBackward:
    """It also leaves a whole window out."""

    def training_step(self, model, inputs, *_):
        if self.state.global_step == 1:
            return torch.tensor(0.0)
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) / 2
        loss.backward()
        return loss.detach()


class ExtraBackward:
    def compute_loss(self, model, inputs, **kwargs):
        (3 * super().compute_loss(model, inputs, **kwargs)).backward()
        return super().compute_loss(model, inputs, **kwargs)


def test_a_subclass_may_run_backward_passes_of_its_own(tiny, tmp_path):
    @on_ranks(2)
    def _(rank):
        def run(mixin, config):
            settings = {"max_steps": 3, "eval_strategy": "no", "save_strategy": "no"}
            settings |= {"gradient_accumulation_steps": 2, "optim": "sgd", "max_grad_norm": 100}
            kind = type("Own", (mixin, hf.Trainer if config else transformers.Trainer), {})
            trainer = kind(
                load(tiny), arguments(tmp_path, config, **settings), train_dataset=texts()
            )
            trainer.train()
            return [param.clone() for param in trainer.model.parameters()]

        for mixin in (OwnBackward, ExtraBackward):
            expected = run(mixin, None)
            result = run(mixin, auto_config(Setup(3, 2, "copying")))
            torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("path", ["shared", "copying"])
def test_rank_0_alone_may_read_weights_in_a_save(path, tiny, tmp_path):
    def save_own(model, file):
        with torch.no_grad():
            logits = model(torch.tensor([[1, 2, 3]])).logits
        torch.save([logits, model.transformer.h[1].state_dict()], tmp_path / file)

    class Saver(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                save_own(model, f"callback{bool(args.deepspeed)}")

    class OwnSave:
        def _save(self, *args, **kwargs):
            save_own(self.model, f"method{bool(self.args.deepspeed)}")
            super()._save(*args, **kwargs)

    @on_ranks(2)
    def _(rank):
        for config in (None, auto_config(Setup(3, 2, path))):
            kind = type("Own", (OwnSave, hf.Trainer if config else transformers.Trainer), {})
            args = arguments(tmp_path / str(bool(config)), config, eval_strategy="no", save_steps=5)
            kind(load(tiny), args, train_dataset=texts(), callbacks=[Saver()]).train()

    for name in ("callback", "method"):
        ours, theirs = (torch.load(tmp_path / f"{name}{on}") for on in (True, False))
        torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-5)
