"""The scenarios, in the order in which they run."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Scenario:
    """`name` is that of a function in `module`, which only the ranks import."""

    name: str
    title: str
    module: str = "training"
    packages: tuple[str, ...] = ()
    needs_shared_directory: bool = False
    # Whether it is judged by how the ranks exit.
    ends_job: bool = False


_TRAINER = ("transformers", "accelerate")

# Every job of ranks begins with it.
START = Scenario("start", "init_distributed, and torch's own all-reduce")
KILLED_RANK = Scenario("killed_rank", "the others exit, and name the killed rank", ends_job=True)
SCENARIOS = (
    Scenario("stage3", "a model built on the CPU, at stage 3 in bf16"),
    Scenario("stage2", "the same at stage 2"),
    Scenario("stage1", "stage 1 in fp32, with the engine's data loader"),
    Scenario("zero_init", "a model built in zero.Init"),
    Scenario("safetensors", "load_safetensors into a sharded model"),
    Scenario("checkpoint", "saved at stage 3, resumed at stage 2", needs_shared_directory=True),
    Scenario("trainer", "transformers' Trainer at stage 3", "hugging_face", _TRAINER),
    Scenario("lora", "the Trainer with LoRA", "hugging_face", (*_TRAINER, "peft")),
    Scenario("triton_kernel", "a Triton kernel on a sharded weight", "kernel", ("triton",)),
    Scenario("host_offload", "weights and optimizer in host memory"),
    Scenario("disk_offload", "weights and optimizer on the disk"),
    KILLED_RANK,
    Scenario("plain_exit", "a script ends with no clean-up", ends_job=True),
)
BY_NAME = {scenario.name: scenario for scenario in (START, *SCENARIOS)}
