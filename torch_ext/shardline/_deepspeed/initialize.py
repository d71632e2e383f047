"""`initialize`: checks the inputs on all ranks, then builds the engine."""

import argparse
import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardline._checkpoint.snapshots import start_snapshots
from shardline._config.announce import announce
from shardline._config.config import Config, ConfigSource
from shardline._deepspeed.auto_tp import split_as_asked
from shardline._deepspeed.data_loader import DeepSpeedDataLoader, check_dataset
from shardline._deepspeed.engine import DeepSpeedEngine, session_of
from shardline._deepspeed.errors import ArgumentError
from shardline._deepspeed.monitors.config import monitor_config_of
from shardline._deepspeed.monitors.master import MonitorMaster
from shardline._deepspeed.optimizers import OptimizerSource, make_optimizer
from shardline._deepspeed.parallelism import Parallelism
from shardline._deepspeed.progress import MicroSteps, Progress
from shardline._deepspeed.schedulers import make_scheduler
from shardline._job.distributed import DEFAULT_PORT, init_distributed
from shardline._plain.pipeline import watch_schedules
from shardline._session.session import Session
from shardline._session.start import starting


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: OptimizerSource = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
    mesh: DeviceMesh | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, DeepSpeedDataLoader | None, Any]:
    """Wraps `model` for sharded training. The mesh's ranks call it, and the first's weights win.

    `optimizer` is a new torch optimizer or a function from parameters to one, and `lr_scheduler` a
    scheduler or a function from the optimizer to one. Without them, the config's are used.
    The model moves to this rank's GPU, if there is one. `mesh` is as for `shard`.
    Returns the engine, its optimizer, a loader for `training_data`, and the scheduler.

    Bad or differing inputs raise ValueError on every rank, with the model unchanged.
    """
    return start_engine(argparse.Namespace(**locals()), replaced=[])


def start_engine(
    given: argparse.Namespace, replaced: list[DeepSpeedEngine]
) -> tuple[DeepSpeedEngine, Optimizer | None, DeepSpeedDataLoader | None, Any]:
    """Takes `initialize`'s arguments. Only if they are good, it ends the engines in `replaced`."""
    model, optimizer, lr_scheduler = given.model, given.optimizer, given.lr_scheduler
    training_data = given.training_data
    init_distributed(
        distributed_port=given.distributed_port,
        dist_init_required=given.dist_init_required,
        verbose=False,
    )
    parallelism = parallelism_of(given)
    params = split_as_asked(model, parallelism, given.mesh, optimizer, given.model_parameters)
    with starting("initialize", model, given.mesh, parallelism.find_mesh) as start:
        _config_source(given)  # Raises unless there is exactly one.
        settings = Config(parallelism.config, start.mesh.samples, is_job=True)
        start.timeout_s, start.facts = settings.options.timeout_s, settings.facts()
        settings.refuse_auto()
        if not isinstance(model, nn.Module):
            raise ArgumentError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
        basic = make_optimizer(optimizer, params, model, settings)
        start.take(model, basic, settings.options, [*map(session_of, replaced)])
        if training_data is not None:
            check_dataset(training_data)
            start.facts["the length of `training_data`"] = str(len(training_data))
        scheduler = make_scheduler(lr_scheduler, basic, settings)
        monitor = MonitorMaster(
            monitor_config_of(settings), start.timeout_s, start.mesh.job_ranks[0]
        )

    while replaced:
        replaced.pop().destroy()
    inputs, runtime = start.inputs, start.create_runtime()
    settings.settle(runtime.options)
    if runtime.mesh.rank == 0:
        passed = {"optimizer": optimizer, "scheduler": lr_scheduler}
        overridden = [k for k, v in passed.items() if v is not None and settings[f"{k}.type"]]
        idle = {name: f"the {name} passed to initialize is used" for name in overridden}
        announce(settings, runtime, inputs.param_specs(), basic, idle)
    window = MicroSteps(settings.options.passes, settings["managed_gradient_accumulation"])
    session = Session(inputs, runtime, window)
    engine = DeepSpeedEngine(model, session, settings, scheduler, monitor)
    engine.mpu = given.mpu
    engine.mesh_device = parallelism.make_device_mesh(runtime.mesh, given.mesh, runtime.device.type)
    if basic is not None:
        watch_schedules()  # Which refuse an engine.
    engine.collate_fn = given.collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    session.snapshots = start_snapshots(session, Progress(engine, window))
    session.passes.replicas.start(session, Progress(weakref.proxy(engine), window))
    session.passes.replicas.resume()
    return engine, engine.optimizer, engine.training_dataloader, scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags. `initialize(args=...)` reads the config's path from them."""
    group = parser.add_argument_group("Shardline")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", help="the path of the JSON config")
    group.add_argument("--deepscale", action="store_true", help="the old name of --deepspeed")
    group.add_argument("--deepscale_config", help="the old name of --deepspeed_config")
    return parser


def _config_source(arguments: argparse.Namespace) -> Any:
    sources = {"config": arguments.config, "config_params": arguments.config_params}
    for name in ("deepspeed_config", "deepscale_config"):
        sources[f"args.{name}"] = getattr(arguments.args, name, None)
    given = [name for name, source in sources.items() if source is not None]
    if len(given) != 1:
        raise ValueError(
            f"initialize needs exactly one config, but got {' and '.join(given) or 'none'}"
        )
    return sources[given[0]]


def parallelism_of(given: argparse.Namespace) -> Parallelism:
    """It stays in `given`."""
    if "parallelism" not in given:
        source = {}
        with contextlib.suppress(ValueError):  # It is reported when the ranks have met.
            source = _config_source(given)
        given.parallelism = Parallelism(source, given.mpu, given.mesh_param)
    return given.parallelism  # type: ignore[no-any-return]
