"""Two network namespaces with a limited link between them. They go with this process."""

import os
import subprocess
from pathlib import Path

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def _run(command: str) -> None:
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    subprocess.run(command.split(), check=True, timeout=60, env=os.environ | path)


class SlowLink:
    """Moves this process, which must have one thread, into a user namespace and off the network."""

    def __init__(self) -> None:
        uid, gid = os.getuid(), os.getgid()
        os.unshare(os.CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        self._networks = []
        for _ in ADDRESSES:
            os.unshare(os.CLONE_NEWNET)
            self._networks.append(os.open("/proc/self/ns/net", os.O_RDONLY))
        first = f"/proc/{os.getpid()}/fd/{self._networks[0]}"
        _run(f"ip link add name link1 type veth peer name link0 netns {first}")
        for host, address in enumerate(ADDRESSES):
            self.enter(host)
            _run(f"ip address add {address}/24 dev link{host}")
            _run(f"ip link set dev link{host} mtu 9000 up")
            _run("ip link set dev lo up")

    def limit(self, bytes_per_second: float) -> None:
        """In each direction."""
        for host in range(len(ADDRESSES)):
            self.enter(host)
            rate = f"rate {int(8 * bytes_per_second)}bit burst 1mb latency 100ms"
            _run(f"tc qdisc replace dev link{host} root tbf {rate}")

    def enter(self, host: int) -> dict[str, str]:
        """Processes that start from now on are on `host`. Returns the variables that they need."""
        os.setns(self._networks[host], os.CLONE_NEWNET)
        return {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": f"link{host}", "LOCAL_SIZE": "1"}
