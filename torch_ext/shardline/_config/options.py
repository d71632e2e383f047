"""Translates DeepSpeed's keys into a session's options. Nothing below this package knows them."""

from collections.abc import Mapping
from typing import Any

import torch

from shardline._config.schema import KEYS
from shardline._config.torchft import TORCHFT_NAMES, to_torchft
from shardline._config.zero_schema import MOVABLE, OFFLOADS
from shardline._job.default_group import default_timeout_s
from shardline._options import Leaves, LossScale, Offload, Options, Tier

# DeepSpeed's `device` for each tier.
DEVICES = {Tier.DEVICE: "none", Tier.HOST: "cpu", Tier.DISK: "nvme"}

_ZERO = "zero_optimization."
# The fields that are one key's value.
_KEYS = {
    "stage": f"{_ZERO}stage",
    "persistence_threshold": f"{_ZERO}stage3_param_persistence_threshold",
    "persistence_total": f"{_ZERO}stage3_model_persistence_threshold",
    "reduce_bucket_size": f"{_ZERO}reduce_bucket_size",
    "secondary_size": f"{_ZERO}zero_hpz_partition_size",
    "passes": "gradient_accumulation_steps",
    "max_norm": "gradient_clipping",
    "reproducible": "shardline.reproducible",
    "optimizer_needs": "shardline.optimizer_needs",
    "quantized_weights": f"{_ZERO}zero_quantized_weights",
    "quantized_gradients": f"{_ZERO}zero_quantized_gradients",
    "communication_dtype": "communication_data_type",
    "buffer_dtype": "data_types.buffer_dtype",
    "autocast": "torch_autocast.enabled",
    "autocast_dtype": "torch_autocast.dtype",
    "transport": "shardline.transport",
    "share_memory": "shardline.share_memory",
    "symmetric_memory": "compile.symmetric_memory",
    "timeout_s": "shardline.timeout_s",
    "graph_passes": "compile.deepcompile",
    "disabled_passes": "shardline.disabled_passes",
    "async_save": "shardline.async_save",
    "node_local_storage": "checkpoint.use_node_local_storage",
    "keep_checkpoints": "shardline.keep_checkpoints",
    "snapshot_steps": "shardline.snapshot.every_steps",
}
# With them, the other settings and values that messages mention.
_LEAF_KEYS = ("classes", "names", "name_suffixes")
NAMES = _KEYS | {
    "micro_batch_size": "train_micro_batch_size_per_gpu",
    "eight_bit_moments": "shardline.optimizer_state",
    "bf16_masters": "bf16.bf16_master_weights_and_grads",
    "bf16_moments": "bf16.bf16_optimizer_states",
    "prefetch_size": f"{_ZERO}stage3_prefetch_bucket_size",
    "offload_state": f"{_ZERO}offload_optimizer",
    "offload_state.tier": f"{_ZERO}offload_optimizer.device",
    "offload_state.directory": f"{_ZERO}offload_optimizer.nvme_path",
    "offload_weights": f"{_ZERO}offload_param",
    "offload_weights.tier": f"{_ZERO}offload_param.device",
    "offload_weights.directory": f"{_ZERO}offload_param.nvme_path",
    "memory_budget": "shardline.memory_budget",
    "memory_budget.device": "shardline.memory_budget.device",
    "memory_budget.host": "shardline.memory_budget.host",
    "DISK": '"nvme"',
}
SHARD_SIZE_KEYS = ("shardline.shard_size", f"{_ZERO}mics_shard_size")
_IO_KEYS = ("block_size", "queue_depth", "single_submit", "overlap_events", "intra_op_parallelism")


def to_options(
    values: Mapping[str, Any], given: Mapping[str, Any], auto_stage: bool, world_size: int
) -> Options:
    """`values` has every key by its dotted path, and `given` those that the user wrote."""

    def offload(name: str) -> Offload:
        tier = next(t for t in Tier if DEVICES[t] == values[f"{_ZERO}{name}.device"])
        on_demand = auto_stage or values[MOVABLE[name]]
        if values[f"{_ZERO}stage"] < OFFLOADS[name]:
            tier = Tier.DEVICE
        elif tier is Tier.DEVICE and on_demand:
            tier = Tier.HOST
        return Offload(tier, values[f"{_ZERO}{name}.nvme_path"] or "", on_demand)

    def given_in(section: str, *keys: str) -> dict[str, Any]:
        return {key: given[path] for key in keys if (path := f"{section}.{key}") in given}

    bf16, fixed_scale = values["bf16.enabled"], values["fp16.loss_scale"]
    fields = {field: values[path] for field, path in _KEYS.items()}
    fields["timeout_s"] = fields["timeout_s"] or default_timeout_s()
    ahead = values[f"{_ZERO}stage3_prefetch_bucket_size"]
    sizes = {key: given[key] for key in SHARD_SIZE_KEYS if key in given}
    if len(set(sizes.values())) > 1:
        raise ValueError(f"config keys {' and '.join(map(repr, sizes))} mean the same, and differ")
    size_key = next(iter(sizes), SHARD_SIZE_KEYS[0])
    return Options(
        **fields,
        auto_stage=auto_stage,
        shard_size=sizes.get(size_key) if values[f"{_ZERO}stage"] else None,
        torchft=to_torchft(values, given),
        sums_ranks=values["gradient_allreduce_op"] == "sum",
        prefetch_size=None
        if ahead is None
        else min(ahead, values[f"{_ZERO}stage3_max_live_parameters"]),
        leaves=Leaves(*(tuple(values[f"{_ZERO}leaf_module.{key}"]) for key in _LEAF_KEYS)),
        predivide_factor=(
            world_size if values["prescale_gradients"] else values["gradient_predivide_factor"]
        ),
        param_dtype=torch.float16 if values["fp16.enabled"] else torch.bfloat16 if bf16 else None,
        bf16_masters=bf16 and values["bf16.bf16_master_weights_and_grads"],
        bf16_moments=bf16 and values["bf16.bf16_optimizer_states"],
        eight_bit_moments=values["shardline.optimizer_state"] == "8bit",
        loss_scale=LossScale(
            initial=float(fixed_scale or 2 ** values["fp16.initial_scale_power"]),
            dynamic=not fixed_scale,
            # Configs that have no use for these two may say 0.
            minimum=values["fp16.min_loss_scale"] or KEYS["fp16.min_loss_scale"].default,
            window=values["fp16.loss_scale_window"] or KEYS["fp16.loss_scale_window"].default,
            hysteresis=values["fp16.hysteresis"],
            consecutive_hysteresis=values["fp16.consecutive_hysteresis"],
        ),
        offload_state=offload("offload_optimizer"),
        offload_weights=offload("offload_param"),
        offload_activations=values["compile.deepcompile"] and values["compile.offload_activation"],
        memory_budget=given_in("shardline.memory_budget", "device", "host"),
        io=given_in("aio", *_IO_KEYS),
        names=NAMES | TORCHFT_NAMES | {"shard_size": size_key},
    )
