"""Starts the engine that trains, in place of transformers' and Accelerate's code for DeepSpeed.

Theirs drops an optimizer that was given to the Trainer, turns any optimizer into Adam when it is
offloaded, fills the config only once, and loses the optimizer's state in a second `train`.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._deepspeed.engine_optimizer import EngineOptimizer
from shardline._hf import checkpoints, restarts
from shardline._hf.config import STATE_KEY, nested
from shardline._hf.optimizers import asks_for_eight_bits, warn_of_exact_state
from shardline._hf.run import Run, engine_if_any, together
from shardline._hf.saving import has_engine_state
from shardline._optim import lost_state
from shardline._params.tensors import local_of


def deepspeed_init(trainer: Any, num_training_steps: int) -> tuple[Any, Any]:
    """The optimizer and the scheduler. The Trainer makes those that are None, and prepares them."""
    run: Run = trainer._shardline
    if (restored := run.restored) is not None:
        run.restored, trainer.model_wrapped = None, trainer.model
        started = (
            trainer.accelerator.prepared(trainer.model),
            restored.optimizer,
            restored.lr_scheduler,
        )
        trainer.accelerator.start_training = lambda *_: started
        return started[1:]
    run.config.share(trainer.accelerator.state.deepspeed_plugin, trainer.args, num_training_steps)
    if run.resumes_from and not has_engine_state(trainer, run.resumes_from):
        trainer._load_from_checkpoint(str(run.resumes_from))
    old = engine_if_any(trainer)
    goes_on = old is not None and trainer.optimizer is old.optimizer and not run.resumes_from
    if not isinstance(trainer.optimizer, EngineOptimizer):
        run.given_optimizer = trainer.optimizer
    elif not goes_on and not run.resumes_from:
        _refuse_losing_state(trainer.optimizer, trainer.model)
    optimizer, scheduler = run.given_optimizer, trainer.lr_scheduler
    if optimizer is None and run.config.has("optimizer"):
        optimizer = DummyOptim(None)
    if scheduler is None and (run.config.has("scheduler") or isinstance(optimizer, DummyOptim)):
        scheduler = DummyScheduler(optimizer)
    trainer.model_wrapped = trainer.model
    trainer.accelerator.start_training = functools.partial(
        _start, trainer, num_training_steps, old if goes_on else None
    )
    return optimizer, scheduler


def _refuse_losing_state(optimizer: EngineOptimizer, model: Any) -> None:
    """For the optimizer of an earlier `train`, if its engine is not the model's present one."""
    trained = {id(param) for param in model.parameters() if param.requires_grad}
    params = (param for group in optimizer.param_groups for param in group["params"])
    if trained.isdisjoint(map(id, params)):
        return
    try:
        lost_state.check(optimizer.optimizer)
    except RuntimeError:
        cause = "was freed when a later Trainer or module took over the model's weights"
    else:
        if not optimizer._session.window.updates or not optimizer.state:
            return
        cause = "belongs to the engine of another Trainer or module"
    raise RuntimeError(
        f"the state of the Trainer's optimizer {cause}. To go on with it, pass "
        "`resume_from_checkpoint`. To start it anew, set `trainer.optimizer = None`"
    )


def _start(
    trainer: Any, steps: int, old: DeepSpeedEngine | None, model: Any, optimizer: Any, *_: Any
) -> tuple[Any, Any, Any]:
    config, args = trainer._shardline.config, trainer.args
    settings = config.for_training(args, steps)
    if asks_for_eight_bits(optimizer):
        nested({STATE_KEY: "8bit"}, settings)
    elif config.values.get(STATE_KEY) != "8bit" and not config.has("optimizer"):
        warn_of_exact_state(args, optimizer)
    if _looks_after_clipping(trainer):
        settings["gradient_clipping"] = 0  # The accelerator then clips `param.grad` itself.
    if isinstance(trainer.lr_scheduler, DummyScheduler):
        trainer.lr_scheduler, trainer._created_lr_scheduler = None, True
    with _optimizer_state_kept(trainer, old):
        if engine_if_any(trainer) is trainer.accelerator.training_engine:
            trainer.accelerator.destroy_engine(model)  # It may have this very optimizer.
        engine = trainer.accelerator.start_engine(
            model,
            model_parameters=[param for param in model.parameters() if param.requires_grad],
            optimizer=None if isinstance(optimizer, DummyOptim) else optimizer,
            lr_scheduler=trainer.lr_scheduler,
            config=settings,
        )
        trainer.accelerator.train_with(model, engine)
        trainer.optimizer, trainer.lr_scheduler = engine.optimizer, engine.lr_scheduler
        if trainer.lr_scheduler is None:
            trainer.create_scheduler(num_training_steps=steps)
        engine.lr_scheduler = trainer.lr_scheduler
    if _has_callback(trainer, "on_optimizer_step"):
        _keep_gradients_past_step(engine.optimizer)
    if args.torch_compile or config.values.get("compile.deepcompile") is True:
        mode = {"mode": args.torch_compile_mode} if args.torch_compile_mode else {}
        engine.compile(args.torch_compile_backend or "inductor", mode)
    restarts.follow(trainer, engine)
    return trainer.accelerator.prepared(model), trainer.optimizer, trainer.lr_scheduler


@contextlib.contextmanager
def _optimizer_state_kept(trainer: Any, old: DeepSpeedEngine | None) -> Iterator[None]:
    """Goes around the start of an engine, since a second `train` goes on with the optimizer.

    The state passes through a checkpoint, so that no rank needs room for more than its share.
    """
    run, params = Path(trainer.args.output_dir), trainer.model.parameters()
    if (
        old is None
        or not old.global_steps
        or _params_of(old) != {id(p) for p in params if local_of(p).numel()}
    ):
        yield
        return
    directory = checkpoints.staging_of(run) / "optimizer"
    old.save_checkpoint(directory, exclude_frozen_parameters=True)
    yield
    groups = trainer.optimizer.param_groups
    settings = [dict(group) for group in groups]  # As the new schedule has set them.
    trainer.accelerator.training_engine.load_checkpoint(directory, load_lr_scheduler_states=False)
    for group, new in zip(groups, settings, strict=True):
        group.update(new)
    with together(trainer):
        if trainer.args.should_save:
            checkpoints.clear_staging(run)


def _params_of(engine: DeepSpeedEngine) -> set[int]:
    return {id(handle.param) for handle in session_of(engine).handles}


def _is_own(thing: Any, base: type, name: str) -> bool:
    """Whether it has a method of that name other than the base class's."""
    method = getattr(thing, name, None)
    return method is not None and getattr(method, "__func__", 0) is not getattr(base, name, None)


def _has_callback(trainer: Any, event: str) -> bool:
    callbacks = trainer.callback_handler.callbacks
    return any(_is_own(callback, transformers.TrainerCallback, event) for callback in callbacks)


def _looks_after_clipping(trainer: Any) -> bool:
    """Whether the user's code runs between the Trainer's clipping and its `zero_grad`."""
    return (
        _has_callback(trainer, "on_pre_optimizer_step")
        or _has_callback(trainer, "on_optimizer_step")
        or _is_own(trainer, transformers.Trainer, "_clip_grad_norm")
        or bool(getattr(trainer.optimizer, "_optimizer_step_pre_hooks", None))
    )


def _keep_gradients_past_step(optimizer: Any) -> None:
    """The update drops them, but a callback may look until the Trainer's `zero_grad`."""

    @functools.wraps(inner := optimizer.step)
    def step(*args: Any, **kwargs: Any) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        gradients = [param.grad for param in params]
        inner(*args, **kwargs)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient

    optimizer.step = step
