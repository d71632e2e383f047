"""Prices the lossy options that would help a job which is short of memory or waits for the link."""

import dataclasses
from typing import Any

from shardline._cli.optimizer_state import OPTIMIZERS
from shardline._cli.prediction import Job, Prediction, predict
from shardline._config.options import NAMES
from shardline._options import LOSSY
from shardline._util import report

# For each field of Options.
FLAGS = {
    "eight_bit_moments": "--optimizer-state 8bit",
    "bf16_masters": "--no-master-weights",
    "quantized_weights": "--quantized-weights",
    "quantized_gradients": "--quantized-gradients",
}
# An option helps if it takes away this much of the time or, where nothing fits, of the memory.
_GAIN = 0.02
# The link is the limit if it is busy for more than this part of a step.
_BUSY = 0.5


def limit_of(prediction: Prediction) -> str | None:
    """`memory` if it does not fit or must offload, `link`, or None."""
    if not prediction.fits:
        return "memory"
    if prediction.link_seconds > _BUSY * prediction.step_seconds:
        return "link"
    return "memory" if prediction.offloads else None


def offers(job: Job, now: Prediction) -> list[dict[str, Any]]:
    """Each option that helps by itself on the same mesh, and then all together if they do more."""
    if limit_of(now) is None:
        return []
    possible = {
        "eight_bit_moments": OPTIMIZERS[job.optimizer][1] > 0,
        "bf16_masters": job.dtype == "bf16",
    }
    fields = [field for field in FLAGS if possible.get(field, True) and field not in job.lossy]

    def priced(more: list[str]) -> Prediction:
        changed = dataclasses.replace(job, lossy=job.lossy | set(more))
        return predict(changed, now.mesh, now.passes, with_timeline=False)

    found = [([field], then) for field in fields if _helps(now, then := priced([field]))]
    if len(found) > 1:
        together = [more[0] for more, _ in found]
        if _helps(min((p for _, p in found), key=Prediction.cost), then := priced(together)):
            found.append((together, then))
    return [
        {
            "flags": [FLAGS[field] for field in more],
            "keys": [NAMES[field] for field in more],
            "effects": [LOSSY[field] for field in more],
            "fits": then.fits,
            "offloads": then.offloads,
            "stage": then.forecast["stage"],
            "memory": {
                tier: sum(uses.values())
                for tier, uses in report.by_tier(then.forecast["memory"]).items()
            },
            "traffic": then.forecast["gathered_bytes"] + then.forecast["reduced_bytes"],
            "step_seconds": then.step_seconds,
        }
        for more, then in found
    ]


def _helps(now: Prediction, then: Prediction) -> bool:
    if now.fits != then.fits:
        return then.fits
    if now.fits:
        return then.step_seconds < (1 - _GAIN) * now.step_seconds
    return then.cost()[1] < (1 - _GAIN) * now.cost()[1]


def text(result: dict[str, Any]) -> list[str]:
    """The lines for `plan_output.describe`'s result."""
    if not result["lossy_offers"]:
        return []
    cause = "The link is the limit" if result["limit"] == "link" else "Memory is the limit"
    lines = [f"{cause}. These options would help. They are lossy, and off unless you name them:"]
    for offer in result["lossy_offers"]:
        name = f"{offer['flags'][0]} ({offer['keys'][0]}), {offer['effects'][0]}"
        held = (f"{report.size(n)} {tier}" for tier, n in offer["memory"].items() if n)
        outcome = f"does not fit, and needs {', '.join(held)}"
        if offer["fits"]:
            outcome = (
                f"fits at stage {offer['stage']}{' with offload' * offer['offloads']}, with a step "
                f"of {offer['step_seconds']:.3g} s and {report.size(offer['traffic'])} of traffic"
            )
        lines += [f"  {name if len(offer['flags']) == 1 else 'all of these'}:", f"    {outcome}"]
    return [*lines, ""]
