"""The part of the schema that is about sharding and offload."""

from shardline._config import value_types as r
from shardline._config.key import ALWAYS, ANY_SIZE, Key, idle, idle_feature, refused, under

_CHUNKS = "state streams in chunks, which shardline.memory_budget bounds"
_BY_WEIGHT = "weights are gathered a [unit](units.md) at a time"

# The offload sections of zero_optimization, each with the first stage that it applies to.
OFFLOADS = {"offload_optimizer": 1, "offload_param": 3}
# For each, the key that lets the planner bring back what there is room for.
MOVABLE = {
    "offload_optimizer": "compile.offload_opt_states",
    "offload_param": "compile.offload_parameters",
}


def _offload(name: str, what: str, **own: Key) -> dict[str, Key]:
    return under(
        f"zero_optimization.{name}",
        device=Key(r.one_of("none", "cpu", "nvme"), "none", f"`cpu` or `nvme`: {what}"),
        nvme_path=Key(
            r.directory, None, "a directory for the swap file", neutral=("",), for_each_rank=True
        ),
        buffer_count=idle(_CHUNKS, r.whole(0)),
        pin_memory=idle("what travels to or from a GPU is always pinned"),
        **own,
    )


ZERO_KEYS = {
    **under(
        "zero_optimization.leaf_module",
        classes=Key(r.list_of_text, (), "each module of these classes is one [unit](units.md)"),
        names=Key(r.list_of_text, (), "so is each module with one of these names"),
        name_suffixes=Key(r.list_of_text, (), "and each whose name ends with one of these"),
    ),
    **under(
        "zero_optimization",
        stage=Key(r.stage, 0, '0 to 3, or [`"auto"`](planner.md#stage-auto)'),
        reduce_bucket_size=Key(
            r.size(1),
            500_000_000,
            "the most gradient elements in one reduction. Below that, there are 2^21 on the CPU "
            "and 2^25 on a GPU, or more if the link's latency asks for it",
        ),
        stage3_param_persistence_threshold=Key(
            r.size(), 100_000, "weights with up to this many elements are not sharded"
        ),
        stage3_model_persistence_threshold=Key(
            r.size(), r.MAX_SIZE, "the most elements that those weights may have together"
        ),
        stage3_prefetch_bucket_size=Key(
            r.size(),
            None,
            "on the copying path, how many elements are gathered ahead, if that is more than the "
            "next [unit](units.md). A model that is no larger stays gathered until its update",
        ),
        stage3_max_live_parameters=Key(
            r.size(), 1_000_000_000, "a second limit on the elements that are gathered ahead"
        ),
        stage3_max_reuse_distance=idle(
            "the root unit stays gathered, and others if the planner finds room", r.size()
        ),
        stage3_gather_16bit_weights_on_model_save=idle(
            "save_16bit_model always saves, and gathers one weight at a time"
        ),
        stage3_module_granularity_threshold=idle(_BY_WEIGHT, r.size()),
        stage3_use_all_reduce_for_fetch_params=idle(_BY_WEIGHT),
        stage3_allgather_sequential=idle(_BY_WEIGHT),
        overlap_comm=idle(ALWAYS),
        contiguous_gradients=idle(ALWAYS),
        reduce_scatter=idle(ALWAYS),
        allgather_partitions=idle(ALWAYS),
        use_multi_rank_bucket_allreduce=idle(ALWAYS),
        ignore_unused_parameters=idle(ALWAYS),
        load_from_fp32_weights=idle(ALWAYS),
        memory_efficient_linear=idle(ALWAYS),
        allgather_bucket_size=idle("weights gather in place", r.size()),
        sub_group_size=idle("the update needs no buffers", r.size()),
        round_robin_gradients=idle("every bucket is divided evenly among the ranks"),
        elastic_checkpoint=idle(ANY_SIZE),
        legacy_stage1=idle("there is one engine for all stages"),
        override_module_apply=idle("`apply` works on sharded weights as it is"),
        pipeline_loading_checkpoint=idle("every rank reads only its own part"),
        log_trace_cache_warnings=idle("a change of order needs no warning"),
        enable_sanity_checks=idle("the checks are always on"),
        save_muon_momentum_buffer_in_memory=idle(ALWAYS),
        zero_hpz_partition_size=Key(
            r.whole(1),
            1,
            "at stage 3, each run of so many ranks keeps [a second set of shards](meshes.md) of "
            "the weights, from which the backward pass gathers. 1 turns that off",
            neutral=(0, 1),
        ),
        mics_shard_size=Key(
            r.whole(1), -1, "the same as `shardline.shard_size`. -1 turns it off", neutral=(-1, 0)
        ),
        mics_hierarchical_params_gather=idle_feature(
            "a gather among several hosts takes its own best route", r.flag
        ),
        zero_quantized_weights=Key(
            r.flag,
            False,
            "at stage 3, sharded weights are [gathered in int8](fewer-bytes.md), which is lossy",
        ),
        zero_quantized_gradients=Key(
            r.flag,
            False,
            "at stages 1 to 3, gradients are [reduced in int4](fewer-bytes.md), which is lossy",
        ),
        zero_quantized_nontrainable_weights=idle_feature(
            "frozen weights rest as they are. zero_quantized_weights gathers them in int8, and "
            "QLoRA stores them in fewer bytes",
            r.flag,
        ),
        zeropp_loco_param=idle_feature(
            "quantised gradients are rounded without bias, and no error is fed back",
            r.section(err_beta=r.number(), reset_T=r.whole(0)),
        ),
        zenflow=refused("it delays some updates, which would change the result"),
    ),
    **_offload(
        "offload_optimizer",
        "[where gradients and optimizer state rest](offload.md)",
        pipeline_read=idle(ALWAYS),
        pipeline_write=idle(ALWAYS),
        fast_init=idle("new state takes no time to write"),
        ratio=idle("all of the optimizer's state is offloaded", r.number()),
        super_offload=idle("the host's update is the same on every machine"),
        cpuadam_cores_perc=idle("each rank takes its share of the processors", r.number()),
    ),
    **_offload(
        "offload_param",
        "where sharded weights rest, at stage 3",
        buffer_size=idle(_CHUNKS, r.size()),
        max_in_cpu=idle("all sharded weights rest on the device that is named", r.size()),
    ),
    **under(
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
        use_gds=idle("swapped blocks pass through the host for their checksums"),
    ),
}
