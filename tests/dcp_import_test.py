"""`shardline checkpoint import` on the distributed checkpoints that FSDP2 writes."""

import functools
import json
import os
import pickle
import shutil
import types
import weakref

import hf_runs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from parity import randn
from plain_loops import loop_config
from ranks import Setup, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import lr_scheduler

import shardline
from shardline._checkpoint.dcp_files import DcpFolder
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._cli.main import main

STEPS, WINDOW = (
    3,
    6,
)  # The run saves after STEPS, and goes on for as many. A step has WINDOW batches.
OPTIMIZERS = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01),
    "SGD": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.5),
    "amsgrad": functools.partial(torch.optim.Adam, lr=0.01, amsgrad=True),
    "NAdam": functools.partial(torch.optim.NAdam, lr=0.01),
}
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


class Net(nn.Module):
    """On three ranks the shards are uneven, and one rank has nothing of `last`."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.first = nn.Linear(7, 7)
        self.tied = nn.Linear(7, 7, bias=False)
        self.tied.weight = self.first.weight
        self.last = nn.Linear(7, 2)
        self.register_buffer("shift", torch.randn(2))
        self.register_buffer("equal", self.shift.clone())

    def forward(self, seed):
        hidden = self.frozen(randn(seed, 4, 5).to(self.shift.device))
        output = self.last(self.tied(self.first(hidden).tanh()).tanh()) + self.shift * self.equal
        return (output - randn(seed + 1000, 4, 2).to(output.device)).square().mean()


def halved(step, every):
    return 0.5 ** (step // every)


def optimizer_and_scheduler(model, kind):
    """Two of the groups have equal settings, so the flattened form does not tell them apart."""
    groups = [
        {"params": [model.last.bias], "weight_decay": 0.0},
        {"params": [model.first.weight, model.last.weight], "weight_decay": 0.1},
        {"params": [model.first.bias], "weight_decay": 0.0},
    ]
    optimizer = OPTIMIZERS[kind](groups)
    if kind == "SGD":
        return optimizer, lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return optimizer, lr_scheduler.LambdaLR(optimizer, functools.partial(halved, every=2))


def batches(step):
    return range(step * WINDOW + dist.get_rank(), (step + 1) * WINDOW, dist.get_world_size())


def plain_step(step, model, optimizer, scheduler):
    for seed in batches(step):
        (model(seed) / len(batches(step))).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def save_layouts(directory, kind, model, optimizer, scheduler):
    weights, state = get_state_dict(model, optimizer)
    plain = {"model": weights, "optimizer": state, "scheduler": scheduler, "epoch": 7}
    dcp.save(plain, checkpoint_id=directory / kind)
    if kind != "AdamW":
        return
    app = {"app": {"model": weights, "optim": state, "lr_scheduler": scheduler.state_dict()}}
    flat = get_state_dict(model, optimizer, options=FLAT)[1]
    titan = weights | {"optimizer": flat, "lr_scheduler": scheduler, "train_state": {"step": 3}}
    average = {name: value * 2 for name, value in weights.items()}
    last = weights["last.weight"]  # As tensor parallelism would cut it.
    columns = {"last.weight": distribute_tensor(last.full_tensor(), last.device_mesh, [Shard(1)])}
    for name, contents in {
        "app": app,
        "titan": titan,
        "weights": weights | columns,
        "several": {"student": weights, "teacher": average, "a": state, "b": state},
        "numbered": {"model": weights, "optimizer": optimizer.state_dict()},
    }.items():
        dcp.save(contents, checkpoint_id=directory / name)

    PartialState(cpu=True)  # Accelerate's logger needs it.
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = types.SimpleNamespace(process_index=dist.get_rank(), num_processes=3)
    save_fsdp_model(plugin, accelerator, model, directory / "trainer")
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, directory / "trainer")
    if dist.get_rank() == 0:
        torch.save(scheduler.state_dict(), directory / "trainer/scheduler.pt")
        (directory / "trainer/trainer_state.json").write_text(json.dumps({"global_step": STEPS}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints of unbroken runs with FSDP2, and those runs' weights then and at the end."""
    directory = tmp_path_factory.mktemp("fsdp")

    @on_ranks(3, stress=False)
    def _(rank):
        mesh = init_device_mesh("cpu", (3,))
        for kind in OPTIMIZERS:
            torch.manual_seed(0)
            model = Net()
            for module in (model.last, model):
                fully_shard(module, mesh=mesh)
            optimizer, scheduler = optimizer_and_scheduler(model, kind)
            for step in range(2 * STEPS):
                plain_step(step, model, optimizer, scheduler)
                if step + 1 == STEPS:
                    save_layouts(directory, kind, model, optimizer, scheduler)
                if (step + 1) % STEPS == 0:
                    entries = model.state_dict().items()
                    whole = {k: getattr(v, "full_tensor", v.clone)() for k, v in entries}
                    torch.save(whole, directory / f"{kind}-{step + 1}-{rank}.pt")

    return directory


@pytest.fixture
def convert(capfd, tmp_path):
    def convert(source, *arguments, code=0, to="out"):
        command = ["checkpoint", "import", source, tmp_path / to, *arguments]
        assert main(list(map(str, command))) == code
        output = capfd.readouterr()
        assert code == 0 or (
            output.err.count("\n") == 1 and not (tmp_path / to / "latest").exists()
        )
        return output.out + output.err

    return convert


def start(kind, stage):
    torch.manual_seed(1)
    model = Net()
    optimizer, scheduler = optimizer_and_scheduler(model, kind)
    config = Setup(stage, 2, "copying").config(gradient_accumulation_steps=WINDOW // 2)
    return shardline.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


def assert_has(model, file, tolerance):
    state = {k: v.detach().clone().cpu() for k, v in model.state_dict().items()}
    torch.testing.assert_close(state, torch.load(file), rtol=0, atol=tolerance)


def test_a_run_of_fsdp_goes_on_from_each_layout_on_other_ranks(saved, convert, tmp_path):
    layouts = dict.fromkeys(("app", "titan", "trainer"), "AdamW") | {k: k for k in OPTIMIZERS}
    for name in layouts:
        facts = json.loads(convert(saved / name, "--json", to=name))
        assert facts["optimizer"] and facts["left_out"] == []
    assert "load_module_only" in convert(saved / "weights", to="weights")
    convert(saved / "numbered", "--optimizer-key", "none", to="numbered")
    convert(saved / "several", "--optimizer-key", "b", "--model-key", "student", to="several")
    assert (tmp_path / "trainer/trainer_state.json").exists()

    @on_ranks(2)
    def _(rank):
        for turn, (name, kind) in enumerate(layouts.items()):
            engine = start(kind, 3 - turn % 3)
            client_state = engine.load_checkpoint(tmp_path / name)[1]
            assert_has(engine.module, saved / f"{kind}-{STEPS}-0.pt", 0)
            assert engine.global_steps == (0 if kind == "SGD" else STEPS)  # SGD counts none.
            assert client_state.get("epoch") == (7 if name == kind else None)
            assert client_state.get("train_state") == ({"step": 3} if name == "titan" else None)
            for step in range(STEPS, 2 * STEPS):
                for seed in batches(step):
                    engine.backward(engine(seed))
                    engine.step()
            assert_has(engine.module, saved / f"{kind}-{2 * STEPS}-0.pt", 1e-6)
        model = Net()
        optimizer, scheduler = optimizer_and_scheduler(model, "AdamW")
        shardline.shard(model, optimizer, config=loop_config(Setup(3, 2, "copying")))
        shardline.load_checkpoint(model, tmp_path / "titan", scheduler=scheduler)
        for step in range(STEPS, 2 * STEPS):
            plain_step(step, model, optimizer, scheduler)
        assert_has(model, saved / f"AdamW-{2 * STEPS}-0.pt", 1e-6)
        for name in ("weights", "numbered", "several"):
            engine = start("AdamW", 3)
            engine.load_checkpoint(tmp_path / name, load_module_only=True)
            assert_has(engine.module, saved / f"AdamW-{STEPS}-0.pt", 0)
        with pytest.raises(ValueError, match="no optimizer state"):
            engine.load_checkpoint(tmp_path / "weights")
        with pytest.raises(ValueError, match="the optimizer NAdam"):
            engine.load_checkpoint(tmp_path / "NAdam")
        with pytest.raises(ValueError, match="shardline checkpoint import"):
            engine.load_checkpoint(saved / "app")


def test_the_trainer_resumes_from_an_import(convert, tmp_path):
    """The Trainer has FSDP2 only on GPUs, so a run with DDP writes the two folders here."""
    tiny, checkpoint = hf_runs.save_tiny_model(tmp_path / "tiny"), tmp_path / "old/checkpoint-2"

    class Save(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **_):
            weights, moments = get_state_dict(model, optimizer.optimizer)
            directory = tmp_path / f"old/checkpoint-{state.global_step}"
            dcp.save({"model": weights}, checkpoint_id=directory / "pytorch_model_fsdp_0")
            dcp.save({"optimizer": moments}, checkpoint_id=directory / "optimizer_0")

    @on_ranks(2)
    def _(rank):
        arguments = hf_runs.arguments(tmp_path / "old", None, max_steps=4)
        (trainer := hf_runs.make_trainer(arguments, hf_runs.load(tiny), callbacks=[Save])).train()
        torch.save(hf_runs.history(trainer), tmp_path / f"{rank}.pt")

    convert(checkpoint, to="new/checkpoint-2")

    @on_ranks(2)
    def _(rank):
        config = hf_runs.auto_config(Setup(3, 2, "copying"))
        arguments = hf_runs.arguments(tmp_path / "new", config, max_steps=4)
        trainer = hf_runs.make_trainer(arguments, hf_runs.load(tiny))
        trainer.train(resume_from_checkpoint=True)
        expected = torch.load(tmp_path / "0.pt")
        torch.testing.assert_close(hf_runs.history(trainer), expected, rtol=1e-5, atol=1e-5)


def test_it_holds_one_tensor_at_a_time(saved, convert, monkeypatch):
    read, alive, counts = DcpFolder.read, [], []

    def counting(folder, value):
        result = read(folder, value)
        if value.array is not None:
            alive.append(weakref.ref(result.untyped_storage()))
            counts.append(sum(storage() is not None for storage in alive))
        return result

    monkeypatch.setattr(DcpFolder, "read", counting)
    convert(saved / "AdamW")
    assert len(counts) > 16 and max(counts) == 1


def test_each_of_torchs_optimizers_is_known_by_its_settings(convert, tmp_path):
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    for kind in set(kinds) - {torch.optim.Optimizer}:
        model = nn.Linear(2, 2, bias=False)
        groups = [kind(model.parameters()).param_groups[0] | {"params": ["weight"]}]
        contents = {"model": model.state_dict(), "optim": {"param_groups": groups}}
        dcp.save(contents, checkpoint_id=(source := tmp_path / "in" / kind.__name__), no_dist=True)
        if kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
            assert "--optimizer-key none" in convert(source, code=2, to="refused")
            continue
        convert(source)
        found = OpenCheckpoint.open(tmp_path / "out").common["optimizer"]["type"]
        assert found == (None if kind.__name__ in ("Adam", "AdamW", "SGD") else kind.__name__)


def test_an_ambiguous_one_gets_the_choices(saved, convert):
    assert "'a', 'b' with --optimizer-key" in convert(saved / "several", code=2)
    text = convert(saved / "several", "--optimizer-key", "a", code=2)
    assert "'student', 'teacher' with --model-key" in text
    assert "It has 'app.model'" in convert(saved / "app", "--model-key", "model", code=2)
    assert "get_state_dict" in convert(saved / "numbered", code=2)
    assert "one of its directories: AdamW" in convert(saved, code=2)
    assert "no model's weights" in convert(saved / "trainer/optimizer_0", code=2)


def edit_index(folder, edit):
    index = pickle.loads((folder / ".metadata").read_bytes())
    edit(index)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def flip_a_weight(folder):
    value = DcpFolder(folder).values["model", "last.bias"].read()[:1].numpy().tobytes()
    file = folder / "__0_0.distcp"
    assert file.read_bytes().count(value) == 1
    file.write_bytes(file.read_bytes().replace(value, bytes([value[0] ^ 1]) + value[1:]))


def drop_a_piece(index):
    index.state_dict_metadata["model.first.bias"].chunks.pop()


def drop_a_moment(index):
    del index.planner_data["optimizer.state.first.bias.exp_avg"]


def point_outside(index):
    next(iter(index.storage_data.values())).relative_path = "../__0_0.distcp"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "is unfinished"),
        (lambda folder: os.truncate(folder / ".metadata", 300), "cannot read '.metadata'"),
        (lambda folder: (folder / "__1_0.distcp").unlink(), "'__1_0.distcp' is missing"),
        (lambda folder: os.truncate(folder / "__2_0.distcp", 900), "'__2_0.distcp' is cut short"),
        (flip_a_weight, "'model.last.bias' in the file '__0_0.distcp' is damaged"),
        (lambda folder: edit_index(folder, drop_a_piece), "do not make up its shape [7]"),
        (lambda folder: edit_index(folder, drop_a_moment), "should be exp_avg and exp_avg_sq"),
        (lambda folder: edit_index(folder, point_outside), "outside its directory"),
    ],
)
def test_a_damaged_one_is_refused(saved, convert, tmp_path, damage, message):
    damage(copy := shutil.copytree(saved / "AdamW", tmp_path / "copy"))
    assert message in convert(copy, code=2)


def test_it_runs_no_code(convert, tmp_path):
    class Trap:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "ran"))

    contents = {"model": Net().state_dict(), "trap": Trap(), "large": torch.zeros(5 << 20)}
    dcp.save(contents, checkpoint_id=tmp_path / "in", no_dist=True)
    edit_index(tmp_path / "in", lambda index: setattr(index, "storage_meta", Trap()))
    left_out = json.loads(convert(tmp_path / "in", "--json"))["left_out"]
    assert sorted(left_out) == ["client_state['trap']", "large"]
    assert not (tmp_path / "ran").exists()
