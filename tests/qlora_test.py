"""QLoRA with bitsandbytes and PEFT, against transformers' own Trainer under DDP.

It downloads bitsandbytes, so it runs only on demand.
"""

import published_packages
import pytest
import torch
from ranks import Setup, on_ranks

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4_stored_as_bf16": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    # transformers and PEFT look for bitsandbytes when they are imported.
    published_packages.install_in(tmp_path_factory.mktemp("packages"))
    import transformers
    from hf_runs import WORDS

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(path := tmp_path_factory.mktemp("tiny"))
    return path


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("path", "recompute"), [("copying", True), ("shared", False)])
def test_qlora(tiny, kind, path, recompute, tmp_path):
    import peft
    import transformers
    from hf_runs import arguments, auto_config, history, make_trainer

    def codes_of(model):
        weights = [m.weight for m in model.modules() if type(m).__module__.startswith("bitsandb")]
        assert len(weights) == 21
        return weights

    def run(config, resume=None):
        directory = tmp_path / str(bool(config))

        @on_ranks(2)
        def _(rank):
            args = arguments(directory, config, max_steps=4, gradient_checkpointing=recompute)
            quantization = transformers.BitsAndBytesConfig(**KINDS[kind])
            model = transformers.LlamaForCausalLM.from_pretrained(
                tiny, quantization_config=quantization
            )
            torch.manual_seed(0)
            lora = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, lora)
            before = [(type(w), w.detach().clone().view(torch.uint8)) for w in codes_of(model)]
            trainer = make_trainer(args, model)
            trainer.train(resume and str(directory / resume))
            for weight, (own_class, raw) in zip(codes_of(model), before, strict=True):
                assert isinstance(weight, own_class)
                assert torch.equal(weight.detach().clone().view(torch.uint8), raw)
                assert not config or weight.ds_status.name == "NOT_AVAILABLE"
            text = model.generate(torch.tensor([[5, 6 + rank]]), max_new_tokens=2 + rank)
            torch.save((history(trainer), text.tolist()), tmp_path / f"result{rank}.pt")

        return torch.load(tmp_path / "result1.pt")

    expected, text = run(None)
    config = auto_config(Setup(3, 2, path))
    for resume in (None, "checkpoint-2"):
        assert run(config, resume) == (pytest.approx(expected, rel=2e-4), text)
