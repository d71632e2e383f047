"""`ShardlineStrategy`, against Lightning's own DDP strategy on the same ranks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning_runs import (
    COPYING,
    Alternating,
    Late,
    Manual,
    Net,
    Thaw,
    Whole,
    assert_close,
    data,
    ddp,
    fit,
    outcome,
    sharded,
    trainer_with,
    weights,
)
from ranks import Setup, on_ranks

from shardline._lightning import checkpoints
from shardline._plain.checkpoints import loop_of
from shardline.lightning import ShardlineStrategy, consolidate_checkpoint


def scaling():
    """On the CPU, the flag "16-mixed" gives bf16. The scale is too large at first."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "max_epochs": 3}


CASES = {
    "plain": dict,
    "norm": lambda: {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
    "value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "buffers": lambda: {"make": lambda: Net(norm=True)},
    "late": lambda: {"make": Late},
    "whole": lambda: {"make": Whole, "max_epochs": 3},
    "manual": lambda: {"make": Manual},
    "two optimizers": lambda: {"make": Alternating},
    # DDP never averages what was frozen at first, so here the ranks have the same data.
    "thawing": lambda: {
        "callbacks": [Thaw()],
        "enable_checkpointing": False,
        "use_distributed_sampler": False,
    },
    "bf16-mixed": lambda: {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
    "16-mixed": lambda: scaling() | {"gradient_clip_val": 0.1},
}
SETUPS = [COPYING, Setup(3, 2, "shared"), Setup(2, 2, "copying"), Setup(1, 2, "gloo")]


@pytest.mark.parametrize("names", [list(CASES)[i::3] for i in range(3)], ids=" ".join)
def test_it_gives_the_numbers_of_ddp(names):
    @on_ranks(2)
    def _(rank):
        for turn, name in enumerate(names):
            expected = outcome(reference := fit(ddp(), **CASES[name]()))
            for setup in (COPYING, SETUPS[1 + turn % 3]):
                trainer = fit(sharded(setup), **CASES[name]())
                assert_close(outcome(trainer), expected, f"{name}, {setup}")
                assert (
                    trainer.precision_plugin.state_dict() == reference.precision_plugin.state_dict()
                )
                if name == "late":
                    assert trainer.lightning_module.was_sharded == (setup.stage == 3)
            assert name != "16-mixed" or 2**10 < trainer.scaler.get_scale() < 2**20


def test_the_config_gives_it_replicas():
    @on_ranks(2)
    def _(rank):
        strategy = sharded()
        strategy._config["shardline"]["shard_size"] = 1
        trainer = fit(strategy, Late, gradient_clip_val=0.1)
        assert loop_of(trainer.lightning_module).session.runtime.mesh.replicas == 2
        assert_close(outcome(trainer), outcome(fit(ddp(), Late, gradient_clip_val=0.1)))


def test_true_precisions_train_as_ddp_with_master_weights():
    class WithMasters(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def on_train_start(self):
            self.masters = [param.detach().float() for param in self.parameters()]
            self.own = torch.optim.SGD(self.masters, 0.1)

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(Net.training_step(self, batch))
            for master, param in zip(self.masters, self.parameters(), strict=True):
                master.grad = param.grad.float()
            self.own.step()
            for master, param in zip(self.masters, self.parameters(), strict=True):
                param.data.copy_(master)

    class WithSgd(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    @on_ranks(2)
    def _(rank):
        for precision, dtype in (("bf16-true", torch.bfloat16), ("16-true", torch.float16)):
            expected = weights(fit(ddp(), WithMasters, precision=precision).lightning_module)
            found = weights(fit(sharded(), WithSgd, precision=precision).lightning_module)
            assert {value.dtype for value in found.values()} == {dtype}
            # DDP rounds the average of the gradients, which can move a weight by its last bit.
            assert_close(found, expected, precision, atol=torch.finfo(dtype).eps / 2)


def test_evaluation_before_and_after_training_with_uneven_batches(monkeypatch):
    class Gathering(Net):
        def on_predict_epoch_end(self):
            assert torch.is_inference_mode_enabled()
            self.all_gather(torch.ones(1))

    # The loops use inference mode with any backend but Gloo.
    monkeypatch.setattr(pl.loops.utilities, "_distributed_is_initialized", lambda: False)

    @on_ranks(2)
    def _(rank):
        results = []
        for strategy in (ddp, sharded):
            torch.manual_seed(rank)
            model, trainer = Gathering(), trainer_with(strategy(), enable_model_summary=True)
            found = [trainer.validate(model, data(), verbose=False)]
            trainer.fit(model, data(), data())
            found.append(trainer.test(model, data(), verbose=False))
            found.append(trainer.predict(model, data(count=9)))
            assert len(found[-1]) == 2 - rank
            found.append(trainer_with(strategy()).predict(model, data(count=9)))
            (again := trainer_with(strategy())).fit(model, data())
            results.append((found, outcome(again)))
        assert_close(*results)


def saver(directory, **arguments):
    usual = {"monitor": "loss", "save_top_k": 2, "save_last": True, "filename": "{epoch}"}
    return {"callbacks": [ModelCheckpoint(directory, **usual | arguments)]}


def test_checkpoints_resume_on_any_ranks_and_load_in_one_process(tmp_path):
    run, plain = tmp_path / "run", tmp_path / "ddp"

    @on_ranks(2)
    def _(rank):
        expected = fit(ddp(), Late, max_epochs=5).lightning_module
        fit(ddp(), Late, max_epochs=3, **saver(plain))
        trainer = fit(sharded(), Late, max_epochs=3, **saver(run))
        dist.barrier()
        assert sorted(os.listdir(run)) == sorted(os.listdir(plain)) and len(os.listdir(run)) == 3
        assert len(list(run.glob("last.ckpt/shard-*"))) == 2
        trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
        torch.save((weights(trainer.model), weights(expected)), tmp_path / f"{rank}.pt")

        best = trainer.checkpoint_callback.best_model_score.item()
        with torch.no_grad():
            trainer.model.last.bias.add_(1)
        assert_close(trainer.test(dataloaders=data(), ckpt_path="best")[0]["loss"], best)
        trainer.save_checkpoint(tmp_path / "after_test.ckpt")
        for path in (tmp_path / "weights.ckpt", run / "last.ckpt"):
            found = trainer_with(sharded()).test(Late(), data(), ckpt_path=path, verbose=False)
            assert_close(found[0]["loss"], best)

        # The last resumes a run of DDP's in its own directory, so directories replace its files.
        for path, more in ((run / "last.ckpt", {}), ("last", saver(plain, save_last="link"))):
            resumed = fit(sharded(), Late, path, seed=7, max_epochs=5, **more)
            assert_close(weights(resumed.model), weights(expected), path)
        dist.barrier()
        assert sorted(os.listdir(plain)) == ["epoch=3.ckpt", "epoch=4.ckpt", "last.ckpt"]

    saved, expected = torch.load(tmp_path / "0.pt")

    @on_ranks(1)
    def _(rank):
        strategy = sharded(Setup(1, 1, "copying"))
        resumed = fit(strategy, Late, run / "last.ckpt", batch_size=8, seed=7, max_epochs=5)
        assert_close(weights(resumed.model), expected)

    whole = consolidate_checkpoint(run / "last.ckpt", tmp_path / "whole.ckpt")
    for file in (whole, tmp_path / "weights.ckpt"):
        assert_close(weights(Late.load_from_checkpoint(file)), saved, atol=0)
        assert b"shardline" not in file.read_bytes().replace(bytes(tmp_path), b"")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["two optimizers", "thawing", "16-mixed"])
def test_a_resumed_run_is_that_of_ddp(name, tmp_path):
    @on_ranks(2)
    def _(rank):
        results = []
        for strategy in (ddp, sharded):
            path = tmp_path / strategy.__name__
            fit(strategy(), **CASES[name]()).save_checkpoint(path)
            more = {"max_epochs": 4, "ckpt_path": path, "seed": 7}
            results.append(outcome(fit(strategy(), **CASES[name]() | more)))
        assert_close(*results)


def test_hooks_may_edit_a_checkpoints_weights(tmp_path):
    class Editing(Net):
        strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["first.weight"]
            checkpoint["state_dict"]["last.bias"] = torch.ones(3)
            checkpoint["copy"] = self.last.weight.detach()

        def on_load_checkpoint(self, checkpoint):
            doubled = {"last.weight": 2 * checkpoint["copy"]}
            checkpoint["state_dict"] = checkpoint["state_dict"] | doubled

    class Patching(Net):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = checkpoint["state_dict"] | {"last.bias": torch.ones(3)}

    @on_ranks(2)
    def _(rank):
        results = []
        for strategy in (ddp, sharded):
            fit(strategy()).save_checkpoint(path := tmp_path / f"{strategy.__name__}.ckpt")
            found = [outcome(fit(strategy(), Patching, path, max_epochs=3))]
            trainer = fit(strategy(), Editing)
            for weights_only in (False, True):  # The second replaces the first.
                trainer.save_checkpoint(path := tmp_path / strategy.__name__, weights_only)
                torch.manual_seed(9)
                trainer_with(strategy()).validate(model := Editing(), data(), path, verbose=False)
                found.append(weights(model))
            results.append(found)
        assert_close(*results)


def test_a_resume_keeps_what_callbacks_load_and_shows_them_the_weights(tmp_path):
    class Writing(pl.Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            module.losses.append(module.last.weight.sum().item())
            with torch.no_grad():
                module.last.weight.mul_(2)

    def callbacks(name, path):
        chosen = Writing() if name == "writing" else pl.callbacks.WeightAveraging()
        saving = pl.callbacks.LambdaCallback(
            on_train_epoch_end=lambda t, _: t.save_checkpoint(path)
        )
        return {"callbacks": [chosen, saving], "enable_checkpointing": False}

    @on_ranks(2)
    def _(rank):
        for name in ("writing", "averaging"):
            results = []
            for strategy in (ddp, sharded):
                fit(strategy(), **callbacks(name, path := tmp_path / strategy.__name__))
                resumed = fit(strategy(), Net, path, seed=7, max_epochs=3, **callbacks(name, path))
                results.append(outcome(resumed))
            assert_close(*results, name)


def test_master_weights_survive_a_resume(tmp_path):
    @on_ranks(2)
    def _(rank):
        expected = fit(sharded(), precision="bf16-true", max_epochs=3).model
        fit(sharded(), precision="bf16-true").save_checkpoint(path := tmp_path / "a.ckpt")
        resumed = fit(sharded(), Net, path, seed=7, precision="bf16-true", max_epochs=3)
        assert_close(weights(resumed.model), weights(expected), atol=0)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(model, directory, *_, **__):
        directory.mkdir(exist_ok=True)
        raise OSError("no room")

    monkeypatch.setattr(checkpoints, "save_checkpoint", fail)

    @on_ranks(1)
    def _(rank):
        trainer = fit(sharded(), max_epochs=1)
        for path in (tmp_path / "a.ckpt", tmp_path / ".no_tag.ckpt"):
            path.write_text("old")
            with pytest.raises(OSError, match="no room"):
                trainer.save_checkpoint(path)
            assert path.read_text() == "old"


def test_the_tuner_leaves_the_model_as_it_was(tmp_path):
    @on_ranks(2)
    def _(rank):
        results = []
        for strategy in (ddp, sharded):
            torch.manual_seed(0)
            model, trainer = Net(), trainer_with(strategy(), default_root_dir=tmp_path)
            found = Tuner(trainer).lr_find(model, data(), num_training=5, update_attr=False)
            trainer.fit(model, data())
            results.append((found.results, weights(model)))
        assert_close(*results)


def test_bad_input_names_the_cause(tmp_path):
    @on_ranks(1)
    def _(rank):
        for message, strategy, arguments in [
            ("64-true", sharded(), {"precision": "64-true"}),
            ("AsyncCheckpointIO", sharded(), {"plugins": [AsyncCheckpointIO()]}),
            ("async_save", ShardlineStrategy(config={"shardline": {"async_save": True}}), {}),
            ("gradient_clip_val", ShardlineStrategy(config={"gradient_clipping": 1}), {}),
            ("`stage` must be", ShardlineStrategy(4), {}),
        ]:
            with pytest.raises(ValueError, match=message):
                fit(strategy, **arguments)
        trainer = fit(sharded())
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        with pytest.raises(ValueError, match="is of another model"):
            fit(sharded(), lambda: Net(width=7), tmp_path / "a.ckpt")
        with pytest.raises(ValueError, match="is a URL"):
            trainer.save_checkpoint("nothing://a.ckpt")
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine/notes").touch()
        with pytest.raises(ValueError, match="mine"):
            trainer.save_checkpoint(tmp_path / "mine", weights_only=True)
        assert (tmp_path / "mine/notes").exists()


def test_the_other_packages_trainer_says_which_it_is_for():
    import pytorch_lightning

    with pytest.raises(ValueError, match="For that of pytorch_lightning, import that package"):
        pytorch_lightning.Trainer(strategy=ShardlineStrategy())


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_example_starts_its_own_ranks_and_resumes_under_torchrun(tmp_path):
    """The second run is a copy for pytorch_lightning."""
    example = Path("examples/lightning_module.py")
    text = example.read_text().replace(
        "import lightning\n", "import pytorch_lightning as lightning\n"
    )
    (copy := tmp_path / "other.py").write_text(
        text.replace("lightning.pytorch", "pytorch_lightning")
    )
    common = ["--devices", 2, "--directory", tmp_path / "run"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    first = python(example, *common, "--epochs", 1)
    second = python(*torchrun, "--nproc-per-node", 2, copy, *common, "--epochs", 3)
    pattern = r"after (\d+) steps the best loss is ([\d.]+)"
    (steps, loss), (more, lower) = (re.search(pattern, out).groups() for out in (first, second))
    assert (steps, more) == ("8", "24") and float(lower) < float(loss) < 0.5
    assert "Epoch 0" not in second and "Epoch 2" in second
