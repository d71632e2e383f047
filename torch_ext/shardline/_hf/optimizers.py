"""Gives the Trainer a fused optimizer where `optim` names bitsandbytes' or torchao's."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME

from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._checkpoint.training_state import ran_own_step
from shardline._hf import checkpoints
from shardline._hf.config import FUSED_OPTIMS, STATE_KEY, optim_of
from shardline._optim.lion import Lion
from shardline._util.logging import logger


class AdamW8bit(torch.optim.AdamW):
    """Only the name differs: it tells the engine's start which moments `optim` has asked for."""


class Lion8bit(Lion):
    """The same for Lion."""


_CLASSES: dict[tuple[str, str], type] = {
    ("adamw", "8bit"): AdamW8bit,
    ("adamw", "32bit"): torch.optim.AdamW,
    ("lion", "8bit"): Lion8bit,
    ("lion", "32bit"): Lion,
}


def asks_for_eight_bits(optimizer: Any) -> bool:
    """False for one that the script has made in another way, whatever `optim` says."""
    return isinstance(getattr(optimizer, "optimizer", optimizer), AdamW8bit | Lion8bit)


def warn_of_exact_state(args: Any, optimizer: Any) -> None:
    """For an optimizer that the script has made, and whose moments the engine keeps exact."""
    kind, name = type(getattr(optimizer, "optimizer", optimizer)), optim_of(args)
    has_own_codes = kind.__module__.startswith(("bitsandbytes.", "torchao."))
    if "8bit" in FUSED_OPTIMS.get(name, ()) and not has_own_codes and args.process_index == 0:
        logger.warning(
            "optim=%r has no effect on the script's own %s, whose state stays exact. For 8 bits, "
            'set config key %r to "8bit"',
            name,
            kind.__name__,
            STATE_KEY,
        )


@contextlib.contextmanager
def fused_in_place(args: Any, resumes_from: Path | None = None) -> Iterator[None]:
    """Goes around code that may create the optimizer for `args`.

    It replaces the base class's method, since subclasses that make their own groups call that one.
    Of nested blocks, the outermost holds.
    """
    stock = transformers.Trainer.get_optimizer_cls_and_kwargs
    if optim_of(args) not in FUSED_OPTIMS or stock.__module__ == __name__:
        yield
        return

    def choose(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        found = FUSED_OPTIMS.get(name := optim_of(args))
        if found and resumes_from and _has_librarys_state(resumes_from, name):
            found = None
            if args.process_index == 0:
                logger.warning(
                    "%r has the state of the library's own %s, so this run goes on with that class",
                    str(resumes_from),
                    name,
                )
        if found is None:
            return stock(args, model)  # type: ignore[no-any-return]
        if args.optim_args and args.process_index == 0:
            logger.warning(
                "`optim_args` has no effect: %s is Shardline's fused update, whose blocks have 64 "
                "elements, and which rounds stochastically where it has no master weights",
                name,
            )
        settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
        return _CLASSES[found], settings | ({"eps": args.adam_epsilon} if "adamw" in found else {})

    method = staticmethod(choose)
    with mock.patch.object(transformers.Trainer, "get_optimizer_cls_and_kwargs", method):
        yield


def _has_librarys_state(directory: Path, name: str) -> bool:
    """Whether only the library's class can go on from this checkpoint, whose codes are its own."""
    if checkpoints.has_engine_state(directory):
        found = OpenCheckpoint.open(directory).common.get("optimizer") or {}
        return ran_own_step(found) and found["type"].lower().startswith(FUSED_OPTIMS[name][0])
    try:
        saved = torch.load(directory / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:  # torchao's tensor classes load only once it is imported.
        return name == "adamw_torch_8bit"
    entries = filter(None, saved["state"].values())
    return any(type(entry.get("exp_avg")) is not torch.Tensor for entry in entries)
