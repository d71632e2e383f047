"""The runs of the benchmark of loss curves."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Variant:
    label: str
    baseline: str | None = (
        None  # The exact run to compare with. An option shares its seed and dtype.
    )
    seed: int = 0
    ranks: int = 1
    zero: dict[str, Any] = dataclasses.field(default_factory=dict)
    bf16: dict[str, Any] = dataclasses.field(default_factory=dict)
    shardline: dict[str, Any] = dataclasses.field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        zero = {"stage": 3, **self.zero}
        return {"zero_optimization": zero, "bf16": self.bf16, "shardline": self.shardline}


_STATE = {"optimizer_state": "8bit"}
_WEIGHTS, _GRADIENTS = {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
_NO_MASTERS = {"enabled": True, "bf16_master_weights_and_grads": True}
VARIANTS = {
    "exact": Variant("Exact, fp32"),
    "seed-1": Variant("Exact, a second seed", "exact", seed=1),
    "seed-2": Variant("Exact, a third seed", "exact", seed=2),
    "state": Variant("8-bit state", "exact", shardline=_STATE),
    "weights": Variant("Quantised weights", "exact", ranks=2, zero=_WEIGHTS),
    "gradients": Variant("Quantised gradients", "exact", ranks=2, zero=_GRADIENTS),
    "bf16": Variant("Exact, bf16", bf16={"enabled": True}),
    "no-masters": Variant("bf16 with no masters", "bf16", bf16=_NO_MASTERS),
    "all": Variant(
        "All four", "bf16", ranks=2, zero=_WEIGHTS | _GRADIENTS, bf16=_NO_MASTERS, shardline=_STATE
    ),
}
