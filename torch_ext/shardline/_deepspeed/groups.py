"""The engine's attributes that tell its ranks and their groups, under DeepSpeed's names."""

import torch.distributed as dist

from shardline._deepspeed.base import EngineBase
from shardline._job.groups import existing_group


class Groups(EngineBase):
    """Data-parallel ranks have different samples, and sequence-parallel ranks share one."""

    @property
    def dp_world_size(self) -> int:
        return self._mesh.samples

    @property
    def mp_world_size(self) -> int:
        return self._mesh.tensor_size

    @property
    def sequence_parallel_size(self) -> int:
        return self._mesh.context_size

    @property
    def seq_dp_world_size(self) -> int:
        return self._mesh.data_ranks

    @property
    def data_parallel_group(self) -> dist.ProcessGroup:
        return existing_group(self._mesh.sample_job_ranks)

    @property
    def seq_parallel_group(self) -> dist.ProcessGroup:
        if self._mesh.context_size == 1:  # As in DeepSpeed, so scripts ask with `hasattr`.
            raise AttributeError("seq_parallel_group")
        return self.get_sequence_parallel_group()

    @property
    def seq_data_parallel_group(self) -> dist.ProcessGroup:
        return existing_group(self._mesh.data_job_ranks)

    def get_data_parallel_rank(self) -> int:
        return self._mesh.sample_index

    def get_sequence_parallel_group(self) -> dist.ProcessGroup:
        return existing_group(self._mesh.context_job_ranks)

    def get_tensor_parallel_rank(self) -> int:
        return self._mesh.tensor_rank

    def get_model_parallel_rank(self) -> int:
        return self._mesh.tensor_rank

    def autotp_size(self) -> int:
        return int(self._config["tensor_parallel.autotp_size"])

    def mics_shard_size(self) -> int:
        """-1 without replicas."""
        return self._mesh.shard_size if self._mesh.replicas > 1 else -1

    def zero_hpz_partition_size(self) -> int:
        return int(self._config["zero_optimization.zero_hpz_partition_size"])
