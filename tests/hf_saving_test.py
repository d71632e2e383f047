"""Saves hold no whole model, and give the files that transformers and PEFT would have written."""

import weakref

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from hf_runs import WORDS, arguments, auto_config, load, save_tiny_model, texts, unedited_arguments
from ranks import Setup, on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

import shardline
from shardline import hf
from shardline._cli.main import main

STAGE3 = auto_config(Setup(3, 2, "copying"))
ONE_STEP = {"max_steps": 1, "save_steps": 1, "warmup_steps": 0, "eval_strategy": "no"}


class Peak(TorchDispatchMode):
    """The most bytes of plain tensors that operators have made and that were alive together."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta and not func.is_view:
            storage = result.untyped_storage()
            self.alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, id(storage), None)
            self.most = max(self.most, sum(self.alive.values()))
        return result


def resident(*kinds):
    with open("/proc/self/status") as file:
        return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(kinds))


def files_of(directory):
    return {
        path.name: safetensors.torch.load_file(path) for path in directory.glob("*.safetensors")
    }


def experts(layers=12):
    """transformers fuses the experts as it loads them, and splits them again in a save."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    config = transformers.MixtralConfig(vocab_size=WORDS, tie_word_embeddings=True, **sizes | heads)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("make_arguments", [arguments, unedited_arguments])
def test_the_files_are_those_of_transformers(make_arguments, tmp_path):
    experts().save_pretrained(tmp_path / "plain")
    whole = (tmp_path / "plain/model.safetensors").stat().st_size

    @on_ranks(2)
    def _(rank):
        args = make_arguments(tmp_path, STAGE3, learning_rate=0, save_only_model=True, **ONE_STEP)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
        kind = hf.Trainer if make_arguments is arguments else transformers.Trainer
        trainer = kind(model, args, train_dataset=texts())
        trainer.train()
        with Peak() as peak:
            trainer.save_model(tmp_path / "final")
            trainer.save_model(tmp_path / "shards")
            state = trainer.accelerator.get_state_dict(trainer.deepspeed)
            model.save_pretrained(tmp_path / "shards", rank == 0, state, max_shard_size="100KB")
        assert 0 < peak.most < whole / 3 or rank > 0
        dist.barrier()

    (expected,) = files_of(tmp_path / "plain").values()
    assert any(".experts.2." in key for key in expected)
    for save, count in {"checkpoint-1": 1, "final": 1, "shards": 3}.items():
        files = files_of(tmp_path / save)
        assert len(files) == count
        stored = {key: value for file in files.values() for key, value in file.items()}
        torch.testing.assert_close(stored, expected, atol=0, rtol=0)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / save)
        torch.testing.assert_close(loaded.state_dict(), experts().state_dict(), atol=0, rtol=0)


class Stack(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(*(torch.nn.Linear(512, 512) for _ in range(48)))


@pytest.mark.cpu_only
def test_rank_0_never_has_the_whole_model(tmp_path):
    """This counts the process's memory, and so also what the engine gathers."""
    save_tiny_model(tmp_path / "gpt", n_embd=512, n_head=4, n_layer=12)

    @on_ranks(2, stress=False)
    def _(rank):
        for name, make_model in (("gpt", lambda: load(tmp_path / "gpt")), ("stack", Stack)):
            args = arguments(tmp_path, STAGE3, eval_strategy="no")
            trainer = hf.Trainer(make_model(), args)
            whole = sum(param.nbytes for param in trainer.model.parameters())
            trainer.accelerator.prepare(trainer.model)
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # The high-water mark starts again.
            before = resident("VmHWM")
            trainer.save_model(tmp_path / f"{name}_saved")
            state = trainer.deepspeed._zero3_consolidated_16bit_state_dict()
            assert resident("VmHWM") - before < whole / 2
            if rank == 0:
                plain = make_model().state_dict()
                torch.testing.assert_close(state, plain, atol=0, rtol=0)
                plain.pop("lm_head.weight", None)
                saved = files_of(tmp_path / f"{name}_saved")
                torch.testing.assert_close(saved, {"model.safetensors": plain}, atol=0, rtol=0)
            dist.barrier()


@pytest.mark.parametrize("make_arguments", [arguments, unedited_arguments])
def test_every_export_of_an_adapter_loads_with_peft(make_arguments, tmp_path):
    tiny, tokens = save_tiny_model(tmp_path / "tiny"), torch.tensor([[1, WORDS + 1, 3]])

    def base(seed):
        model = load(tiny)
        torch.manual_seed(seed)
        model.resize_token_embeddings(WORDS + 3, mean_resizing=False)
        return model

    @on_ranks(2)
    def _(rank):
        args = make_arguments(tmp_path, STAGE3, **ONE_STEP)
        lora = {"r": 3, "fan_in_fan_out": True, "init_lora_weights": False}
        model = peft.get_peft_model(base(0), peft.LoraConfig(modules_to_save=["ln_f"], **lora))
        model.add_adapter(
            "frozen", peft.LoraConfig(base_model_name_or_path=str(tiny), use_dora=True, **lora)
        )
        model.set_adapter("default")
        kind = hf.Trainer if make_arguments is arguments else transformers.Trainer
        trainer = kind(model, args, train_dataset=texts())
        trainer.train()
        trainer.save_model(tmp_path / "final")
        logits = {}
        for name in ("default", "frozen"):
            model.set_adapter(name)
            with torch.no_grad():
                logits[name] = model.eval()(tokens).logits
        torch.save(logits, tmp_path / f"logits{rank}.pt")

    main(["checkpoint", "export", str(tmp_path / "checkpoint-1"), str(tmp_path / "exported")])
    for name, expected in torch.load(tmp_path / "logits0.pt").items():
        for save in ("final", "checkpoint-1", "exported"):
            directory = tmp_path / save / name.removeprefix("default")
            logits = peft.PeftModel.from_pretrained(base(1), directory)(tokens).logits
            torch.testing.assert_close(logits, expected, msg=f"{name} differs in {save}")


@pytest.mark.parametrize("path", ["shared", "copying"])
def test_save_pretrained_takes_a_sharded_model(path, tmp_path):
    tiny = save_tiny_model(tmp_path / "tiny")

    def adapted():
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=3, fan_in_fan_out=True, init_lora_weights=False)
        return peft.get_peft_model(load(tiny), lora)

    @on_ranks(2)
    def _(rank):
        for name, model in (("whole", load(tiny)), ("adapter", adapted())):
            engine = shardline.initialize(model=model, config=Setup(3, 2, path).config())[0]
            engine.save_pretrained(tmp_path / name)
            with shardline.zero.GatheredParameters(model.parameters()):
                if rank == 0:
                    model.save_pretrained(tmp_path / f"{name}_alone")
        with pytest.raises((OSError, RuntimeError, ValueError), match=r"config\.json"):
            model.save_pretrained(tiny / "config.json/below" if rank == 0 else tmp_path / "other")
        if rank == 0:
            with pytest.raises(RuntimeError, match="Call `save_pretrained` on every rank"):
                model.save_pretrained(tmp_path / "alone")
        else:
            with pytest.raises(RuntimeError):
                engine.save_checkpoint(tmp_path / "elsewhere")

    for end in ("", "_alone"):
        torch.testing.assert_close(
            files_of(tmp_path / f"whole{end}"), files_of(tiny), atol=0, rtol=0
        )
        loaded = peft.PeftModel.from_pretrained(load(tiny), tmp_path / f"adapter{end}")
        torch.testing.assert_close(loaded.state_dict(), adapted().state_dict(), atol=0, rtol=0)
