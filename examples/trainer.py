"""A script for transformers' Trainer, as one would write it for DeepSpeed.

shardline run --num_gpus 2 examples/trainer.py --deepspeed examples/ds_config.json \
    --output_dir run --learning_rate 3e-3 --max_steps 20 --logging_steps 5
"""

import torch
import transformers


def main() -> None:
    (args,) = transformers.HfArgumentParser(
        transformers.TrainingArguments
    ).parse_args_into_dataclasses()
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    transformers.set_seed(args.seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    counting = [(start + torch.arange(16)) % 100 for start in range(100)]
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
