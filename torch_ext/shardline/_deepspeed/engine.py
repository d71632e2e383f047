"""The engine that `initialize` returns: DeepSpeed's training methods over a session."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils import _pytree as pytree

from shardline._checkpoint.preemption import Preemption
from shardline._config.config import Config
from shardline._deepspeed.accessors import Accessors
from shardline._deepspeed.accumulation import Accumulation
from shardline._deepspeed.data_loader import DeepSpeedDataLoader, check_dataset
from shardline._deepspeed.engine_optimizer import EngineOptimizer, update_through
from shardline._deepspeed.errors import ArgumentError, OrderError, lacks_attribute
from shardline._deepspeed.groups import Groups
from shardline._deepspeed.library_methods import LibraryMethods
from shardline._deepspeed.memory import Memory
from shardline._deepspeed.monitors.master import MonitorMaster
from shardline._deepspeed.progress import MicroSteps, Progress, follow_assignment
from shardline._deepspeed.saving import Saving
from shardline._deepspeed.step_log import StepLog
from shardline._job import elastic
from shardline._session import resources
from shardline._session.retirement import retire
from shardline._session.session import Session
from shardline._util import interrupts


class DeepSpeedEngine(Accessors, Groups, Accumulation, Saving, Memory, LibraryMethods, nn.Module):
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
        self.lr_scheduler = session.followed.scheduler = scheduler
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.collate_fn: Callable[[list[Any]], Any] | None = None
        self.monitor = monitor
        self.device = session.runtime.device
        self._mesh = session.runtime.mesh
        self.global_rank = self._mesh.job_rank
        self.world_size = self._mesh.size
        self.mpu: Any = None
        self.mesh_device: DeviceMesh | None = None
        self.sparse_tensor_module_names: set[str] = set()  # All gradients travel as dense ones.
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.global_steps = 0
        self.global_samples = 0
        self.skipped_steps = 0
        self._config = config
        self._live_session: Session[MicroSteps] | None = session
        self._grad_norm: float | None = None
        self._step_applied = False
        self._log = StepLog(config, monitor, self.device, self._mesh.rank)
        self._preemption: Preemption | None = None
        self._passes: dict[str, Callable[[torch.fx.Graph, str], None]] = {}
        self._is_built = True

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
        try:
            return getattr(self.module, name)
        except AttributeError:
            if hasattr(type(self.module), name):  # Its own property has failed.
                raise
            raise lacks_attribute("engine", name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the model is also assigned there."""
        if name == "optimizer" and value is not None and not hasattr(value, "_session"):
            raise ValueError(
                "an engine's optimizer cannot be replaced. Call destroy(), and initialize the "
                "model again with the new one"
            )
        if session := vars(self).get("_live_session"):
            follow_assignment(session, name, value)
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

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._config["fp16.enabled"] and self._config["fp16.auto_cast"]:
            inputs, kwargs = pytree.tree_map_only(torch.Tensor, _to_half, (inputs, kwargs))
        compiling = torch.compiler.is_compiling()
        with self._session.precision() if compiling else timed_forward_pass(self):
            return self.module(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of `loss`, divided by the accumulation steps. Returns that loss."""
        _check_loss(loss)
        is_first = not self._session.has_gradients
        with self._log.timed("backward"):
            counted = self._session.backward(loss, retain_graph, scale_wrt_gas)
        self._log.add_loss(counted, self.global_steps + 1, is_first)
        self._session.window.passes += 1
        if not self._session.window.managed:  # Then it is the passes that count micro-batches.
            self._note_batch_counted()
        return counted

    def _note_batch_counted(self) -> None:
        if isinstance(self.training_dataloader, DeepSpeedDataLoader):
            self.training_dataloader._awaits_step = False

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times fp16's loss scale, for a `backward()` of your own."""
        _check_loss(loss)
        return self._session.scaler.scale(loss)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates the weights at the end of the window."""
        self._step(lr_kwargs or {})

    @interrupts.atomic
    def _step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """With None, the scheduler is the caller's to step."""
        session, micro_steps = self._session, self._session.window
        if not micro_steps.syncs:
            raise OrderError(
                "engine.step() cannot be called inside no_sync() or coalesce_grad_reduction()"
            )
        self._step_applied = False
        self._note_batch_counted()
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
        micro_batches = session.window.end()
        self._grad_norm = state.gradient_norm
        self._step_applied = not state.skipped
        self.global_steps += 1
        samples = micro_batches * self.train_micro_batch_size_per_gpu() * self._mesh.samples
        self.global_samples += samples
        self._log.add_samples(samples)
        if state.skipped:
            self.skipped_steps += 1
            session.report_skip(self.global_steps, state.futile_skips)
        else:
            self._schedule(lr_kwargs)
        scale = session.loss_scale if session.scales_loss else None
        counts = (self.global_steps, self.global_samples, self.skipped_steps)
        self._log.end_step(session.runtime, *counts, self.get_lr(), state.gradient_norm, scale)
        if session.snapshots is not None:
            progress = Progress(self, session.window)
            session.snapshots.after_update(session, progress, self.global_steps)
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
        """A loader of this rank's share. It shuffles only on the route "train".

        Context-parallel and tensor-parallel ranks get the same, whole samples.
        """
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
        share = self._mesh.sample_index, self._mesh.samples
        if route == "train" and (torchft := self._config.options.torchft):
            share = torchft.replica * share[1] + share[0], torchft.replicas * share[1]
        loader = DeepSpeedDataLoader(dataset, shuffle=route == "train", share=share, **arguments)
        if route == "train" and elastic.hosts():
            # An epoch of whole steps ends in the same way on any number of hosts.
            loader.sampler.turns = self.gradient_accumulation_steps()
        return loader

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
        self._session.compile(arguments, list(self._passes.values()))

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

    def destroy(self) -> None:
        """Frees gradients and optimizer state. The model keeps its weights and can be reused."""
        if self._live_session is not None:
            session, self._live_session, self.optimizer = self._live_session, None, None
            try:
                session.close()
                self.monitor.close()
                self._end_preemption()
                session.runtime.native.finish_save()
                resources.unpark_tensors(session)  # Only now, when there is most room.
            finally:
                retire(session.runtime, session.handles, session.model, session.optimizer)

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


def session_of(engine: DeepSpeedEngine) -> Session[MicroSteps]:
    """For the package's other modules. It is no method, since the engine's methods are public."""
    return engine._session


@contextlib.contextmanager
def timed_forward_pass(engine: DeepSpeedEngine) -> Iterator[None]:
    """The session's `forward_pass`, timed if the config has `wall_clock_breakdown`."""
    with engine._session.forward_pass(), engine._log.timed("forward"):
        yield


def _check_loss(loss: object) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ArgumentError("`loss` must be a scalar tensor, or a tensor of one element")


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
