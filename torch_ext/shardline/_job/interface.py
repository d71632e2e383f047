"""Chooses the network interface on which Gloo connects the hosts, both ours and torch's.

Left alone, Gloo takes the address of the host's name, which many systems map to the loopback.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._job.rendezvous import Rendezvous

VARIABLE = "GLOO_SOCKET_IFNAME"

# Bridges to a host's own containers and virtual machines.
_LOCAL_BRIDGES = ("docker", "virbr")


def settle_interface(rendezvous: Rendezvous, timeout_s: float) -> None:
    """Collective. Sets GLOO_SOCKET_IFNAME if it is unset and the ranks are on several hosts."""
    given = os.environ.get(VARIABLE)
    master = "" if given else _reachable_address(_store_host(rendezvous.store))
    own = _native.own_host_id(socket.gethostname()), master
    several_hosts, outer_master = rendezvous.combine("network", own, timeout_s, _summarize)
    if several_hosts and not given:
        # The master's own host may know its name only as the loopback.
        master = master if _is_outer(master) else outer_master or master
        pattern = os.environ.get("NCCL_SOCKET_IFNAME", "")
        if name := choose_interface(_native.list_interfaces(), pattern, _source_address(master)):
            os.environ[VARIABLE] = name


def own_address(towards: str) -> str:
    """By which others that reach the host `towards` can reach this one, which may be that host."""
    source = _source_address(_reachable_address(towards))
    return source if _is_outer(source) else towards


def address_for_peers_of(server: str) -> str:
    """Where other jobs that use `server` reach this host. Sets GLOO_SOCKET_IFNAME if unset."""
    source = _source_address(_reachable_address(server))
    if not _is_outer(source) and server not in ("localhost", source):
        source = ""  # The server's own host may know its name only as the loopback.
    if not os.environ.get(VARIABLE):
        pattern = os.environ.get("NCCL_SOCKET_IFNAME", "")
        if name := choose_interface(_native.list_interfaces(), pattern, source):
            os.environ[VARIABLE] = name
    return source or socket.gethostname()


def choose_interface(interfaces: Sequence[tuple[str, str]], nccl_pattern: str, source: str) -> str:
    """Of names and addresses. `source` is this host's address towards the master, or empty."""
    outer = [name for name, address in interfaces if _is_outer(address)]
    inner = [name for name, address in interfaces if ipaddress.ip_address(address).is_loopback]
    if matches := [name for name in outer + inner if _nccl_takes(name, nccl_pattern)]:
        return matches[0]
    if source and ipaddress.ip_address(source).is_loopback:
        return next(iter(inner), "")
    source = source or _reachable_address(socket.gethostname())
    owners = [name for name, address in interfaces if address == source and name in outer]
    return next(iter(owners or sorted(outer, key=lambda name: name.startswith(_LOCAL_BRIDGES))), "")


def _nccl_takes(name: str, pattern: str) -> bool:
    """A list of prefixes. "^" before it excludes them, and then "=" makes them whole names."""
    listed = pattern.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",")]
    if not (prefixes := tuple(filter(None, entries))):
        return False
    is_listed = name in prefixes if listed.startswith("=") else name.startswith(prefixes)
    return is_listed != pattern.startswith("^")


def _summarize(ranks: list[Any]) -> tuple[bool, str]:
    hosts, masters = zip(*ranks, strict=True)
    return len(set(hosts)) > 1, next(filter(_is_outer, masters), "")


def _store_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else ""


def _is_outer(address: str) -> bool:
    """Whether another host could use it. An IPv6 link-local one needs that host's own scope."""
    if not address:
        return False
    parsed = ipaddress.ip_address(address)
    return not parsed.is_loopback and not (parsed.version == 6 and parsed.is_link_local)


def _reachable_address(name: str) -> str:
    """An address of `name` to which there is a route, if possible not the loopback."""
    found: list[str] = []
    with contextlib.suppress(OSError, UnicodeError):
        places = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM) if name else []
        found = [str(where[0]) for *_, where in places if _source_address(str(where[0]))]
    return next(filter(_is_outer, found), found[0] if found else "")


def _source_address(target: str) -> str:
    """Connecting a UDP socket only looks the route up, and sends nothing."""
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        if target:
            probe.connect((target, 1))
            return str(probe.getsockname()[0])
    return ""
