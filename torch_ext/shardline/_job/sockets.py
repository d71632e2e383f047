"""Keeps a rank's connections out of its children, and gives torch's connections deadlines.

Other hosts learn of a rank's death when its connections close. A child that has inherited them,
such as a worker of a DataLoader, would hold them open. torch does not say which descriptors it
uses, so they are found by looking at the process before and after.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

# Each descriptor's link in /proc, which tells whether the number still means the same socket.
_private: dict[int, str] = {}


@contextlib.contextmanager
def kept_from_children() -> Iterator[None]:
    """No child inherits the network sockets that this process opens during the block."""
    before = _sockets()
    yield
    for number, link in _sockets().items() - before.items():
        with contextlib.suppress(OSError):  # Another thread has closed it.
            if _is_for_the_network(number):
                os.set_inheritable(number, False)
                _private[number] = link


@contextlib.contextmanager
def with_deadlines(seconds: float) -> Iterator[None]:
    """A send or a receive fails after that time, on the sockets that the block opens."""
    before = _sockets()
    yield
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for number, _ in _sockets().items() - before.items():
        with contextlib.suppress(OSError), _borrow(number) as borrowed:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                borrowed.setsockopt(socket.SOL_SOCKET, option, limit)


def _sockets() -> dict[int, str]:
    links = {int(name): _link(int(name)) for name in os.listdir("/proc/self/fd")}
    return {number: link for number, link in links.items() if link.startswith("socket:")}


def _link(number: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{number}")
    except OSError:
        return ""


def _is_for_the_network(number: int) -> bool:
    """multiprocessing's pipes are sockets too, and another thread may be making one for a child."""
    with _borrow(number) as borrowed:
        return borrowed.family in (socket.AF_INET, socket.AF_INET6)


@contextlib.contextmanager
def _borrow(number: int) -> Iterator[socket.socket]:
    # Given a type that says so, Python leaves the socket's blocking mode alone.
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=number)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _drop_in_child() -> None:
    """The numbers stay taken, because torch's objects in the child may yet close them."""
    if inherited := [number for number, link in _private.items() if _link(number) == link]:
        with socket.socket(socket.AF_UNIX) as unconnected:
            for number in inherited:
                os.dup2(unconnected.fileno(), number, inheritable=False)
    _private.clear()


os.register_at_fork(after_in_child=_drop_in_child)
