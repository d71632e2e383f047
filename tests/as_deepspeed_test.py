"""The alias, `shardline as-deepspeed`, and the examples that run under it."""

import contextlib
import copy
import importlib
import importlib.metadata
import importlib.util
import json
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
import types

import pytest
import torch
from parity import mlp, randn
from ranks import Setup, as_torchrun, on_ranks

import shardline
from shardline._alias import environment, finder
from shardline._cli.main import main

SHARDLINE = [sys.executable, "-m", "shardline"]


def start(*command, first=(), alias=False):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*first, *sys.path]))}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"} | (environment.variables(variables) if alias else {})
    return subprocess.run(
        command, env=variables, capture_output=True, text=True, check=False, timeout=500
    )


@pytest.fixture
def installed(tmp_path):
    """A directory with what looks like the real DeepSpeed."""
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("is_real = True")
    (tmp_path / "deepspeed/pipe.py").touch()
    (tmp_path / "deepspeed-0.1.dist-info").mkdir()
    (tmp_path / "deepspeed-0.1.dist-info/METADATA").write_text("Name: deepspeed\nVersion: 0.1\n")
    return tmp_path


@pytest.mark.parametrize("real", ["absent", "installed", "imported"])
def test_modules_and_metadata(real, installed):
    @on_ranks(1)
    def _(rank):
        assert importlib.util.find_spec("deepspeed") is None  # `import shardline` leaves it alone.
        if real != "absent":
            sys.path.insert(0, str(installed))
        if real == "imported":
            importlib.import_module("deepspeed.pipe")
        finder.install()
        finder.install()
        assert importlib.metadata.version("deepspeed") == finder.VERSION
        assert importlib.metadata.metadata("DeepSpeed")["Summary"].startswith("Shardline")
        assert not list(importlib.metadata.distributions(name="deepspeed", path=["elsewhere"]))
        assert importlib.util.find_spec("deepspeed") and "deepspeed" not in sys.modules

        deepspeed = importlib.import_module("deepspeed")
        assert deepspeed.__version__ == finder.VERSION != shardline.__version__
        assert deepspeed.DeepSpeedEngine is shardline.DeepSpeedEngine
        public = [name for name in sys.modules if re.fullmatch(r"shardline(\.[a-z]\w*)+", name)]
        assert "shardline.runtime.zero.partition_parameters" in public
        for name in public:
            theirs = name.replace("shardline", "deepspeed")
            assert importlib.import_module(theirs) is sys.modules[name]
            assert importlib.util.find_spec(theirs).name == sys.modules[name].__name__ == name
        for name in ("pipe", "utils.absent", "runtime.absent", "_session"):
            with pytest.raises(ModuleNotFoundError, match=f"Shardline .* 'deepspeed.{name}'"):
                importlib.import_module(f"deepspeed.{name}")
        with pytest.raises(ModuleNotFoundError, match="torch's context_parallel or an all-to-all"):
            importlib.import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")


def test_the_engines_config():
    @on_ranks(1)
    def _(rank):
        model, config = mlp(), Setup(3, 1, "copying").config()
        model.config = types.SimpleNamespace(use_cache=True)
        finder.install()
        engine = shardline.initialize(model=model, config=config)[0]
        assert engine.config is model.config
        assert shardline.initialize(model=mlp(), config=config)[0].config == config
        engine.destroy()
        engine = importlib.import_module("deepspeed").initialize(model=model, config=config)[0]
        assert engine.config == json.loads(json.dumps(engine.config)) == config
        assert pickle.loads(pickle.dumps(engine.config)) == copy.deepcopy(engine.config) == config
        assert engine.config.use_cache and not hasattr(engine.config, "absent")
        engine.config.use_cache = False
        assert not model.config.use_cache
        engine.config.update({"width": 2, "steps_per_print": 5})
        assert vars(model.config) == {"use_cache": False, "width": 2}
        assert engine.config["steps_per_print"] == 5
        engine.config = {"depth": 3}
        assert model.config == {"depth": 3} and engine.config["depth"] == 3


def test_a_model_may_have_an_engine_that_only_evaluates():
    @on_ranks(2)
    def _(rank):
        finder.install()
        initialize = importlib.import_module("deepspeed").initialize
        model, config, inputs = mlp(), Setup(3, 2, "copying").config(), randn(0, 4, 13)
        plain = copy.deepcopy(model)
        before = initialize(model=model, config=config)[0]
        training = config | {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
        engine = initialize(model=model, config=training)[0]
        after = initialize(model=model, config=config)[0]
        engine.backward(engine(inputs).sum())
        engine.step()
        plain(inputs).sum().backward()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        with torch.no_grad():
            torch.testing.assert_close([before(inputs), after(inputs)], [plain(inputs)] * 2)
        with pytest.raises(ValueError, match="did you mean"):
            initialize(model=model, config=training | {"gradient_cliping": 1})
        engine(inputs)
        later = initialize(model=torch.nn.Sequential(model), config=training)[0]
        torch.testing.assert_close(later(inputs), plain(inputs))
        with pytest.raises(RuntimeError, match="by a later engine"):
            engine(inputs)


PROBE = """
import importlib.metadata, importlib.util, sitecustomize, sys
print(importlib.util.find_spec("deepspeed").origin, importlib.metadata.version("deepspeed"))
print(sitecustomize.OWNER, "torch" in sys.modules, "shardline" in sys.modules)
"""


def test_a_shell_script_and_its_children(installed):
    (installed / "sitecustomize.py").write_text("OWNER = 'user'")
    script = '"$0" -c "$1"; grep SigIgn /proc/self/status; echo "$2"; kill -USR1 $$'
    command = ["as-deepspeed", "sh", "-c", script, sys.executable, PROBE, "--help $x"]
    done = start(*SHARDLINE, *command, first=[installed])
    found, hidden, ignored, argument = done.stdout.splitlines()
    assert (found, hidden) == (f"None {finder.VERSION}", "user False False")
    assert not int(ignored.split()[1], 16) >> (signal.SIGPIPE - 1) & 1
    assert (argument, done.stderr, done.returncode) == ("--help $x", "", -signal.SIGUSR1)


def test_a_python_without_shardline_keeps_its_deepspeed(installed):
    variables = environment.variables({"PYTHONPATH": str(installed)})
    assert environment.variables(variables) == variables
    # With no site-packages, it has Shardline nowhere.
    code = "import sitecustomize, deepspeed; print(deepspeed.is_real)"
    assert subprocess.check_output([sys.executable, "-S", "-c", code], env=variables) == b"True\n"


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ([], 2, "as-deepspeed needs a command"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        (["{}/train.py"], 126, "Permission denied. Put `python` before a script"),
    ],
)
def test_a_command_that_cannot_run(command, code, message, tmp_path):
    (tmp_path / "train.py").touch()

    @on_ranks(1)
    def _(rank):
        with open(tmp_path / "errors", "w") as file, contextlib.redirect_stderr(file):
            assert main(["as-deepspeed", *(word.format(tmp_path) for word in command)]) == code

    assert message in (tmp_path / "errors").read_text()


def under_ddp(script, arguments, output):
    @on_ranks(2)
    def _(rank):
        as_torchrun()
        os.environ["ACCELERATE_USE_CPU"] = "true"
        sys.argv = [script, *arguments]
        with (
            open(output if rank == 0 else os.devnull, "w") as file,
            contextlib.redirect_stdout(file),
        ):
            runpy.run_path(script, run_name="__main__")

    return output.read_text()


def test_the_accelerate_example_under_accelerate_launch(tmp_path):
    script = "examples/accelerate_plugin.py"
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port=0"]
    flags = ["--use_deepspeed", "--zero_stage=3", "--gradient_clipping=1.0", "--num_processes=2"]
    done = start(*launch, *flags, script, alias=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stands in for DeepSpeed") == 1
    ours, theirs = (
        [float(loss) for loss in re.findall(r"loss (\S+)", text)]
        for text in (done.stdout, under_ddp(script, [], tmp_path / "ddp"))
    )
    assert len(ours) == 3 and ours == pytest.approx(theirs, rel=2e-4)


def test_the_trainer_example_under_the_deepspeed_launcher(tmp_path):
    import transformers

    kind = transformers.LlamaForCausalLM
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 1}
    torch.manual_seed(0)
    kind(transformers.LlamaConfig(vocab_size=100, **sizes)).save_pretrained(tmp_path / "tiny")
    script, config = "examples/trainer.py", "--deepspeed=examples/ds_config.json"
    flags = [
        "--learning_rate=1e-3",
        "--adam_epsilon=1e-3",
        "--max_steps=4",
        "--logging_steps=1",
        "--save_strategy=no",
    ]
    flags.append(f"--model={tmp_path}/tiny")
    ours = f"--output_dir={tmp_path}/ours"
    done = start("deepspeed", "--num_gpus=2", script, config, ours, *flags, alias=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stands in for DeepSpeed") == 1
    assert transformers.Trainer  # The ranks need not each import it.
    under_ddp(script, [f"--output_dir={tmp_path}/ddp", "--use_cpu", *flags], tmp_path / "log")

    def result(name):
        logs = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        losses = [log["loss"] for log in logs[:4]]
        return losses, kind.from_pretrained(tmp_path / name)(torch.arange(16)[None]).logits

    torch.testing.assert_close(result("ours"), result("ddp"), rtol=2e-4, atol=1e-4)
