"""The engine that `initialize` returns: DeepSpeed's training methods over a session."""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import _pytree as pytree

from shardline._checkpoint import export, load, save
from shardline._checkpoint.arguments import directory_of
from shardline._checkpoint.preemption import ClientState, Preemption
from shardline._checkpoint.training_state import Parts
from shardline._config.config import Config
from shardline._deepspeed.accessors import Accessors
from shardline._deepspeed.data_loader import DeepSpeedDataLoader, check_dataset
from shardline._deepspeed.engine_optimizer import EngineOptimizer, update_through
from shardline._deepspeed.library_methods import LibraryMethods
from shardline._deepspeed.monitors.master import MonitorMaster
from shardline._deepspeed.progress import MicroSteps, Progress
from shardline._deepspeed.step_log import StepLog
from shardline._session.retirement import retire
from shardline._session.session import Session
from shardline._util import interrupts
from shardline._util import report as _report
from shardline._util.logging import logger
from shardline._util.paths import local_path


class DeepSpeedEngine(Accessors, LibraryMethods, nn.Module):
    """Wraps a model. Create it with `initialize`. Unknown attributes go to the model."""

    def __init__(
        self,
        model: nn.Module,
        trainer: Session[MicroSteps],
        config: Config,
        scheduler: Any,
        monitor: MonitorMaster,
    ) -> None:
        super().__init__()
        session = trainer  # The argument's name is part of the public signature.
        self.module = model
        self.training = model.training
        self.optimizer: EngineOptimizer | None = None
        if session.optimizer is not None:
            self.optimizer = EngineOptimizer(session.optimizer, session, self._step)
        self.basic_optimizer = session.optimizer
        self.lr_scheduler = scheduler
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.collate_fn: Callable[[list[Any]], Any] | None = None
        self.monitor = monitor
        self.device = session.runtime.device
        self.global_rank = dist.get_rank()
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.mp_world_size = 1
        self.data_parallel_group = dist.group.WORLD
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.global_steps = 0
        self.global_samples = 0
        self.skipped_steps = 0
        self._config = config
        self._live_session: Session[MicroSteps] | None = session
        self._grad_norm: float | None = None
        self._step_applied = False
        self._log = StepLog(config, monitor, self.device, self.global_rank)
        self._wrapper: Callable[..., Any] | None = None
        self._preemption: Preemption | None = None
        self._passes: dict[str, Callable[[torch.fx.Graph, str], None]] = {}
        self._is_built = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model is also assigned there."""
        if name == "optimizer" and value is not None and not hasattr(value, "_session"):
            raise ValueError(
                "an engine's optimizer cannot be replaced. Call destroy(), and initialize the "
                "model again with the new one"
            )
        is_own = name in vars(self) or name in self._modules or hasattr(type(self), name)
        if is_own or "_is_built" not in vars(self) or not hasattr(self.module, name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError("an engine cannot be copied. Copy its model, `engine.module`")

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes the engine's `state_dict`, whose keys start with "module.", or the model's."""
        if any(key.startswith("module.") for key in state_dict):
            return super().load_state_dict(state_dict, strict, assign)
        return self.module.load_state_dict(state_dict, strict, assign)

    @property
    def _session(self) -> Session[MicroSteps]:
        if self._live_session is None:
            raise RuntimeError("the engine has been destroyed")
        return self._live_session

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._config["fp16.enabled"] and self._config["fp16.auto_cast"]:
            inputs, kwargs = pytree.tree_map_only(torch.Tensor, _to_half, (inputs, kwargs))
        compiling = torch.compiler.is_compiling()
        with self._session.precision() if compiling else timed_forward_pass(self):
            return (self._wrapper or self.module)(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of `loss`, divided by the accumulation steps. Returns that loss."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ValueError("`loss` must be a tensor of one element")
        is_first = not self._session.has_gradients
        with self._log.timed("backward"):
            counted = self._session.backward(loss, retain_graph, scale_wrt_gas)
        self._log.add_loss(counted, self.global_steps + 1, is_first)
        return counted

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times fp16's loss scale, for a `backward()` of your own."""
        return self._session.scaler.scale(loss)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates the weights at the end of the window."""
        self._step(lr_kwargs or {})

    @interrupts.atomic
    def _step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """With None, the scheduler is the caller's to step."""
        session, micro_steps = self._session, self._session.window
        if not micro_steps.syncs:
            raise RuntimeError("engine.step() cannot be called inside no_sync()")
        self._step_applied = False
        if isinstance(self.training_dataloader, DeepSpeedDataLoader):
            self.training_dataloader._awaits_step = False
        if micro_steps.is_boundary():
            self._update_after_save(lr_kwargs)
        else:
            session.end_micro_batch()
            micro_steps.count += 1
        session.runtime.stop_points.after_step()

    def _update_after_save(self, lr_kwargs: dict[str, Any] | None) -> None:
        try:
            self.wait_for_checkpoint()
        except (RuntimeError, ValueError, OSError) as error:
            # Scripts that catch it go on to their next batch, so the step must be whole.
            self._update(lr_kwargs)
            error.add_note("The step itself is done, and training can go on.")
            raise
        self._update(lr_kwargs)

    def _update(self, lr_kwargs: dict[str, Any] | None) -> None:
        session = self._session
        # Where the script has called the optimizer's `step`, its wrappers are running already.
        wrapped = self.optimizer if lr_kwargs is not None else None
        with self._log.timed("step"):
            state = session.update() if wrapped is None else update_through(wrapped)
        session.window.count += 1
        self._grad_norm = state.gradient_norm
        self._step_applied = not state.skipped
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        if state.skipped:
            self.skipped_steps += 1
            session.report_skip(self.global_steps, state.futile_skips)
        else:
            self._schedule(lr_kwargs)
        scale = session.loss_scale if session.scales_loss else None
        counts = (self.global_steps, self.global_samples, self.skipped_steps)
        self._log.end_step(session.runtime, *counts, self.get_lr(), state.gradient_norm, scale)
        if self._preemption and (number := self._preemption.agreed_signal(session.runtime.native)):
            self._save_and_exit(self._preemption, number)

    def _schedule(self, lr_kwargs: dict[str, Any] | None) -> None:
        for optimizer in (self.optimizer, self._session.optimizer):
            optimizer._opt_called = True  # type: ignore[union-attr]  # Or torch's schedulers warn.
        waits_for_metric = isinstance(self.lr_scheduler, ReduceLROnPlateau) and not lr_kwargs
        if self.lr_scheduler is not None and lr_kwargs is not None and not waits_for_metric:
            self.lr_scheduler.step(**lr_kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Between `backward` and `step`, on every rank: drops the window's gradients.

        It is never needed after `step`, and leaves the window alone there.
        """
        self._session.model.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """At stages 0 and 1, keeps the gradients of passes inside it on this rank for now."""
        window = self._session.window
        before, window.syncs = window.syncs, False
        try:
            yield
        finally:
            window.syncs = before

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """A loader of this rank's share. It shuffles only on the route "train"."""
        check_dataset(dataset)
        if route not in ("train", "eval", "predict", "encode"):
            raise ValueError(f"`route` must be 'train', 'eval' or 'predict', not {route!r}")
        on_gpu = self.device.type == "cuda"
        arguments: dict[str, Any] = {
            "batch_size": batch_size or self.train_micro_batch_size_per_gpu(),
            "collate_fn": collate_fn or self.collate_fn,
            "drop_last": self.dataloader_drop_last(),
            "pin_memory": pin_memory and on_gpu,
            "num_workers": 2 * on_gpu if num_local_io_workers is None else num_local_io_workers,
        }
        if data_sampler is not None:
            return torch.utils.data.DataLoader(dataset, sampler=data_sampler, **arguments)
        return DeepSpeedDataLoader(dataset, shuffle=route == "train", **arguments)

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] = {},  # noqa: B006 - DeepSpeed's default; never changed.
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compiles the model with torch.compile. Gathers become part of its graphs.

        With the config's `deepcompile` it also applies the passes that docs/compile.md lists.
        """
        if schedule is not None or compiled_autograd_enabled:
            raise ValueError(
                "`schedule` and `compiled_autograd_enabled` are not supported. "
                "To add a pass, use register_compile_pass"
            )
        arguments = {"backend": backend, **compile_kwargs}
        self._wrapper = self._session.compile(arguments, list(self._passes.values()))

    def register_compile_pass(
        self, pass_name: str, pass_fn: Callable[[torch.fx.Graph, str], None]
    ) -> None:
        """Before `compile`: `pass_fn(graph, "forward" or "backward")` runs after our passes."""
        if not self._config["compile.deepcompile"] or self._session.compiled:
            raise RuntimeError(
                "a pass needs config key 'compile.deepcompile', and goes before compile()"
            )
        if not callable(pass_fn) or pass_name in self._passes:
            raise ValueError(f"the pass {pass_name!r} needs a name of its own, and a function")
        self._passes[pass_name] = pass_fn

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] = {},
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """On every rank: saves all of training under `save_dir/tag`, whole or not at all.

        It is durable on return or, with `shardline.async_save`, once `wait_for_checkpoint` or the
        next update returns. A failure raises on all ranks, and training can go on.
        """
        tag = f"global_step{self.global_steps}" if tag is None else tag
        arguments = (save_dir, tag, client_state, save_latest, exclude_frozen_parameters)
        progress = Progress(self, self._session.window)
        with interrupts.saving():
            save.save(self._session, self.lr_scheduler, progress, *arguments)
        return True

    def wait_for_checkpoint(self) -> None:
        """On every rank: waits for an asynchronous save, and raises its error."""
        self._session.runtime.native.finish_save()

    @interrupts.atomic
    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """On every rank: loads `tag`, or the latest checkpoint, of any world size, stage and tier.

        Returns its directory and its `client_state`, or (None, None) with no `tag` and no
        checkpoint. One that is missing, partial, damaged or of another model raises on all ranks.
        """
        parts = Parts(
            strict=bool(load_module_strict),
            optimizer=bool(load_optimizer_states and not load_module_only),
            scheduler=bool(load_lr_scheduler_states and not load_module_only),
            progress=not load_module_only,
        )
        progress = Progress(self, self._session.window)
        return load.load(
            self._session, self.lr_scheduler, progress, load_dir, tag, parts, custom_load_fn
        )

    @interrupts.patient
    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """On every rank: writes the `state_dict`, in the dtypes that it trains in, to one file.

        The file is for `torch.load`, unless its name ends in `.safetensors`.
        """
        export.export_live(self._session, save_dir, save_filename, exclude_frozen_parameters)
        return True

    def save_fp16_model(
        self, save_dir: str | os.PathLike[str], save_filename: str = "pytorch_model.bin"
    ) -> bool:
        """The old name of `save_16bit_model`."""
        return self.save_16bit_model(save_dir, save_filename)

    def save_on_signal(
        self,
        save_dir: str | os.PathLike[str],
        client_state: ClientState = None,
        signals: Iterable[signal.Signals] = (signal.SIGTERM, signal.SIGUSR1),
    ) -> None:
        """On every rank: once any has received one of `signals`, all save after the next update.

        Then `step` raises SystemExit with 128 plus the signal's number. `client_state` may be a
        function, which is called at the save.
        """
        directory = directory_of(save_dir, "save_dir")
        self._end_preemption()
        self._preemption = Preemption(directory, client_state, signals)

    def _end_preemption(self) -> None:
        if (preemption := self._preemption) is not None:
            self._preemption = None
            preemption.close()

    def _save_and_exit(self, preemption: Preemption, number: int) -> NoReturn:
        self._preemption = None  # Its handlers stay, so that a further signal cannot end the save.
        self.save_checkpoint(preemption.save_dir, client_state=preemption.client_state())
        self.wait_for_checkpoint()
        if self.global_rank == 0:
            name = signal.Signals(number).name
            logger.warning("saved step %d after %s, and exiting", self.global_steps, name)
        raise SystemExit(128 + number)

    def memory_report(self) -> dict[str, Any]:
        """This rank's bytes by tier and kind, the plan in force, and the planner's prediction."""
        runtime = self._session.runtime
        return _report.memory_report(runtime.native.report(), runtime.names)

    def replan(self) -> None:
        """On every rank, between accumulation windows: profiles the next steps for a new plan."""
        self._session.release_holds()
        self._session.runtime.native.replan()
        self._session.budget.restart()

    def empty_partition_cache(self) -> None:
        """On every rank: drops gathered weights, and frees the kept ones until the next step."""
        self._session.release_holds()
        self._session.runtime.native.drop_gathered()

    @contextlib.contextmanager
    def record_timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes what this rank does within the block, and the prediction, as a Perfetto trace."""
        native = self._session.runtime.native
        with open(local_path(path), "w") as file:
            native.start_timeline()
            try:
                yield
            finally:
                timelines = {f"rank {self.global_rank}": native.stop_timeline()}
                if forecast := native.report()["forecast"]:
                    timelines["predicted"] = forecast["timeline"]
                file.write(_report.perfetto(timelines))

    def destroy(self) -> None:
        """Frees gradients and optimizer state. The model keeps its weights and can be reused."""
        if self._live_session is not None:
            session, self._live_session, self.optimizer = self._live_session, None, None
            try:
                session.close()
                self.monitor.close()
                self._end_preemption()
                session.runtime.native.finish_save()
            finally:
                retire(session.runtime, session.handles, session.model, session.optimizer)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        return self._session.window.is_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Overrides the count of micro-steps until it is called again. None ends the override."""
        self._session.window.forced_boundary = is_boundary

    def get_global_grad_norm(self) -> float | None:
        """The last update's norm over all ranks, before clipping."""
        return self._grad_norm

    def get_lr(self) -> list[float]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("lr", math.nan) for group in groups]  # Some optimizers have none.

    def get_mom(self) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def was_step_applied(self) -> bool:
        return self._step_applied

    @property
    def micro_steps(self) -> int:
        return self._session.window.count


def session_of(engine: DeepSpeedEngine) -> Session[MicroSteps]:
    """For the package's other modules. It is no method, since the engine's methods are public."""
    return engine._session


@contextlib.contextmanager
def timed_forward_pass(engine: DeepSpeedEngine) -> Iterator[None]:
    """The session's `forward_pass`, timed if the config has `wall_clock_breakdown`."""
    with engine._session.forward_pass(), engine._log.timed("forward"):
        yield


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
