"""A script for transformers' Trainer, as one would write it for DeepSpeed.

shardline run --num_gpus 2 examples/trainer.py --deepspeed examples/ds_config.json \
    --output_dir run --max_steps 20 --logging_steps 5
"""

import torch
import transformers


def main() -> None:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args, own = parser.parse_args_into_dataclasses()
    # After the arguments, so that at stage 3 the model is sharded as it loads.
    model = transformers.AutoModelForCausalLM.from_pretrained(own.model)
    counting = [(start + torch.arange(16)) % 100 for start in range(100)]
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
