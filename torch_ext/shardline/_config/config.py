"""Reads and checks a DeepSpeed config."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config.options import DEVICES, SHARD_SIZE_KEYS, to_options
from shardline._config.schema import KEYS, key_at
from shardline._config.zero_schema import MOVABLE, OFFLOADS
from shardline._job import elastic
from shardline._options import GRAPH_PASSES, Options, Tier

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_STAGE = "zero_optimization.stage"
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_HALF_KEYS = ("fp16.enabled", "bf16.enabled")


class DeepSpeedConfigError(ValueError):
    """The config cannot be used. The message names the key."""


class Config:
    """The settings in force, by dotted path. Bad input is a ValueError that names the key."""

    def __init__(self, source: ConfigSource, world_size: int, *, is_job: bool = False) -> None:
        """In `world_size`, ranks that share their samples count as one.

        With `is_job` it is that of the running job, whose global batch an elastic range keeps.
        """
        self._world_size = world_size
        self._hosts = elastic.hosts() if is_job else None
        try:
            self._read(source, world_size)
        except ValueError as error:
            raise DeepSpeedConfigError(*error.args).with_traceback(error.__traceback__) from None

    def _read(self, source: ConfigSource, world_size: int) -> None:
        raw = source if isinstance(source, Mapping) else config_file.load(source)
        found = config_keys.read(raw)
        self.source = raw
        # Only a Trainer knows their values. Here they count as absent: see `refuse_auto`.
        self.auto = [path for path, value in found.items() if value is config_keys.Auto]
        self.given = {path: value for path, value in found.items() if path not in self.auto}
        self.values = {path: key.default for path, key in KEYS.items()} | self.given
        # Until it is settled, it counts as the stage that needs the least memory.
        self.auto_stage = self[_STAGE] == "auto"
        self.values[_STAGE] = 3 if self.auto_stage else self[_STAGE]
        self.values.update(zip(_BATCH_KEYS, self._batch_sizes(world_size), strict=True))
        self._check_combinations()
        self.options = to_options(self.values, self.given, self.auto_stage, world_size)

    def __getitem__(self, path: str) -> Any:
        return self.values[path]

    def section(self, name: str) -> dict[str, Any]:
        """The keys that were given under `name`, without that prefix."""
        prefix = name + "."
        return {p.removeprefix(prefix): v for p, v in self.given.items() if p.startswith(prefix)}

    def optimizer_name(self) -> str | None:
        """In lower case if it is one of DeepSpeed's own."""
        name: str | None = self["optimizer.type"]
        is_own = name and name.lower() in ("adam", "adamw", "adagrad", "lion", "muon")
        return name.lower() if name and is_own else name

    def offload_device(self, name: str) -> str:
        """`none`, `cpu` or `nvme`, for a section in OFFLOADS."""
        offloads = (self.options.offload_state, self.options.offload_weights)
        return DEVICES[dict(zip(OFFLOADS, offloads, strict=True))[name].tier]

    def settle(self, options: Options) -> None:
        """Takes the engine's options, in which the planner has settled the stage "auto"."""
        self.options, self.values[_STAGE] = options, options.stage

    def set_batch_sizes(self, micro: int, steps: int, options: Options) -> None:
        """For a script that changes them in mid-run. `options` are the session's from then on."""
        sizes = (micro * steps * self._world_size, micro, steps)
        self.values.update(zip(_BATCH_KEYS, sizes, strict=True))
        self.options = options

    def refuse_auto(self) -> None:
        """Raises if a batch size or the precision is "auto", unless other keys leave no choice."""
        needed = ["torch_autocast.dtype" if self.options.autocast else "torch_autocast.enabled"]
        if sum(key in self.given for key in _BATCH_KEYS) < 2:
            needed += _BATCH_KEYS
        if not any(map(self.values.get, _HALF_KEYS)):
            needed += _HALF_KEYS
        for path in self.auto:
            if path in needed:
                raise config_keys.unfilled(path)

    def facts(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {
            f"config key {path!r}": repr(value)
            for path, value in self.values.items()
            if not key_at(path).for_each_rank
        } | {"whether the stage is 'auto'": str(self.auto_stage)}

    def without_effect(self, on_gpu: bool) -> dict[str, str]:
        """The given keys that change nothing, each with the reason."""
        reasons = {path: key_at(path).no_effect for path in self.given if key_at(path).no_effect}
        if not self["bf16.enabled"]:
            keys = ("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states")
            reasons |= {key: "bf16 is not enabled" for key in keys if self[key]}
        if self[_STAGE] != 3 and not self.auto_stage:
            reasons |= {path: "it is for stage 3" for path in self.given if ".stage3_" in path}
        if self[_STAGE] == 0:
            reasons |= {
                key: "stage 0 has no shards" for key in SHARD_SIZE_KEYS if key in self.given
            }
        if self["prescale_gradients"] and self["gradient_predivide_factor"] != 1:
            reasons["gradient_predivide_factor"] = "prescale_gradients divides by the world size"
        if self["shardline.reproducible"]:
            divisors = ("prescale_gradients", "gradient_predivide_factor")
            changed = [key for key in divisors if self[key] != KEYS[key].default]
            reasons |= dict.fromkeys(changed, "reproducible mode divides once, in the update")
        if not on_gpu and len(self.section("shardline.memory_budget")) == 2:
            reasons["shardline.memory_budget.device"] = "on the CPU the host's budget covers it all"
        for section, reason in self._idle_sections(on_gpu):
            reasons = {p: r for p, r in reasons.items() if not p.startswith(section + ".")}
            reasons[section] = reason
        return reasons | dict(self._idle_passes(on_gpu))

    def _idle_passes(self, on_gpu: bool) -> Iterator[tuple[str, str]]:
        for name, flag in MOVABLE.items():
            if self[flag] and not self.auto_stage:
                if self[_STAGE] < OFFLOADS[name]:
                    yield flag, f"it needs stage {OFFLOADS[name]} or more"
                elif self.offload_device(name) == "cpu" and not on_gpu:
                    yield flag, f"on the CPU it needs the device nvme in {name}"
                elif self["shardline.reproducible"] and on_gpu:
                    yield flag, "reproducible mode offloads all, so that one device updates it"
        stay = self.options.activation_offload(on_gpu).tier is Tier.DEVICE
        if self["compile.offload_activation"] and stay:
            needs = "an nvme_path on the CPU" if self["compile.deepcompile"] else "deepcompile"
            yield "compile.offload_activation", f"it needs {needs}"
        for name in self["shardline.disabled_passes"]:
            if not (self["compile.deepcompile"] if name in GRAPH_PASSES else self.options.plans()):
                yield "shardline.disabled_passes", f"the pass {name!r} would not run anyway"

    def _idle_sections(self, on_gpu: bool) -> Iterator[tuple[str, str]]:
        for name, stage in OFFLOADS.items():
            section, device = f"zero_optimization.{name}", self.offload_device(name)
            if not self.section(section) or self.auto_stage:
                continue
            if self["zero_optimization.stage"] < stage:
                yield section, "it is for stage 3" if stage == 3 else "it is for stages 1 to 3"
            elif device == "none":
                yield section, "it names no device"
            elif device == "cpu" and not on_gpu:
                yield section, "the model trains on the CPU, so its state is there already"
            elif device == "cpu" and self[f"{section}.nvme_path"]:
                yield f"{section}.nvme_path", "the device is not nvme"
        if self.section("aio") and not self.options.uses_disk() and not self.auto_stage:
            yield "aio", "nothing is offloaded to nvme"

    def _batch_sizes(self, world_size: int) -> tuple[int, int, int]:
        total, micro, steps = (self[key] for key in _BATCH_KEYS)
        if total is None and micro is None and {*self.auto} & {*_BATCH_KEYS[:2]}:
            micro = 1
        if total is None and micro is None:
            raise ValueError(f"the config needs {_BATCH_KEYS[0]!r} or {_BATCH_KEYS[1]!r}")
        if self._hosts:
            now, most = self._hosts
            if total is None:
                steps = elastic.accumulation_steps(steps or 1)
            else:  # The micro-batch must not grow when hosts are lost, or it might not fit.
                micro = micro or max(total * now // ((steps or 1) * world_size * most), 1)
                steps = None
                elastic.check_counts(
                    lambda count: total * now % (micro * world_size * count) == 0,
                    f"train_batch_size = {total} in micro-batches of {micro}",
                )
        if steps is None:
            steps = 1 if total is None or micro is None else total // (micro * world_size)
        if micro is None:
            micro = total // (steps * world_size)
        if total is not None and total != micro * steps * world_size:
            given = ", ".join(f"{key} = {self[key]}" for key in _BATCH_KEYS if key in self.given)
            raise ValueError(
                f"the batch sizes do not fit {world_size} rank(s): {given}. "
                f"{_BATCH_KEYS[0]} must be {_BATCH_KEYS[1]} * {_BATCH_KEYS[2]} * ranks"
            )
        return micro * steps * world_size, micro, steps

    def _check_combinations(self) -> None:
        if self["fp16.enabled"] and self["bf16.enabled"]:
            raise ValueError("config keys 'fp16.enabled' and 'bf16.enabled' cannot both be true")
        if self["fp16.enabled"] and not self["fp16.loss_scale"]:
            for path in ("fp16.loss_scale_window", "fp16.min_loss_scale"):
                if not self[path]:
                    raise ValueError(f"config key {path!r} must be above 0 for a dynamic scale")
        halves = self["bf16.enabled"] and self["bf16.bf16_optimizer_states"]
        if halves and self.given.get("shardline.optimizer_state") == "32bit":
            raise ValueError(
                "config key 'shardline.optimizer_state' is \"32bit\", but "
                "'bf16.bf16_optimizer_states' is true. Remove one of them"
            )
        for name in ("optimizer", "scheduler"):
            if self.section(name) and self[f"{name}.type"] is None:
                raise ValueError(f"config key '{name}.type' is missing")
