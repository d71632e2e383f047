"""The engine's methods that only tell a setting, under DeepSpeed's names."""

from typing import Any

import torch

from shardline._deepspeed.base import EngineBase


class Accessors(EngineBase):
    def train_batch_size(self) -> int:
        return int(self._config["train_batch_size"])

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self._config["train_micro_batch_size_per_gpu"])

    def gradient_accumulation_steps(self) -> int:
        return int(self._config["gradient_accumulation_steps"])

    def get_batch_info(self) -> tuple[int, int, int]:
        micro, steps = self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()
        return self.train_batch_size(), micro, steps

    def dataloader_drop_last(self) -> bool:
        return bool(self._config["dataloader_drop_last"])

    def gradient_clipping(self) -> float:
        return float(self._config["gradient_clipping"])

    def optimizer_name(self) -> str | None:
        return self._config.optimizer_name()

    def optimizer_params(self) -> dict[str, Any] | None:
        return self._config.section("optimizer.params") or None

    def scheduler_name(self) -> str | None:
        return self._config["scheduler.type"] or None

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._config.section("scheduler.params") or None

    def zero_optimization_stage(self) -> int:
        return int(self._config["zero_optimization.stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_cpu_offload(self) -> bool:
        return self._config.offload_device("offload_optimizer") == "cpu"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def zero_quantized_weights(self) -> bool:
        return self._config.options.quantized_weights

    def zero_quantized_gradients(self) -> bool:
        return self._config.options.quantized_gradients

    def fp16_enabled(self) -> bool:
        return bool(self._config["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._config["bf16.enabled"])

    def torch_autocast_enabled(self) -> bool:
        return bool(self._config["torch_autocast.enabled"])

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return self._config.options.autocast_to(self.device.type == "cuda")

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Those of the parameters and of the sums of gradients."""
        return self._config.options.param_dtype or torch.float32, torch.float32

    @property
    def communication_data_type(self) -> torch.dtype:
        return self._config["communication_data_type"] or torch.float32

    def loss_scale(self) -> float:
        """The config's. The present one is `optimizer.loss_scale`."""
        return float(self._config["fp16.loss_scale"])

    def dynamic_loss_scale(self) -> bool:
        options = self._config.options
        return options.scales_loss(self.device.type == "cuda") and options.loss_scale.dynamic

    def steps_per_print(self) -> int | None:
        return self._config["steps_per_print"] or None

    def wall_clock_breakdown(self) -> bool:
        return bool(self._config["wall_clock_breakdown"])
