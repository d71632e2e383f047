"""Hardware profiles: what one rank has, and what it reaches in practice."""

import dataclasses
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._util.paths import expand


@dataclasses.dataclass(frozen=True)
class Spread:
    """The ranks of a collective, and the number of hosts that they lie on."""

    ranks: int
    hosts: int


@dataclasses.dataclass(frozen=True)
class Hardware:
    """In bytes and seconds. docs/planner.md explains the fields."""

    on_host: bool
    device_memory: float
    host_memory: float
    flops: float
    fp32_flops: float
    memory_rate: float
    host_memory_rate: float
    host_link_rate: float
    disk_rate: float
    ranks_per_host: float
    link_rate: float
    link_latency_seconds: float
    network_rate: float
    network_latency_seconds: float

    def machine(self, world_size: int) -> dict[str, Any]:
        """Machine in zero/layout/plan.proto, for ranks that shard among all of them."""
        names = _native.assumed_machine(self.on_host).keys() - {"domains"}
        hosts = min(math.ceil(world_size / self.ranks_per_host), world_size)
        link = self.link(Spread(world_size, hosts))
        return {name: getattr(self, name) for name in names} | {
            f"link_{name}": value for name, value in link.items()
        }

    def crossing(self, spread: Spread, direct: bool = False) -> float:
        """The part of a collective's bytes that go between hosts.

        With `direct`, each rank sends to each other. Otherwise the ranks of a host pass on what one
        of them gets: all that a rank receives in a GPU's ring, and the other hosts' part on CPUs.
        """
        if spread.hosts == 1:
            return 0
        local = spread.ranks / spread.hosts
        remote = (spread.ranks - local) / (spread.ranks - 1)
        return remote if direct else (remote if self.on_host else 1) / local

    def link(self, spread: Spread, direct: bool = False) -> dict[str, float]:
        """Link in zero/layout/options.proto, while all of a host's ranks share its network."""
        # A ring takes one step for each rank but one. Those that leave a host use the network.
        step = self.link_latency_seconds / max(self.ranks_per_host - 1, 1)
        between = (spread.hosts - 1) * self.network_latency_seconds
        load = self.crossing(spread, direct) * max(self.ranks_per_host, 1)
        return {
            "latency_seconds": (spread.ranks - spread.hosts) * step + between,
            "rate": min(self.link_rate, self.network_rate / load if load else math.inf),
        }


def _server(
    flops: float, fp32: float, memory: float, link: float, nic: float, pcie: float
) -> Hardware:
    """Eight 80 GB cards, each with a network card. The figures are their data sheets', and the
    latencies those that NCCL assumes for its rings."""
    return Hardware(
        on_host=False,
        device_memory=0.9 * 80e9,
        host_memory=200e9,
        flops=0.65 * flops,
        fp32_flops=0.8 * fp32,
        memory_rate=0.8 * memory,
        host_memory_rate=40e9,
        host_link_rate=0.7 * pcie,
        disk_rate=3e9,
        ranks_per_host=8,
        link_rate=0.75 * link,
        link_latency_seconds=14e-6,
        network_rate=0.75 * 8 * nic,
        network_latency_seconds=4e-6,
    )


PRESETS = {
    "h100": _server(989e12, 67e12, 3.35e12, 450e9, 50e9, 64e9),
    "a100": _server(312e12, 19.5e12, 2.039e12, 300e9, 25e9, 32e9),
}


def find(name: str, world_size: int) -> Hardware:
    if name == "cpu":
        return _this_host(world_size)
    if name in PRESETS:
        return PRESETS[name]
    if not (path := Path(expand(name))).is_file():
        raise ValueError(f"--hardware {name!r} is no file, and not cpu, {' or '.join(PRESETS)}")
    try:
        return _from_json(json.loads(path.read_bytes()), world_size)
    except ValueError as error:
        raise ValueError(f"cannot use the profile {name!r}: {error}") from None


def _from_json(given: Any, world_size: int) -> Hardware:
    if not isinstance(given, dict):
        raise ValueError("it must be a JSON object")
    fields = [field.name for field in dataclasses.fields(Hardware)]
    base = given.pop("base", None)
    given.pop("aio", None)  # `shardline bench aio` leaves it for the user.
    if base not in (None, "cpu", *PRESETS):
        raise ValueError(f"'base' must be cpu, {' or '.join(PRESETS)}")
    for key, value in given.items():
        if key not in fields:
            raise ValueError(f"it has the unknown key {key!r}")
        if key == "on_host" and not isinstance(value, bool):
            raise ValueError("'on_host' must be true or false")
        if key != "on_host" and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise ValueError(f"{key!r} must be a positive number")
    if base is not None:
        return dataclasses.replace(find(base, world_size), **given)
    if missing := [name for name in fields if name not in given]:
        raise ValueError(f"it has no 'base', and lacks {', '.join(missing)}")
    return Hardware(**given)


def _fastest(run: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _this_host(world_size: int) -> Hardware:
    """All ranks on this machine's processors. The disk and the link are assumed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // world_size, 1))
    crowding = max(world_size / threads, 1)
    try:
        matrices = (torch.ones(512, 512, dtype=d) for d in (torch.bfloat16, torch.float32))
        flops, fp32 = (2 * 512**3 / _fastest(lambda m=m: m @ m) / crowding for m in matrices)  # type: ignore[misc]
        source, target = torch.ones(2, 1 << 24)
        rate = 2 * source.nbytes / _fastest(lambda: target.copy_(source)) / crowding
    finally:
        torch.set_num_threads(threads)
    assumed, share = _native.assumed_machine(True), _native.usable_memory() / world_size
    return Hardware(
        on_host=True,
        device_memory=0.9 * share,
        host_memory=0.9 * share,
        flops=flops,
        fp32_flops=fp32,
        memory_rate=rate,
        host_memory_rate=rate,
        host_link_rate=rate,
        disk_rate=assumed["disk_rate"],
        ranks_per_host=world_size,
        link_rate=rate / 4,
        link_latency_seconds=assumed["link_latency_seconds"],
        network_rate=assumed["link_rate"],
        network_latency_seconds=assumed["link_latency_seconds"],
    )
