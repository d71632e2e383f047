"""Many network namespaces, joined by a router in one more. They go with this process."""

import os
from pathlib import Path

from namespaces import become_root, new_network, run

INTERFACE = "fabric0"


def address(host: int) -> str:
    return f"10.{host // 256}.{host % 256}.2"


class Cluster:
    """Moves this process, which must have one thread, into a user namespace and off the network.

    A bridge would give each host a neighbour entry for each other, and overflow the kernel's table.
    """

    def __init__(self, hosts: int) -> None:
        become_root()
        self.router = new_network()
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self.hosts: list[int] = []
        for host in range(hosts):
            self.hosts.append(new_network())
            gateway = address(host).removesuffix("2") + "1"
            router = f"/proc/{os.getpid()}/fd/{self.router}"
            run(f"ip link add name {INTERFACE} type veth peer name port{host} netns {router}")
            run(f"ip address add {address(host)}/24 dev {INTERFACE}")
            run(f"ip link set dev {INTERFACE} up")
            run("ip link set dev lo up")
            run(f"ip route add default via {gateway}")
            os.setns(self.router, os.CLONE_NEWNET)
            run(f"ip address add {gateway}/24 dev port{host}")
            run(f"ip link set dev port{host} up")
