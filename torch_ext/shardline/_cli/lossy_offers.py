"""Prices the lossy options that would help a job which is short of memory or waits for the link."""

import dataclasses
from itertools import combinations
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
    """On the same mesh: each option that helps by itself, the fewest that make the job fit with no
    offload, or else fit at all, and the fewest that make it as fast as it can be."""
    if limit_of(now) is None:
        return []
    possible = {
        "eight_bit_moments": OPTIMIZERS[job.optimizer][1] > 0,
        "bf16_masters": job.dtype == "bf16",
    }
    fields = [field for field in FLAGS if possible.get(field, True) and field not in job.lossy]

    def priced(more: tuple[str, ...]) -> Prediction:
        changed = dataclasses.replace(job, lossy=job.lossy | set(more))
        return predict(changed, now.mesh, now.passes, with_timeline=False)

    sets = (more for size in range(len(fields)) for more in combinations(fields, size + 1))
    if not (helpful := {more: then for more in sets if _helps(now, then := priced(more))}):
        return []
    fewest_first = sorted(helpful, key=lambda more: (len(more), helpful[more].cost()))
    roomiest = min(fewest_first, key=lambda more: _shortage(helpful[more]))
    best = min(helpful.values(), key=Prediction.cost)
    fastest = next(more for more in fewest_first if not _helps(helpful[more], best))
    found = [
        pair for pair in helpful.items() if len(pair[0]) == 1 or pair[0] in (roomiest, fastest)
    ]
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


def _shortage(prediction: Prediction) -> int:
    """0 if it fits on the device, 1 if it fits with offload, and else 2."""
    return int(prediction.offloads) if prediction.fits else 2


def _helps(now: Prediction, then: Prediction) -> bool:
    if now.fits != then.fits:
        return then.fits
    if _shortage(then) < _shortage(now):  # It ends the offload, which helps unless it costs time.
        return then.step_seconds < (1 + _GAIN) * now.step_seconds
    if now.fits:
        return then.step_seconds < (1 - _GAIN) * now.step_seconds
    return then.cost()[1] < (1 - _GAIN) * now.cost()[1]


def text(result: dict[str, Any]) -> list[str]:
    """The lines for `plan_output.describe`'s result."""
    if not result["lossy_offers"]:
        return []
    cause = "The link is the limit" if result["limit"] == "link" else "Memory is the limit"
    lines = [f"{cause}. These options would help. They are lossy, and off unless you name them:"]
    offloads = result["offloads"]
    for offer in result["lossy_offers"]:
        name = f"{offer['flags'][0]} ({offer['keys'][0]}), {offer['effects'][0]}"
        name = name if len(offer["flags"]) == 1 else " ".join(offer["flags"])
        held = (f"{report.size(n)} {tier}" for tier, n in offer["memory"].items() if n)
        outcome = f"does not fit, and needs {', '.join(held)}"
        if offer["fits"]:
            offload = " with offload" if offer["offloads"] else " with no offload" * offloads
            outcome = (
                f"fits at stage {offer['stage']}{offload}, with a step "
                f"of {offer['step_seconds']:.3g} s and {report.size(offer['traffic'])} of traffic"
            )
        lines += [f"  {name}:", f"    {outcome}"]
    return [*lines, ""]
