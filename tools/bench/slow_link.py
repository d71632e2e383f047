"""Two network namespaces with a limited link between them. They go with this process."""

import os

from namespaces import become_root, new_network, run

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def rate_for(parameters: int, passes: int, floor_seconds: float) -> float:
    """The rate at which unplanned stage 3 on two ranks takes as long to communicate as to compute.

    A rank receives half of the model, in fp32, three times for each pass.
    """
    return passes * 3 * parameters * 4 / 2 / floor_seconds


class SlowLink:
    """Moves this process, which must have one thread, into a user namespace and off the network."""

    def __init__(self) -> None:
        become_root()
        self._networks = [new_network() for _ in ADDRESSES]
        first = f"/proc/{os.getpid()}/fd/{self._networks[0]}"
        run(f"ip link add name link1 type veth peer name link0 netns {first}")
        for host, address in enumerate(ADDRESSES):
            self.enter(host)
            run(f"ip address add {address}/24 dev link{host}")
            run(f"ip link set dev link{host} mtu 9000 up")
            run("ip link set dev lo up")

    def limit(self, bytes_per_second: float) -> None:
        """In each direction."""
        for host in range(len(ADDRESSES)):
            self.enter(host)
            rate = f"rate {int(8 * bytes_per_second)}bit burst 1mb latency 100ms"
            run(f"tc qdisc replace dev link{host} root tbf {rate}")

    def enter(self, host: int) -> dict[str, str]:
        """Processes that start from now on are on `host`. Returns the variables that they need."""
        os.setns(self._networks[host], os.CLONE_NEWNET)
        return {"MASTER_ADDR": ADDRESSES[0], "GLOO_SOCKET_IFNAME": f"link{host}", "LOCAL_SIZE": "1"}
