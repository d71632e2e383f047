"""Reads a checkpoint of DeepSpeed's, with no DeepSpeed and without running its pickles' code."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.conversion import Joined
from shardline._checkpoint.foreign_pickles import load_archive


@dataclasses.dataclass
class Trained:
    shape: list[int]
    # The fp32 weight, and then the moments.
    arrays: list[Joined]
    steps: int | None


class DeepSpeedFiles:
    """Stages 1 and 2 cut each parameter group into one partition for each rank. Stage 3 cuts each
    parameter, and a rank's parts follow one another in each sub-group.
    """

    def __init__(self, path: Path) -> None:
        if (path / "latest").is_file():
            tag = (path / "latest").read_text().strip()
            if Path(tag).name != tag or tag in ("", ".."):
                raise ValueError(f"its file 'latest' has {tag!r}, which is no tag")
            path /= tag
        self.path = path
        names = sorted(file.name for file in path.iterdir())
        if found := [n for n in names if re.search(r"mp_rank_(?!00)|^layer_|expp_rank|^offl", n)]:
            raise ValueError(
                f"{found[0]!r} is from pipeline, tensor or expert parallelism or from NVMe "
                "offload, which cannot be imported"
            )
        self._ranks = [s["optimizer_state_dict"] for s in self._load(names, "optim")]
        self.models = self._load(names, "model")
        self.optimizer = self._ranks[0]
        self.stage3 = "fp32_flat_groups" in self.optimizer
        count = self.optimizer["partition_count"]
        self.world_size = max(count) if isinstance(count, list) else count
        found_counts = {len(self._ranks), len(self.models) if self.stage3 else len(self._ranks)}
        if found_counts != {self.world_size}:
            raise ValueError(f"it is of {self.world_size} ranks, and some ranks' files are missing")
        base = "optimizer_state_dict" if self.stage3 else "base_optimizer_state"
        self._bases = [rank[base] for rank in self._ranks]
        self.groups: list[dict[str, Any]] = self._bases[0]["param_groups"]
        adam = "betas" in self.groups[0]
        self.state_keys = ["exp_avg", "exp_avg_sq"] if adam else ["momentum_buffer"]
        kept = {key for state in self._bases[0]["state"].values() for key in state}
        if foreign := kept - {"step", *self.state_keys}:
            raise ValueError(f"its optimizer keeps {min(foreign)!r}, and so is not Adam or SGD")

    def _load(self, names: list[str], kind: str) -> list[dict[str, Any]]:
        pattern = rf"(?:(?:bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_00_{kind}_states\.pt"
        matches = [match for name in names if (match := re.fullmatch(pattern, name))]
        if not matches:
            raise ValueError(f"it has no *_{kind}_states.pt, as stages 1 to 3 write")
        matches.sort(key=lambda match: int(match[1] or 0))
        return [dict(load_archive(self.path / match[0], match[0])) for match in matches]

    def flats(self) -> list[tuple[int, list[int], dict[str, torch.Size]]]:
        """For each run of parameters: its group, its indices in the optimizer, and their shapes."""
        shapes = self.models[0]["param_shapes"]
        if not self.stage3:
            return [(g, self.groups[g]["params"], own) for g, own in enumerate(shapes) if own]
        groups = {i: g for g, group in enumerate(self.groups) for i in group["params"]}
        return [(groups[i], [i], own) for i, own in enumerate(shapes) if own]

    def _partitions(self, rank: int, indices: list[int]) -> list[list[torch.Tensor]]:
        """The rank's tensors for the weights and for each moment that there is."""
        base = self._bases[rank]
        flat = "fp32_flat_groups" if self.stage3 else "single_partition_of_fp32_groups"
        states = [base["state"].get(index, {}) for index in indices]
        moments = [[state.get(key) for state in states] for key in self.state_keys]
        present = [parts for parts in moments if all(part is not None for part in parts)]
        return [[self._ranks[rank][flat][index] for index in indices], *present]

    def trained(self) -> dict[str, Trained]:
        found = {}
        for group, indices, shapes in self.flats():
            ranks = [self._partitions(rank, indices) for rank in range(self.world_size)]
            # For each array, what is cut evenly: every rank's part, or at stages 1 and 2 the whole.
            arrays = [
                list(map(Joined, parts)) if self.stage3 else [Joined(_chain(parts))]
                for parts in zip(*ranks, strict=True)
            ]
            settings = self.groups[group]
            state = self._bases[0]["state"].get(indices[0], {})
            steps, offset = state.get("step", settings.get("step")), 0
            for name, shape in shapes.items():
                width = math.ceil(math.prod(shape) / len(arrays[0]))
                own = [Joined(_chain(p.slices(offset, width) for p in ps)) for ps in arrays]
                found[name] = Trained(list(shape), own, None if steps is None else int(steps))
                offset += width
            if len(arrays[0][0]) - offset > (0 if self.stage3 else 2 * self.world_size):
                raise ValueError("its partitions are longer than its parameters")
        return found


def _chain(lists: Iterable[list[torch.Tensor]]) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(lists))
