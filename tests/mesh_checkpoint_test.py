"""One run moves from mesh to mesh through its checkpoints, and ends where one process does."""

import copy
import signal

import gpus
import pytest
import torch
import torch.distributed as dist
from mesh_parity import mesh_of
from mesh_tours import (
    DEVICE,
    PATH,
    Layer,
    Run,
    device_mesh,
    distribute,
    loss_of,
    make_model,
    samples,
    split,
    train_step,
)
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from plain_loops import loop_config
from ranks import Setup, on_ranks
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import shardline
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._params.tensors import local_of
from shardline._plain.loop import find_loop
from shardline.utils import safe_get_full_fp32_param
from shardline.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

RUNS = [
    Run(1),
    Run(2, bf16=True),
    Run(3, tier="nvme"),
    Run(4, tier="cpu", in_background=True),
    Run(5, torch.optim.NAdam),
    Run(6, torch.optim.Adafactor, cuts_tensors=False),
]


def assert_close(ours, theirs, tolerance):
    """`ours` may have only some of the entries."""
    assert ours
    theirs = {name: theirs[name] for name in ours}
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0, check_device=False)


def masters_of(module):
    return {name: safe_get_full_fp32_param(param) for name, param in module.named_parameters()}


def arrays_of(path):
    checkpoint = OpenCheckpoint.open(path)
    return {key: checkpoint.read(key) for key in checkpoint.arrays if not key.startswith("state/")}


def check_files(directory, export, expected):
    """The checkpoint has each value once, and both it and the live model export whole."""
    checkpoint = OpenCheckpoint.open(directory)
    stored = [load_file(f"{checkpoint.path}/{file}") for file in checkpoint.files]
    for key, array in checkpoint.arrays.items():
        assert sum(file[key].numel() for file in stored if key in file) == array.numel
    assert "3.weight" not in checkpoint.weights
    saved, live = get_fp32_state_dict_from_zero_checkpoint(directory), torch.load(export)
    assert sorted(saved) == sorted(live) == sorted(expected)
    assert live["0.weight"].data_ptr() == live["3.weight"].data_ptr()
    rounded = {k: v.to(live[k].dtype) if torch.is_tensor(v) else v for k, v in saved.items()}
    assert_close(live, rounded, 0)
    return saved


def go_round(run, rank, root):
    reference = make_model(0)
    its_optimizer, its_scheduler = run.optimize(reference)
    saved = None
    for step, name in enumerate(run.tour()):
        module, optimizer, scheduler = run.start(name, seed=step)
        own = f"-{rank}" * (name == "one" and rank > 0)  # Those are four engines.
        if saved is not None:
            _, state = shardline.load_checkpoint(module, root / f"{step - 1}", scheduler=scheduler)
            assert state == {"step": step - 1}
            assert_close(masters_of(module), saved, 0)
            if run.bf16:  # It has no plain run to show that the moments are right.
                shardline.save_checkpoint(module, root / f"again{own}")
                assert_close(arrays_of(root / f"again{own}"), arrays_of(root / f"{step - 1}"), 0)
        train_step(name, module, optimizer, step)
        scheduler.step()
        directory, export = root / f"{step}{own}", root / f"export{step}{own}/weights.bin"
        shardline.save_checkpoint(module, directory, None, {"step": step}, scheduler=scheduler)
        shardline.save_weights(module, export)
        masters = masters_of(module)
        find_loop(module).close()
        dist.barrier()

        inputs, targets = samples(step)
        loss_of(reference(inputs), targets).backward()
        its_optimizer.step()
        its_optimizer.zero_grad()
        its_scheduler.step()
        saved = check_files(directory, export, reference.state_dict())
        assert_close(masters, saved, 0)
        if not run.bf16:
            assert_close(saved, reference.state_dict(), 5e-6)


def test_a_run_moves_between_all_meshes(tmp_path):
    @on_ranks(4, timeout_s=900)
    def _(rank):
        for run in RUNS:
            try:
                go_round(run, rank, tmp_path / str(run.stride))
            except Exception as error:
                error.add_note(f"{run}, on {run.tour()}")
                raise


def check_misfits_of_other_stages(directory):
    run = Run(1)
    module, *_ = run.start("flat", 0)
    shardline.save_checkpoint(module, directory)
    changes = {
        r"2\.extra \[3\] is only in the model": lambda m: m[2].register_buffer(
            "extra", torch.ones(3)
        ),
        r"2\.shift \[14\] is only in the checkpoint": lambda m: m[2].register_buffer("shift", None),
    }
    for message, change in changes.items():
        change(model := make_model(1))
        module, *_ = run.start("pipeline x data", 1, model)
        before = masters_of(module)
        with pytest.raises(ValueError, match=message):
            shardline.load_checkpoint(module, directory)
        assert_close(masters_of(module), before, 0)
        shardline.load_checkpoint(module, directory, load_module_strict=False)
        assert_close(masters_of(module), make_model(0).state_dict(), 0)


def check_one_name_for_two_weights(directory):
    module = nn.Sequential(nn.Linear(3, 3)).to(DEVICE)
    optimizer = torch.optim.AdamW(module.parameters())
    shardline.shard(module, optimizer, stage=1, mesh=device_mesh("pipeline x data")["dp"])
    for call in (shardline.save_checkpoint, shardline.save_weights):
        with pytest.raises(ValueError, match=r"different weights under the name '0\.weight'"):
            call(module, directory)
    assert not directory.exists()


def check_stages_with_other_groups(directory):
    """Only the first stage has a parameter for the second group."""

    def start(name):
        model = make_model(0)
        slow = model[1].experts
        module, mesh = split(name, model)
        rest = [param for param in module.parameters() if param is not slow]
        groups = [{"params": [slow], "lr": 0.5}] * any(p is slow for p in module.parameters())
        optimizer = torch.optim.AdamW([*groups, {"params": rest}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return *shardline.shard(module, optimizer, stage=1, mesh=mesh), scheduler

    for before, after in (("pipeline x data", "flat"), ("flat", "pipeline x data")):
        module, optimizer, scheduler = start(before)
        for group in optimizer.param_groups:
            group["lr"] *= 2
        shardline.save_checkpoint(module, directory, scheduler=scheduler)
        shardline.load_checkpoint(module, directory, scheduler=scheduler)
        module, optimizer, scheduler = start(after)
        expected = [2 * group["lr"] for group in optimizer.param_groups]
        with pytest.raises(ValueError, match=r"scheduler.*load_lr_scheduler_states=False"):
            shardline.load_checkpoint(module, directory, scheduler=scheduler)
        shardline.load_checkpoint(module, directory, load_lr_scheduler_states=False)
        assert [group["lr"] for group in optimizer.param_groups] == expected


def check_own_state(rank, directory):
    """Ranks that see the same data must go on with the same random numbers."""
    module, *_ = Run(1).start("flat", 0)
    torch.manual_seed(rank)
    shardline.save_checkpoint(module, directory, "flat", {"rank": rank})
    module, *_ = Run(1).start("data x tensor", 0)
    data_rank = device_mesh("data x tensor")["dp"].get_local_rank()
    assert shardline.load_checkpoint(module, directory)[1] == {"rank": data_rank}
    assert torch.initial_seed() == data_rank
    shardline.save_checkpoint(module, directory, "split", {"rank": rank})
    assert shardline.load_checkpoint(module, directory)[1] == {"rank": rank}
    module, *_ = Run(1).start("flat", 0)
    torch.manual_seed(9)
    assert shardline.load_checkpoint(module, directory)[1] == {"rank": [0, 2, 0, 0][rank]}
    assert torch.initial_seed() == [0, 1, 9, 9][rank]


def check_modules_that_load_themselves(directory):
    """They see whole tensors."""
    module, *_ = Run(1).start("flat", 0)
    shardline.save_checkpoint(module, directory)
    model, expected = make_model(1), make_model(0).state_dict()

    def flip(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].flip(1)

    model[1].down.register_load_state_dict_pre_hook(flip)
    module, *_ = Run(1).start("data x tensor", 1, model)
    shardline.load_checkpoint(module, directory)
    expected["1.down.weight"] = expected["1.down.weight"].flip(1)
    assert_close(masters_of(module), expected, 0)


def check_empty_shards(directory):
    """Of four tensor ranks, the last has none of five rows."""
    mesh, expected = mesh_of(dp=1, tp=4), make_model(0).state_dict()
    for seed, call in enumerate((shardline.save_checkpoint, shardline.load_checkpoint)):
        model = make_model(seed)
        distribute(model[1], "experts", mesh["tp"], 1)
        shardline.shard(model, torch.optim.AdamW(model.parameters()), stage=1, mesh=mesh["dp"])
        call(model, directory)
    shardline.save_weights(model, directory / "weights.bin")
    assert_close(torch.load(directory / "weights.bin"), expected, 0)


class Odd(nn.Module):
    """It has a weight that is cut by hand, in two packs, one of integers, and a computed entry."""

    def __init__(self, seed, mesh=None):
        super().__init__()
        torch.manual_seed(seed)
        self.packed = nn.Parameter(torch.randn(3, 8).to(DEVICE))
        self.codes = nn.Parameter(torch.randint(99, (5, 7)).to(DEVICE), requires_grad=False)
        self.plain = nn.Parameter(torch.randn(5, 7).to(DEVICE))
        self.register_state_dict_post_hook(lambda m, state, *_: state.update(twice=2 * m.plain))
        if mesh is not None:
            own = self.packed.detach().view(3, 2, 2, 2)[:, :, mesh.get_local_rank()]
            self.packed = nn.Parameter(own.reshape(3, 4))
            vars(self.packed).update(
                tensor_model_parallel=True, partition_dim=1, partition_stride=2
            )
            distribute(self, "codes", mesh, 1)
            distribute(self, "plain", mesh, 0)


def check_odd_entries(directory):
    mesh, expected = device_mesh("data x tensor"), Odd(0).state_dict()
    for hop, splits in enumerate((True, False, True)):
        model = Odd(hop, mesh["tp"] if splits else None)
        optimizer = torch.optim.AdamW([model.packed, model.plain])
        config = Setup(3, 4, PATH).config({"stage3_param_persistence_threshold": 0})
        engine, *_ = shardline.initialize(
            model=model, optimizer=optimizer, config=config, mesh=mesh if splits else None
        )
        engine.load_checkpoint(directory)
        engine.save_checkpoint(directory)
        state = engine._zero3_consolidated_16bit_state_dict()
        if dist.get_rank() == 0:
            assert_close(expected, state, 0)
            assert_close(expected, get_fp32_state_dict_from_zero_checkpoint(directory), 0)
        else:
            assert state is None
    engine.save_on_signal(directory)
    if dist.get_rank() == 3:  # The other part must hear of it too.
        signal.raise_signal(signal.SIGUSR1)
    engine.backward(model.packed.sum())
    with pytest.raises(SystemExit):
        engine.step()
    assert (directory / "latest").read_text() == "global_step1"


class Counting(torch.optim.NAdam):
    """It has state that belongs to no parameter."""

    count = 0


def check_stages_with_other_optimizers(rank, directory):
    def start(name):
        module, mesh = split(name, make_model(0))
        return shardline.shard(module, Counting(module.parameters()), stage=1, mesh=mesh)

    module, optimizer = start("pipeline x data")
    with pytest.raises(ValueError, match=r"on rank 3: .*cannot"):
        shardline.save_checkpoint(module, directory, client_state={"f": print if rank == 3 else 0})
    optimizer.count = torch.full((300,), rank // 2)
    shardline.save_checkpoint(module, directory)
    module, optimizer = start("pipeline x data")
    shardline.load_checkpoint(module, directory)
    assert optimizer.count.tolist() == [rank // 2] * 300
    with pytest.raises(ValueError, match="needs the same stages"):
        shardline.load_checkpoint(start("flat")[0], directory)


def check_layers_that_change_their_stage(directory):
    """Their extra state moves along, and so does a buffer in which the data ranks differ."""
    mesh = device_mesh("pipeline x data")

    def start(first_layers, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Layer(), Layer(), Layer()).to(DEVICE)
        module = model[first_layers:] if mesh["pp"].get_local_rank() else model[:first_layers]
        shardline.shard(module, torch.optim.AdamW(module.parameters()), stage=1, mesh=mesh["dp"])
        model[1].shift.fill_(seed + mesh["dp"].get_local_rank())
        return module, [(layer.note, layer.shift.tolist()) for layer in model]

    module, expected = start(1, 0)
    shardline.save_checkpoint(module, directory)
    module, _ = start(2, 5)
    shardline.load_checkpoint(module, directory)
    for name, layer in module.named_children():
        assert (layer.note, layer.shift.tolist()) == expected[int(name)]


def check_state_that_the_user_adds(directory):
    expected = make_model(0)[1].down.weight.detach()
    for hop, name in enumerate(("data x tensor", "data x tensor", "flat", "data x tensor")):
        module, optimizer, _ = Run(1).start(name, hop)
        weight = module[1].down.weight
        if hop == 0:
            optimizer.state[weight]["average"] = weight.detach().clone()
        else:
            shardline.load_checkpoint(module, directory)
            own = expected if name == "flat" else expected.chunk(2, 1)[dist.get_rank() % 2]
            assert torch.equal(local_of(optimizer.state[weight]["average"]), own)
        shardline.save_checkpoint(module, directory)
    optimizer.average = weight.detach().clone()
    with pytest.raises(ValueError, match="DTensor outside a parameter's entry"):
        shardline.save_checkpoint(module, directory)


def check_ranks_in_another_order(rank, directory, monkeypatch):
    """Groups within hosts number the ranks anew, while each goes on with its share of the data."""
    module, *_ = Run(1).start("flat", 0)
    shardline.save_checkpoint(module, directory, client_state={"rank": rank})
    monkeypatch.setattr("socket.gethostname", lambda: f"host{rank % 2}")
    module, config = make_model(0), loop_config(Setup(3, 4, PATH))
    config["shardline"] |= {"shard_size": "host"} | ({} if gpus.MODE else {"transport": "auto"})
    shardline.shard(module, Run(1).optimize(module)[0], config=config)
    assert find_loop(module).session.runtime.mesh.job_ranks == (0, 2, 1, 3)
    for _ in range(2):
        assert shardline.load_checkpoint(module, directory)[1] == {"rank": rank}
        shardline.save_checkpoint(module, directory, client_state={"rank": rank})


def check_save_pretrained(directory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_attention_heads": 2, "vocab_size": 19}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))
    expected, mesh = copy.deepcopy(model.to(DEVICE).state_dict()), device_mesh("pipeline x tensor")
    for layer in model.model.layers:
        distribute(layer.mlp.down_proj, "weight", mesh["tp"], 1)
    stage = mesh["pp"].get_local_rank()
    model.model.layers[1 - stage] = None
    if stage == 0:
        model.model.norm = model.lm_head = None
    else:
        model.model.embed_tokens = None
    shardline.shard(model, torch.optim.AdamW(model.parameters()), stage=1, mesh=mesh["dp"])
    model.save_pretrained(directory)
    if dist.get_rank() == 0:
        with torch.device("cpu"):  # transformers' warm-up needs a larger GPU than the simulator's.
            loaded, info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
        assert not any(info.values())
        assert_close(dict(loaded.to(DEVICE).state_dict()), expected, 0)

    model = get_peft_model(LlamaForCausalLM(model.config), LoraConfig(target_modules=["down_proj"]))
    expected = copy.deepcopy(get_peft_model_state_dict(model.to(DEVICE)))
    mesh = device_mesh("data x tensor")
    for layer in model.base_model.model.model.layers:
        distribute(layer.mlp.down_proj.lora_A.default, "weight", mesh["tp"], 1)
    shardline.shard(model, torch.optim.AdamW(model.parameters()), stage=3, mesh=mesh["dp"])
    model.save_pretrained(directory / "peft")
    assert_close(expected, load_file(directory / "peft/adapter_model.safetensors"), 0)


def test_what_differs_between_the_parts_of_a_model(tmp_path, monkeypatch):
    @on_ranks(4, timeout_s=600)
    def _(rank):
        check_misfits_of_other_stages(tmp_path / "misfits")
        check_one_name_for_two_weights(tmp_path / "clash")
        check_stages_with_other_groups(tmp_path / "groups")
        check_own_state(rank, tmp_path / "own")
        check_modules_that_load_themselves(tmp_path / "hooks")
        check_empty_shards(tmp_path / "empty")
        check_odd_entries(tmp_path / "odd")
        check_stages_with_other_optimizers(rank, tmp_path / "optimizers")
        check_layers_that_change_their_stage(tmp_path / "moved")
        check_state_that_the_user_adds(tmp_path / "added")
        check_save_pretrained(tmp_path / "pretrained")
        check_ranks_in_another_order(rank, tmp_path / "order", monkeypatch)
