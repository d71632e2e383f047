"""Every config key that Shardline knows, by its dotted path. docs/config.md is made from it."""

import dataclasses
from typing import Any

import torch

from shardline._config import value_types as r
from shardline._options import GRAPH_PASSES, PLANNER_PASSES


@dataclasses.dataclass(frozen=True)
class Key:
    """It has one of a meaning, a reason for having no effect, and a reason for being refused."""

    read: r.Reader
    default: Any = None
    meaning: str = ""
    no_effect: str = ""
    refused: str = ""
    # A feature, with whatever it holds. It counts as absent if it is off or one of `neutral`.
    is_feature: bool = False
    neutral: tuple[Any, ...] = ()
    for_each_rank: bool = False  # Ranks may give different values.


def _idle(reason: str, read: r.Reader = r.flag) -> Key:
    return Key(read, no_effect=reason)


def _idle_feature(reason: str, *neutral: Any) -> Key:
    return Key(r.anything, no_effect=reason, is_feature=True, neutral=neutral)


def _refused(reason: str, *neutral: Any) -> Key:
    return Key(r.anything, refused=reason, is_feature=True, neutral=neutral)


def _under(section: str, **keys: Key) -> dict[str, Key]:
    return {f"{section}.{name}": key for name, key in keys.items()}


_POSITIVE = r.number(above=True)
_HALVES = (torch.bfloat16, torch.float16)
_ALWAYS = "Shardline always does this"
_CHUNKS = "state streams in chunks, which shardline.memory_budget bounds"
_ORDERED = "events order all work; engine.record_timeline() shows it"
_REAL = "profiles come from real steps, and not from copies of inputs"
_FREED = "the compiled backward pass frees each input after its last use"
_BY_WEIGHT = "weights are gathered one by one as they are used, and small ones together"
_ANY_SIZE = "every checkpoint loads at any world size"
_FINITE = "every update checks that the gradients are finite"
_ALL_RANKS = "state is sharded over all ranks"
_QUANTISED = "quantised traffic and weights would change the result, and are not supported"
_NO_LOG = "use tensorboard or csv_monitor"
_REPORT = "engine.memory_report() and record_timeline() show memory and time"
_OWN_SAVE = "Shardline has its own checkpoints; see shardline.async_save"

# The offload sections of zero_optimization, each with the first stage that it applies to.
OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}
# For each, the key that lets the planner bring back what there is room for.
MOVABLE = {
    "offload_optimizer": "compile.offload_opt_states",
    "offload_param": "compile.offload_parameters",
}


def _offload(name: str, what: str, **own: Key) -> dict[str, Key]:
    return _under(
        f"zero_optimization.{name}",
        device=Key(r.one_of("none", "cpu", "nvme"), "none", f"`cpu` or `nvme`: {what}"),
        nvme_path=Key(r.directory, None, "a directory for the swap file", for_each_rank=True),
        buffer_count=_idle(_CHUNKS, r.whole(0)),
        pin_memory=_idle("what travels to or from a GPU is always pinned"),
        **own,
    )


def _monitor(name: str, what: str) -> dict[str, Key]:
    return _under(
        name,
        enabled=Key(r.flag, False, f"rank 0 writes loss, learning rate and loss scale {what}"),
        output_path=Key(r.text, "", "the directory for the logs", for_each_rank=True),
        job_name=Key(
            r.text,
            "DeepSpeedJobName",
            "the name of a directory in `output_path`",
            for_each_rank=True,
        ),
    )


_TOP = {
    "train_batch_size": Key(
        r.whole(1), None, "the samples in an update: the next two keys times the number of ranks"
    ),
    "train_micro_batch_size_per_gpu": Key(
        r.whole(1),
        None,
        "the samples in one forward pass of a rank. Give this or `train_batch_size`",
    ),
    "gradient_accumulation_steps": Key(
        r.whole(1), None, "the micro-batches of a rank in an update"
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
        r.dtype(torch.float32, *_HALVES),
        None,
        "`fp32`, `bf16` or `fp16`: gradients are rounded to this type to be sent. Sums are in fp32",
    ),
    "dataloader_drop_last": Key(r.flag, False, "the data loader leaves out a short last batch"),
    "steps_per_print": Key(
        r.whole(1, r.MAX_SIZE), None, "the steps between two log lines with the learning rate"
    ),
    "wall_clock_breakdown": Key(
        r.flag, False, "logs each step's time by phase, and waits for the GPU to measure it"
    ),
    "zero_allow_untested_optimizer": _idle("any optimizer is accepted"),
    "zero_force_ds_cpu_optimizer": _idle("any optimizer is accepted"),
    "disable_allgather": _idle("weights are always gathered"),
    "sparse_gradients": _idle_feature("sparse gradients are accepted, and travel as dense ones"),
    "activation_checkpointing": _idle_feature(
        "it tunes checkpointing.checkpoint, which is torch's here"
    ),
    "autotuning": _idle_feature('use the stage "auto", or `shardline plan`'),
    "comms_logger": _idle_feature(_REPORT),
    "dump_state": _idle_feature("rank 0 always prints the settings"),
    "flops_profiler": _idle_feature("use torch.utils.flop_counter"),
    "graph_harvesting": _idle_feature("the update is one fused kernel"),
    "hybrid_engine": _idle_feature("`generate` runs on the training model"),
    "log_level": _idle_feature("set the level of utils.logger"),
    "memory_breakdown": _idle_feature(_REPORT),
    "timers": _idle_feature("no timer runs without wall_clock_breakdown"),
    "wandb": _idle_feature(_NO_LOG),
    "comet": _idle_feature(_NO_LOG),
    "nebula": _idle_feature(_OWN_SAVE),
    "datastates_ckpt": _idle_feature(_OWN_SAVE),
    "vocabulary_size": _idle_feature("nothing depends on it"),
    "seq_parallel_communication_data_type": _idle_feature("there is no sequence parallelism"),
    "use_data_before_expert_parallelism": _idle_feature("there is no expert parallelism"),
    "amp": _refused("Apex is not supported; use torch_autocast"),
    "pipeline": _refused("pipeline parallelism is not supported"),
    "tensor_parallel": _refused("tensor parallelism is not supported", {"autotp_size": 1}),
    "expert_parallel": _refused("expert parallelism is not supported"),
    "sequence_parallel_size": _refused("sequence parallelism is not supported", 1),
    "data_parallel_size": _refused("all ranks are data-parallel"),
    "gradient_allreduce_op": _refused("gradients are averaged; scale the loss", "mean"),
    "managed_gradient_accumulation": Key(
        r.anything, refused="use engine.set_gradient_accumulation_boundary", neutral=(True,)
    ),
    "elasticity": _refused("it would choose the batch size; give that, and resume on any ranks"),
    "weight_quantization": _refused(_QUANTISED),
    **dict.fromkeys(
        ("compression_training", "quantize_training", "eigenvalue", "progressive_layer_drop"),
        _refused("it changes the model while it trains, which is not supported"),
    ),
    **dict.fromkeys(
        ("curriculum_learning", "data_efficiency"),
        _refused("the engine does not choose the data; do that in your data loader"),
    ),
    "sparse_attention": _refused("DeepSpeed's attention layers are not part of Shardline"),
}

_OPTIMIZER = {
    **_under(
        "optimizer",
        type=Key(
            r.text,
            None,
            "`Adam`, `AdamW`, or another class of `torch.optim`, whose arguments go in `params`",
        ),
        legacy_fusion=_idle("the update is always fused"),
    ),
    **_under(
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
        fp32_optimizer_states=_idle("see bf16.bf16_optimizer_states"),
        set_grad_none=_idle(_ALWAYS),
        max_grad_norm=_refused("use gradient_clipping"),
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
    "min_loss_scale": Key(_POSITIVE, 1.0, "the smallest dynamic scale"),
    "loss_scale_window": Key(
        r.whole(1), 1000, "the scale doubles after this many steps without an overflow"
    ),
    "hysteresis": Key(r.whole(1), 2, "the scale halves after this many overflows"),
    "consecutive_hysteresis": Key(
        r.flag, False, "only overflows in a row count towards `hysteresis`"
    ),
}

_PRECISION = {
    **_under(
        "bf16",
        enabled=Key(r.flag, False, "bf16 parameters with fp32 masters"),
        bf16_master_weights_and_grads=Key(
            r.flag, False, "keeps no fp32 masters. Gradients are still summed in fp32"
        ),
        bf16_optimizer_states=Key(r.flag, False, "keeps the moments in bf16"),
        immediate_grad_update=_idle(_ALWAYS),
        check_grad_overflow=_idle(_FINITE),
        check_overflow=_idle(_FINITE),
        **dict.fromkeys((*_LOSS_SCALE, "auto_cast"), _idle("it is for fp16", r.anything)),
    ),
    **_under(
        "fp16",
        enabled=Key(r.flag, False, "fp16 parameters with fp32 masters, and a loss scale"),
        auto_cast=Key(r.flag, False, "casts floating-point inputs"),
        **_LOSS_SCALE,
        opt_level=_idle("it is for Apex", r.text),
        fp16_master_weights_and_grads=_refused("masters in fp16 are not supported; use bf16's"),
    ),
    **_under(
        "torch_autocast",
        enabled=Key(r.flag, False, "runs the engine's forward pass under `torch.autocast`"),
        dtype=Key(
            r.dtype(*_HALVES),
            None,
            "`bf16` or `fp16`; by default torch's for the device. `fp16` also scales the loss",
        ),
        lower_precision_safe_modules=_idle("see communication_data_type", r.anything),
    ),
    **_under(
        "data_types",
        grad_accum_dtype=_idle_feature("gradients are always summed in fp32", "fp32"),
        param_dtype=_refused("use bf16 or fp16, or cast the model"),
        buffer_dtype=_refused("buffers keep their dtype; cast them in the model"),
    ),
}

_ZERO = {
    **_under(
        "zero_optimization",
        stage=Key(r.stage, 0, '0 to 3, or [`"auto"`](planner.md#stage-auto)'),
        reduce_bucket_size=Key(
            r.size(1),
            500_000_000,
            "the most gradient elements in one reduction. Whatever it says, there are at most "
            "2^21 on the CPU and 2^25 on a GPU, and at least 64 for each rank",
        ),
        stage3_param_persistence_threshold=Key(
            r.size(), 100_000, "weights with up to this many elements are not sharded"
        ),
        stage3_model_persistence_threshold=Key(
            r.size(), r.MAX_SIZE, "the most elements that those weights may have together"
        ),
        stage3_prefetch_bucket_size=Key(
            r.size(), 50_000_000, "on the copying path, how many elements are gathered ahead"
        ),
        stage3_max_live_parameters=Key(
            r.size(), 1_000_000_000, "a second limit on the elements that are gathered ahead"
        ),
        stage3_max_reuse_distance=_idle(
            "a weight stays gathered if its next use is within the prefetch size", r.size()
        ),
        stage3_gather_16bit_weights_on_model_save=_idle(
            "save_16bit_model always saves, and gathers one weight at a time"
        ),
        stage3_module_granularity_threshold=_idle(_BY_WEIGHT, r.size()),
        stage3_use_all_reduce_for_fetch_params=_idle(_BY_WEIGHT),
        stage3_allgather_sequential=_idle(_BY_WEIGHT),
        leaf_module=_idle_feature(_BY_WEIGHT),
        overlap_comm=_idle(_ALWAYS),
        contiguous_gradients=_idle(_ALWAYS),
        reduce_scatter=_idle(_ALWAYS),
        allgather_partitions=_idle(_ALWAYS),
        use_multi_rank_bucket_allreduce=_idle(_ALWAYS),
        ignore_unused_parameters=_idle(_ALWAYS),
        load_from_fp32_weights=_idle(_ALWAYS),
        memory_efficient_linear=_idle(_ALWAYS),
        allgather_bucket_size=_idle("weights gather in place", r.size()),
        sub_group_size=_idle("the update needs no buffers", r.size()),
        round_robin_gradients=_idle("every bucket is divided evenly among the ranks"),
        elastic_checkpoint=_idle(_ANY_SIZE),
        legacy_stage1=_idle("there is one engine for all stages"),
        override_module_apply=_idle("`apply` works on sharded weights as it is"),
        pipeline_loading_checkpoint=_idle("every rank reads only its own part"),
        log_trace_cache_warnings=_idle("a change of order needs no warning"),
        enable_sanity_checks=_idle("the checks are always on"),
        save_muon_momentum_buffer_in_memory=_idle(_ALWAYS),
        zero_hpz_partition_size=_idle_feature(_ALL_RANKS, 1),
        mics_shard_size=_idle_feature(_ALL_RANKS, -1),
        mics_hierarchical_params_gather=_idle_feature(_ALL_RANKS),
        zero_quantized_weights=_refused(_QUANTISED),
        zero_quantized_nontrainable_weights=_refused(_QUANTISED),
        zero_quantized_gradients=_refused(_QUANTISED),
        zeropp_loco_param=_refused(_QUANTISED),
        zenflow=_refused("it delays some updates, which would change the result"),
    ),
    **_offload(
        "offload_optimizer",
        "[where gradients and optimizer state rest](offload.md)",
        pipeline_read=_idle(_ALWAYS),
        pipeline_write=_idle(_ALWAYS),
        fast_init=_idle("new state takes no time to write"),
        ratio=_idle("all of the optimizer's state is offloaded", r.number()),
        super_offload=_idle("the host's update is the same on every machine"),
        cpuadam_cores_perc=_idle("each rank takes its share of the processors", r.number()),
    ),
    **_offload(
        "offload_param",
        "where sharded weights rest, at stage 3",
        buffer_size=_idle(_CHUNKS, r.size()),
        max_in_cpu=_idle("all sharded weights rest on the device that is named", r.size()),
    ),
    **_under(
        "aio",
        block_size=Key(
            r.whole(1, 2**30),
            2**20,
            "the bytes in one [operation](aio.md#the-handle) on a swap file",
        ),
        queue_depth=Key(r.whole(1, 4096), 32, "the operations that each worker has in flight"),
        intra_op_parallelism=Key(r.whole(1, 256), 1, "the number of workers"),
        single_submit=Key(r.flag, False, "submits operations one by one, and not in batches"),
        overlap_events=Key(r.flag, True, "submits operations while others are in flight"),
        use_gds=_idle("swapped blocks pass through the host for their checksums"),
    ),
}

_ON_DEMAND = "the planner offloads {} [as far as the budget demands](planner.md#offload-on-demand)"
_COMPILE = _under(
    "compile",
    deepcompile=Key(r.flag, False, "`engine.compile()` applies [our passes](compile.md)"),
    offload_opt_states=Key(r.flag, False, _ON_DEMAND.format("optimizer state")),
    offload_parameters=Key(r.flag, False, _ON_DEMAND.format("weights")),
    offload_activation=Key(r.flag, False, _ON_DEMAND.format("activations")),
    symmetric_memory=Key(
        r.flag, False, "gathers through [memory that NCCL allocates](gpu.md#symmetric-memory)"
    ),
    debug_log=_idle("TORCH_LOGS=post_grad_graphs shows the graphs"),
    double_buffer=_idle(_ALWAYS),
    free_activation=_idle(_FREED),
    free_activation_threshold=_idle(_FREED, r.size()),
    keep_all_input_tensors=_idle(_REAL),
    keep_int_input_tensors=_idle(_REAL),
    offload_activation_pin_memory=_idle(_ALWAYS),
    **{
        f"sync_{when}_{what}": _idle(_ORDERED)
        for when in ("before", "after")
        for what in ("allgather", "reduce")
    },
    **dict.fromkeys(
        ("enabled", "disable", "backend", "kwargs"),
        _idle("engine.compile() and its arguments decide", r.anything),
    ),
    passes=_refused("the stage decides which passes run"),
)

_CHECKPOINT = _under(
    "checkpoint",
    tag_validation=_idle("tags that differ between ranks are always an error", r.text),
    load_universal=_idle(_ANY_SIZE),
    parallel_write=_idle_feature(_ALWAYS),
    writer=_idle_feature(_OWN_SAVE),
    checkpoint_serialization=_idle(_OWN_SAVE),
    use_node_local_storage=_refused("checkpoints need a directory that all ranks share"),
)

_OWN = {
    **_under(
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
        timeout_s=Key(
            r.number(0, 1e6, above=True),
            600.0,
            "the seconds that a rank [waits](errors.md#deadlines) for the others, or for a disk "
            "that makes no progress",
        ),
        disabled_passes=Key(
            r.some_of(*GRAPH_PASSES, *PLANNER_PASSES), (), "[passes](compile.md#passes) to turn off"
        ),
        async_save=Key(
            r.flag, False, "saves [in the background](checkpoints.md#in-the-background)"
        ),
        reproducible=Key(
            r.flag,
            False,
            "[the same bits](checkpoints.md#reproducible-training) at any world size and stage",
        ),
        optimizer_needs=Key(
            r.one_of("elements", "tensors", "model"),
            None,
            "`elements`, `tensors` or `model`: [what an optimizer must see](optimizers.md)",
        ),
    ),
    **_under(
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
    **_ZERO,
    **_COMPILE,
    **_monitor("tensorboard", "for TensorBoard"),
    **_monitor("csv_monitor", "as CSV files"),
    **_CHECKPOINT,
    **_OWN,
}

# Their other keys are arguments of a class, which checks them.
OPEN_SECTIONS = ("optimizer.params", "scheduler.params")
# Sections that a value such as null, or the device "none", turns off whatever else they hold.
SWITCHABLE = frozenset(
    {"aio", "shardline.memory_budget", *(f"zero_optimization.{name}" for name in OFFLOADS)}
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
