"""transformers' Trainer over Shardline. Without `deepspeed=` each class is transformers' own.

For another pair, such as TRL's, put the mixins first:

    class SFTConfig(shardline.hf.ArgumentsMixin, trl.SFTConfig): ...
    class SFTTrainer(shardline.hf.TrainerMixin, trl.SFTTrainer): ...
"""

# mypy: allow-subclassing-any

import sys

import transformers
import transformers.trainer

from shardline._hf.stock import incompatibility as _incompatibility
from shardline._util.public import claim_classes

if _problem := _incompatibility(transformers.trainer):
    raise ImportError(f"shardline.hf cannot be used: {_problem}")

from shardline._hf.arguments import ArgumentsMixin
from shardline._hf.trainer import TrainerMixin

__all__ = [
    "ArgumentsMixin",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
]


class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """At stage 3, models built between these and the Trainer are sharded from the start."""


class Trainer(TrainerMixin, transformers.Trainer):
    """`trainer.engine` is the engine, once it has trained or evaluated."""


class Seq2SeqTrainingArguments(ArgumentsMixin, transformers.Seq2SeqTrainingArguments):
    pass


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


claim_classes(sys.modules[__name__])
