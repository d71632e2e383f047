"""`ShardlineStrategy`: Lightning's DDP strategy, with `shard` in the place of DDP's wrapper.

Lightning keeps the loop, and with it precision, clipping, accumulation and the schedulers. It
launches the ranks and connects them as it does for DDP.
"""

# mypy: allow-subclassing-any

import contextlib
import datetime
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from shardline._checkpoint.load import load
from shardline._checkpoint.training_state import Parts
from shardline._config.config import Config
from shardline._deepspeed.zero_init import Init
from shardline._lightning import checkpoints
from shardline._lightning.checkpoints import SHARDED, LazyWeights
from shardline._lightning.evaluation import UnevenBatches
from shardline._lightning.package import ADVICE, pl
from shardline._plain.checkpoints import loop_of
from shardline._plain.loop import find_loop
from shardline._plain.settings import DEFAULT_STAGE, read_config
from shardline._plain.shard import shard
from shardline._util import interrupts
from shardline._util.paths import local_path

_BUFFER_BUCKET_BYTES = 250 << 20


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class ShardlineStrategy(pl.strategies.DDPStrategy):
    """`stage` and `config` are those of `shardline.shard`, and the rest those of `DDPStrategy`.

    With `broadcast_buffers`, the ranks take rank 0's buffers after each update, as under DDP.
    """

    strategy_name = "shardline"
    model: Any

    def __init__(
        self,
        stage: int | str = DEFAULT_STAGE,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
        *,
        broadcast_buffers: bool = True,
        process_group_backend: str | None = None,
        timeout: datetime.timedelta = datetime.timedelta(minutes=30),
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        precision_plugin: Any = None,
    ) -> None:
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
        )
        self._stage, self._config = stage, config
        self._broadcasts_buffers = broadcast_buffers
        self._step_of_buffers: int | None = None
        # What the model was when this strategy sharded it.
        self._sharded: list[Any] | None = None
        self._loading: Path | None = None  # The directory of the checkpoint that was read last.
        self._saving: LazyWeights | None = None

    def __repr__(self) -> str:
        """The other package's Trainer quotes it when it refuses the strategy."""
        return f"{type(self).__name__}(stage={self._stage!r})  # {ADVICE}"

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """It has none of DDP's names."""

    # Setting up.

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """Goes around `configure_model`."""
        config = self._read_config()
        with Init(config=config.source, enabled=config.options.stage == 3):
            yield

    def setup(self, trainer: Any) -> None:
        self._check()
        self.accelerator.setup(trainer)
        if trainer.state.fn == "fit":
            if self._layer_sync:
                self.model = self._layer_sync.apply(self.model)
            self.precision_plugin.convert_module(self.model)
            self.setup_optimizers(trainer)
            optimizer = self._main_optimizer()
            if not self._is_sharded() or optimizer is not loop_of(self.model).session.optimizer:
                self._shard(optimizer)
        else:
            self._shard_weights()
        self.setup_precision_plugin()
        self._step_of_buffers = None
        others = (c for c in trainer.callbacks if not isinstance(c, UnevenBatches))
        trainer.callbacks = [UnevenBatches(), *others]

    def _shard_weights(self) -> None:
        """If they are sharded already, the optimizer's state stays for a `save_checkpoint`."""
        self.precision_plugin.convert_module(self.model)
        if not self._is_sharded():
            self._reset_optimizers_and_schedulers()
            self._shard(None)

    def _shard(self, optimizer: Optimizer | None) -> None:
        """Lightning has chosen the device, and these variables tell `shard` of it."""
        device = self.root_device
        variables = {"DS_ACCELERATOR": device.type} | (
            {"LOCAL_RANK": "0"} if device.index == 0 else {}
        )
        with _environment(variables):
            shard(self.model, optimizer, self._stage, config=self._config)
        self.model_to_device()  # The module notes it.
        self._sharded = self._describe_model()

    def _read_config(self) -> Config:
        try:
            return read_config(self._config, self._stage, self.world_size)
        except ValueError as error:
            error.add_note(
                "Under ShardlineStrategy the loop is the Trainer, which has the arguments "
                "precision, gradient_clip_val and accumulate_grad_batches"
            )
            raise

    def _check(self) -> None:
        options = self._read_config().options
        for field in ("snapshot_steps", "node_local_storage", "keep_checkpoints"):
            if getattr(options, field):
                raise ValueError(
                    f"ShardlineStrategy cannot use {options.name(field)}: Lightning keeps and "
                    "resumes its own checkpoints, in a directory that all ranks share"
                )
        if options.async_save:
            raise ValueError(
                "ShardlineStrategy cannot use 'async_save': Lightning removes an old checkpoint as "
                "soon as the save of a new one returns"
            )
        if self.root_device.type not in ("cpu", "cuda"):
            raise ValueError(f"ShardlineStrategy needs the CPU or CUDA, not {self.root_device}")
        if type(self.checkpoint_io) is not pl.plugins.TorchCheckpointIO:
            raise ValueError(
                f"ShardlineStrategy writes its own checkpoints, so it cannot use the plugin "
                f"{type(self.checkpoint_io).__name__}"
            )
        if self.precision_plugin.precision == "64-true":
            raise ValueError("ShardlineStrategy has no precision '64-true'. Use '32-true'")

    def _describe_model(self) -> list[Any]:
        loop = find_loop(self.model)
        return [loop and weakref.ref(loop), *((id(p), p.dtype) for p in self.model.parameters())]

    def _is_sharded(self) -> bool:
        return self._sharded == self._describe_model()

    def _main_optimizer(self) -> Optimizer | None:
        """A session has one. Any other steps on the averaged gradients, and keeps its state."""

        def size(optimizer: Optimizer) -> int:
            return sum(p.numel() for group in optimizer.param_groups for p in group["params"])

        return max(filter(size, self.optimizers), key=size, default=None)

    def teardown(self) -> None:
        """The model stays sharded and on its device, since it may be too large to be whole."""
        if (trainer := self.lightning_module and self.lightning_module._trainer) is not None:
            trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, UnevenBatches)]
            if trainer.state.fn == "fit" and self._layer_sync:
                self.model = self._layer_sync.revert(self.model)
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    # The steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """As under DDP it is a call of the model, so that the engine sees one forward pass."""
        module = self.lightning_module
        self._share_buffers()
        if not module.automatic_optimization:  # It has backward passes and updates inside.
            return super().training_step(*args, **kwargs)
        with self.precision_plugin.train_step_context():
            return self._forward_redirection(module, module, "training_step", *args, **kwargs)

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        return loop_of(self.model).session.window()

    def on_validation_start(self) -> None:
        self._share_buffers()

    on_test_start = on_predict_start = on_validation_start

    def _share_buffers(self) -> None:
        """Collective."""
        step, self._step_of_buffers = self._step_of_buffers, self.model.trainer.global_step
        if not self._broadcasts_buffers or step == self._step_of_buffers or self.world_size == 1:
            return
        if buffers := [buffer.detach() for buffer in self.model.buffers()]:
            group: Any = dist.group.WORLD
            dist._broadcast_coalesced(group, buffers, _BUFFER_BUCKET_BYTES, 0)

    # Checkpoints.

    def lightning_module_state_dict(self) -> Any:
        self._saving = LazyWeights(self.lightning_module.state_dict)
        return self._saving

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        if getattr(optimizer, "optimizer", optimizer) is loop_of(self.model).session.optimizer:
            return SHARDED
        return super().optimizer_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("ShardlineStrategy saves to a file system, with no `storage_options`")
        own, self._saving = self._saving, None
        own = LazyWeights(self.lightning_module.state_dict) if own is None else own
        # A name may hold a metric that differs between the ranks.
        path = local_path(self.broadcast(filepath), "the checkpoint's path")
        checkpoints.save(self.model, checkpoint, own, path)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            checkpoints.remove(local_path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """Reads all but what is sharded. A file is another strategy's, or of weights only."""
        path = self.broadcast(checkpoint_path)
        self._loading = None
        if os.path.isdir(path := os.path.expanduser(path)):
            self._loading, checkpoint = checkpoints.read_directory(
                Path(path).resolve(), weights_only
            )
            return checkpoint
        if checkpoints.is_archive(path):  # Mapped, the ranks of a host share it.
            return torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
        return super().load_checkpoint(path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """It comes before `setup`, so that callbacks and `configure_optimizers` see them."""
        weights = checkpoint["state_dict"]
        if not isinstance(weights, LazyWeights):
            self.model.load_state_dict(weights, strict=strict)
        elif not weights.untouched:
            self.model.load_state_dict(weights.data, strict=strict)
        else:
            self._check()
            self._shard_weights()
            self._load(Parts(strict, optimizer=False, scheduler=False, progress=False))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Callbacks have added their parameter groups by now, and may have written the weights."""
        strict = self.model.strict_loading
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            if state == SHARDED:
                self._load(
                    Parts(strict, optimizer=True, scheduler=False, progress=True, weights=False)
                )
            else:
                optimizer.load_state_dict(state)

    @interrupts.atomic
    def _load(self, parts: Parts) -> None:
        assert self._loading is not None
        loop = loop_of(self.model)
        load(loop.session, None, loop, self._loading.parent, self._loading.name, parts, None)
