"""Every config key that Shardline knows, by its dotted path. docs/config.md is made from it."""

import math

import torch

from shardline._config import value_types as r
from shardline._config.key import (
    ALWAYS,
    ANY_SIZE,
    SECTION,
    Key,
    idle,
    idle_feature,
    refused,
    under,
)
from shardline._config.monitor_schema import MONITOR_KEYS
from shardline._config.torchft import TORCHFT_KEYS
from shardline._config.zero_schema import OFFLOADS, ZERO_KEYS
from shardline._options import GRAPH_PASSES, PLANNER_PASSES

MOST_TIMEOUT_S = 999_999

_POSITIVE = r.number(above=True)
_HALVES = (torch.bfloat16, torch.float16)
_DTYPE = r.dtype(torch.float32, *_HALVES)
_ORDERED = "events order all work; engine.record_timeline() shows it"
_REAL = "profiles come from real steps, and not from copies of inputs"
_FREED = "the compiled backward pass frees each input after its last use"
_FINITE = "every update checks that the gradients are finite"
_REPORT = "engine.memory_report() and record_timeline() show memory and time"
_OWN_SAVE = "Shardline has its own checkpoints; see shardline.async_save"


_TOP = {
    "train_batch_size": Key(
        r.whole(1),
        None,
        "the samples in an update: the next two keys times the number of ranks. Ranks that share "
        "their samples count as one",
    ),
    "train_micro_batch_size_per_gpu": Key(
        r.whole(1),
        None,
        "the samples in one forward pass of a rank. Give this or `train_batch_size`",
    ),
    "gradient_accumulation_steps": Key(
        r.whole(1), None, "the micro-batches of a rank in an update"
    ),
    "managed_gradient_accumulation": Key(
        r.flag,
        True,
        "with false, every `step()` is an update of all the backward passes since the last. Their "
        "losses are still divided by `gradient_accumulation_steps`",
    ),
    "gradient_allreduce_op": Key(
        r.one_of("mean", "sum"), "mean", "`mean` or `sum`: how the ranks' gradients are combined"
    ),
    "gradient_clipping": Key(
        r.number(), 1.0, "gradients are clipped to this global norm; 0 turns clipping off"
    ),
    "gradient_predivide_factor": Key(
        _POSITIVE,
        1.0,
        "divides gradients before the ranks sum them. The result is still the average",
    ),
    "prescale_gradients": Key(
        r.flag, False, "divides gradients by the world size before the ranks sum them"
    ),
    "communication_data_type": Key(
        _DTYPE,
        None,
        "`fp32`, `bf16` or `fp16`: gradients are rounded to this type to be sent. "
        "By default they travel in their own. Sums are in fp32. "
        "Stage 0 on the CPU's copying path always sends fp32, except in reproducible mode",
    ),
    "dataloader_drop_last": Key(r.flag, False, "the data loader leaves out a short last batch"),
    "steps_per_print": Key(
        r.whole(1, r.MAX_SIZE),
        None,
        "the steps between two [log lines](monitoring.md) with the loss, speed and memory",
        neutral=(math.inf,),
    ),
    "wall_clock_breakdown": Key(
        r.flag, False, "logs each step's time by phase, and waits for the GPU to measure it"
    ),
    "sequence_parallel_size": Key(
        r.whole(1),
        1,
        "each run of so many ranks [shares its samples](context-parallel.md#deepspeeds-arguments)",
        neutral=(0, 1),
    ),
    "data_parallel_size": Key(
        r.whole(1), None, "the number of those runs, which must fit the job", neutral=(0,)
    ),
    "zero_allow_untested_optimizer": idle("any optimizer is accepted"),
    "zero_force_ds_cpu_optimizer": idle("any optimizer is accepted"),
    "allgather_size": idle("weights gather in place", r.size()),
    "fp32_allreduce": idle("gradients are always summed in fp32"),
    "disable_allgather": idle("weights are always gathered"),
    "sparse_gradients": idle_feature(
        "sparse gradients are accepted, and travel as dense ones", r.flag
    ),
    "activation_checkpointing": idle_feature(
        "it tunes checkpointing.checkpoint, which is torch's here",
        r.section(
            partition_activations=r.flag,
            cpu_checkpointing=r.flag,
            contiguous_memory_optimization=r.flag,
            synchronize_checkpoint_boundary=r.flag,
            profile=r.flag,
            number_checkpoints=r.whole(0),
        ),
    ),
    "autotuning": idle_feature('use the stage "auto", or `shardline plan`', SECTION),
    "comms_logger": idle_feature(_REPORT, SECTION),
    "dump_state": idle_feature("rank 0 always prints the settings", r.flag),
    "flops_profiler": idle_feature("use torch.utils.flop_counter", SECTION),
    "graph_harvesting": idle_feature("the update is one fused kernel", r.flag),
    "hybrid_engine": idle_feature("`generate` runs on the training model", SECTION),
    "log_level": idle_feature("set the level of utils.logger", r.level),
    "memory_breakdown": idle_feature(_REPORT, r.flag),
    "timers": idle_feature("no timer runs without wall_clock_breakdown", SECTION),
    "nebula": idle_feature(_OWN_SAVE, SECTION),
    "datastates_ckpt": idle_feature(_OWN_SAVE, SECTION),
    "vocabulary_size": idle_feature("nothing depends on it", r.whole(0)),
    "seq_parallel_communication_data_type": idle_feature("see communication_data_type", _DTYPE),
    "use_data_before_expert_parallelism": idle_feature("the mesh has the order of ranks", r.flag),
    "amp": refused("Apex is not supported; use torch_autocast"),
    "pipeline": refused("use shardline.shard with torch.distributed.pipelining"),
    "expert_parallel": refused("make the experts DTensors on a dimension of the mesh"),
    "elasticity": refused(
        "it would choose the batch size; give that, and `shardline run` a range in --num_nodes"
    ),
    "weight_quantization": refused("it would change the weights themselves"),
    **dict.fromkeys(
        ("compression_training", "quantize_training", "eigenvalue", "progressive_layer_drop"),
        refused("it changes the model while it trains, which is not supported"),
    ),
    **dict.fromkeys(
        ("curriculum_learning", "data_efficiency"),
        refused("the engine does not choose the data; do that in your data loader"),
    ),
    "sparse_attention": refused("DeepSpeed's attention layers are not part of Shardline"),
}

_PLAN = "the model's tp_plan says how it is split"
_TENSOR_PARALLEL = under(
    "tensor_parallel",
    autotp_size=Key(
        r.whole(1),
        0,
        "each run of so many ranks [splits a transformers model](tensor-parallel.md) by its "
        "`tp_plan`",
        neutral=(0, 1),
    ),
    tp=idle_feature(_PLAN, SECTION),
    preset_model=idle_feature(_PLAN, r.text),
    dtype=idle_feature("see bf16 and fp16", r.anything),
    tp_overlap_comm=idle_feature("torch launches the collectives between tensor ranks", r.flag),
    keep_module_on_host=idle_feature("the model stays where it is until it is split", r.flag),
    partition_config=refused(_PLAN),
    injection_policy_tuple=refused(_PLAN),
    replace_with_kernel_inject=refused("DeepSpeed's kernels are not part of Shardline"),
)

_OPTIMIZER = {
    **under(
        "optimizer",
        type=Key(
            r.text,
            None,
            "`Adam`, `AdamW`, [`Lion`, `Muon`](optimizers.md#deepspeeds-optimizers), or another "
            "class of `torch.optim`, whose arguments go in `params`",
        ),
        torch_adam=idle("it belongs in optimizer.params"),
        legacy_fusion=idle("the update is always fused"),
    ),
    **under(
        "optimizer.params",
        lr=Key(r.number(), None, "as in `torch.optim`"),
        weight_decay=Key(r.number(), None, "as in `torch.optim`, but 0 by default for Adam"),
        betas=Key(r.betas, None, "as in `torch.optim`"),
        momentum=Key(r.number(), None, "as in `torch.optim`"),
        bias_correction=Key(
            r.flag, True, "whether `Adam` and `AdamW` correct the bias of their moments"
        ),
        adam_w_mode=Key(r.flag, True, "`Adam` decouples weight decay unless this is false"),
        torch_adam=Key(r.flag, False, "takes torch's default weight decay"),
        fp32_optimizer_states=idle("see bf16.bf16_optimizer_states"),
        set_grad_none=idle(ALWAYS),
        max_grad_norm=refused("use gradient_clipping"),
    ),
    "scheduler.type": Key(
        r.text,
        None,
        "`WarmupLR`, `WarmupDecayLR`, `WarmupCosineLR`, `OneCycle`, `LRRangeTest` or a class of "
        "`torch.optim.lr_scheduler`, whose arguments go in `scheduler.params`",
    ),
}

_LOSS_SCALE = {
    "loss_scale": Key(r.number(), 0.0, "a fixed loss scale, or 0 for a dynamic one"),
    "initial_scale_power": Key(r.whole(0, 126), 16, "the dynamic scale starts at 2 to this power"),
    "min_loss_scale": Key(r.number(), 1.0, "the smallest dynamic scale"),
    "loss_scale_window": Key(
        r.whole(0), 1000, "the scale doubles after this many steps without an overflow"
    ),
    "hysteresis": Key(r.whole(1), 2, "the scale halves after this many overflows"),
    "consecutive_hysteresis": Key(
        r.flag, False, "only overflows in a row count towards `hysteresis`"
    ),
}

_PRECISION = {
    **under(
        "bf16",
        enabled=Key(r.flag, False, "bf16 parameters with fp32 masters"),
        bf16_master_weights_and_grads=Key(
            r.flag,
            False,
            "keeps [no fp32 masters](fewer-bytes.md) and rounds updates stochastically, which is "
            "lossy. Gradients are still summed in fp32",
        ),
        bf16_optimizer_states=Key(r.flag, False, "keeps the moments in bf16"),
        immediate_grad_update=idle(ALWAYS),
        check_grad_overflow=idle(_FINITE),
        check_overflow=idle(_FINITE),
        **{name: idle("it is for fp16", key.read) for name, key in _LOSS_SCALE.items()},
        auto_cast=idle("it is for fp16"),
    ),
    **under(
        "fp16",
        enabled=Key(r.flag, False, "fp16 parameters with fp32 masters, and a loss scale"),
        auto_cast=Key(r.flag, False, "casts floating-point inputs"),
        **_LOSS_SCALE,
        opt_level=idle("it is for Apex", r.text),
        fp16_master_weights_and_grads=refused("masters in fp16 are not supported; use bf16's"),
    ),
    **under(
        "torch_autocast",
        enabled=Key(r.flag, False, "runs the engine's forward pass under `torch.autocast`"),
        dtype=Key(
            r.dtype(*_HALVES),
            None,
            "`bf16` or `fp16`; by default torch's for the device. `fp16` also scales the loss",
        ),
        lower_precision_safe_modules=idle("see communication_data_type", r.list_of_text),
    ),
    **under(
        "data_types",
        grad_accum_dtype=idle_feature("gradients are always summed in fp32", _DTYPE, "fp32"),
        param_dtype=refused("use bf16 or fp16, or cast the model"),
        buffer_dtype=Key(
            _DTYPE,
            None,
            "`fp32`, `bf16` or `fp16`: casts floating-point buffers, except those of batch norm",
        ),
    ),
}

_ON_DEMAND = "the planner offloads {} [as far as the budget demands](planner.md#offload-on-demand)"
_CALLED = "engine.compile() and its arguments decide"
_COMPILE = under(
    "compile",
    deepcompile=Key(r.flag, False, "`engine.compile()` applies [our passes](compile.md)"),
    offload_opt_states=Key(r.flag, False, _ON_DEMAND.format("optimizer state")),
    offload_parameters=Key(r.flag, False, _ON_DEMAND.format("weights")),
    offload_activation=Key(r.flag, False, _ON_DEMAND.format("activations")),
    symmetric_memory=Key(
        r.flag, False, "gathers through [memory that NCCL allocates](gpu.md#symmetric-memory)"
    ),
    debug_log=idle("TORCH_LOGS=post_grad_graphs shows the graphs"),
    double_buffer=idle(ALWAYS),
    free_activation=idle(_FREED),
    free_activation_threshold=idle(_FREED, r.size()),
    keep_all_input_tensors=idle(_REAL),
    keep_int_input_tensors=idle(_REAL),
    offload_activation_pin_memory=idle(ALWAYS),
    **{
        f"sync_{when}_{what}": idle(_ORDERED)
        for when in ("before", "after")
        for what in ("allgather", "reduce")
    },
    enabled=idle(_CALLED),
    disable=idle(_CALLED),
    backend=idle(_CALLED, r.text),
    kwargs=idle(_CALLED, SECTION),
    passes=refused("the stage decides which passes run"),
)

_CHECKPOINT = under(
    "checkpoint",
    tag_validation=idle(
        "tags that differ between ranks are always an error", r.one_of("ignore", "warn", "fail")
    ),
    load_universal=idle(ANY_SIZE),
    parallel_write=idle_feature(ALWAYS, SECTION),
    writer=idle_feature(_OWN_SAVE, SECTION),
    checkpoint_serialization=idle(_OWN_SAVE),
    use_node_local_storage=Key(
        r.flag, False, "each host saves [on its own disk](long-runs.md#without-a-shared-disk)"
    ),
)

_OWN = {
    **under(
        "shardline",
        transport=Key(
            r.one_of("auto", "shm", "gloo", "nccl"),
            "auto",
            "`shm` or `gloo` on CPUs, or `nccl` on GPUs. `auto` is `nccl` "
            "[with a GPU](gpu.md#choosing-the-device), else shared memory among ranks that share a "
            "host, container and user, and Gloo between those. `shm` insists on one host, and "
            "`gloo` uses no shared memory",
        ),
        share_memory=Key(
            r.flag,
            None,
            "true takes [the shared path](training.md#the-shared-path-and-the-copying-path), which "
            "is the default wherever it is possible. False takes the copying path, even in a job "
            "of one rank",
        ),
        shard_size=Key(
            r.shard_size,
            None,
            "each run of so many data ranks shards the model among itself, and the runs are "
            '[replicas](meshes.md). `"host"` takes the ranks of a host. By default all shard it',
        ),
        timeout_s=Key(
            r.number(0, 1e6, above=True),
            None,
            "the seconds that a rank [waits](errors.md#deadlines) for the others, or for a disk "
            "that makes no progress. By default it is the process group's timeout",
        ),
        disabled_passes=Key(
            r.some_of(*GRAPH_PASSES, *PLANNER_PASSES), (), "[passes](compile.md#passes) to turn off"
        ),
        async_save=Key(
            r.flag, False, "saves [in the background](checkpoints.md#in-the-background)"
        ),
        keep_checkpoints=Key(
            r.whole(1), None, "a save [removes all but the last so many](long-runs.md#rotation)"
        ),
        reproducible=Key(
            r.flag,
            False,
            "[the same bits](checkpoints.md#reproducible-training) at any world size and stage",
        ),
        optimizer_state=Key(
            r.state_bits,
            "32bit",
            "`8bit` keeps the moments of a fused optimizer [in 8 bits](fewer-bytes.md), which is "
            "lossy",
        ),
        optimizer_needs=Key(
            r.one_of("elements", "tensors", "model"),
            None,
            "`elements`, `tensors` or `model`: [what an optimizer must see](optimizers.md)",
        ),
    ),
    "shardline.snapshot.every_steps": Key(
        r.steps_or_auto,
        None,
        "keeps [a snapshot in memory](long-runs.md#snapshots) after every so many updates. "
        '`"auto"` spends at most 3% of the time on that',
    ),
    **under(
        "shardline.memory_budget",
        device=Key(
            r.byte_count,
            None,
            "[the most that a rank holds](memory.md#the-budget), in bytes or as "
            '`"20GiB"` or `"500MB"`. [The planner](planner.md) spends what is spare',
        ),
        host=Key(r.byte_count, None, "the same for host memory"),
    ),
}

KEYS: dict[str, Key] = {
    **_TOP,
    **_OPTIMIZER,
    **_PRECISION,
    **ZERO_KEYS,
    **_TENSOR_PARALLEL,
    **_COMPILE,
    **MONITOR_KEYS,
    **_CHECKPOINT,
    **_OWN,
    **TORCHFT_KEYS,
}

# Their other keys are arguments of a class, which checks them.
OPEN_SECTIONS = ("optimizer.params", "scheduler.params")
# Sections that a value such as null, or the device "none", turns off whatever else they hold.
SWITCHABLE = frozenset(
    {"aio", "shardline.memory_budget", "shardline.snapshot", "tensor_parallel"}
    | {f"zero_optimization.{name}" for name in OFFLOADS}
)

_Z = "zero_optimization."
# Other names of keys and sections.
ALIASES = {
    "bfloat16": "bf16",
    "aio.thread_count": "aio.intra_op_parallelism",
    f"{_Z}stage3_gather_fp16_weights_on_model_save": (
        f"{_Z}stage3_gather_16bit_weights_on_model_save"
    ),
    f"{_Z}cpu_offload_use_pin_memory": f"{_Z}offload_optimizer.pin_memory",
    **{path.replace(".stage3_", "."): path for path in KEYS if ".stage3_" in path},
}
# Old flags, and the key and value that each stands for if it is true.
OLD_FLAGS = {
    "zero_optimization": (f"{_Z}stage", 1),
    f"{_Z}cpu_offload": (f"{_Z}offload_optimizer.device", "cpu"),
    f"{_Z}cpu_offload_param": (f"{_Z}offload_param.device", "cpu"),
    f"{_Z}cpu_offload_params": (f"{_Z}offload_param.device", "cpu"),
}


def key_at(path: str) -> Key:
    """For a path that has been read."""
    return KEYS.get(path, Key(r.anything))
