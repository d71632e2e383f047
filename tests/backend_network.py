"""Network namespaces on one switch, in a user namespace of their own. No route leads out."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import socket
import subprocess
import warnings
from pathlib import Path

IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")


def _ip(command):
    done = subprocess.run([IP, *command.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"ip {command}: {done.stderr.strip()}")


def _new_network():
    os.unshare(os.CLONE_NEWNET)
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _build(hosts):
    """Returns the descriptors of the user namespace, the switch's network and the hosts'."""
    uid, gid = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
    Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
    networks = [switch := _new_network()]
    _ip("link add name switch up type bridge")
    for host in range(hosts):
        networks.append(_new_network())
        there = f"/proc/{os.getpid()}/fd/{switch}"
        _ip(f"link add name veth{host} type veth peer name port{host} netns {there}")
        _ip(f"address add {address(host)}/24 dev veth{host}")
        _ip(f"link set dev veth{host} up")
        _ip("link set dev lo up")
        os.setns(switch, os.CLONE_NEWNET)
        _ip(f"link set dev port{host} master switch up")
    return [os.open("/proc/self/ns/user", os.O_RDONLY), *networks]


def _in_child(work):
    """Only a process with one thread may change its user namespace. Returns its descriptors."""

    def reply():
        try:
            descriptors = work() or []
        except OSError as error:
            theirs.send(str(error).encode())
        else:
            socket.send_fds(theirs, [b"ok"], descriptors)

    ours, theirs = socket.socketpair()
    child = multiprocessing.get_context("fork").Process(target=reply)
    with ours:
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        text, descriptors, _, _ = socket.recv_fds(ours, 4096, 64)
    child.join()
    if text != b"ok":
        raise OSError(text.decode())
    return descriptors


def address(host):
    return f"192.0.2.{host + 1}"


class Network:
    """Raises OSError if this machine cannot make one. Descriptors keep the namespaces alive."""

    def __init__(self, hosts):
        if IP is None:
            raise OSError("the `ip` command is not installed")
        self._user, self._switch, *self._hosts = _in_child(lambda: _build(hosts))

    def enter(self, host):
        """In a process that has one thread. Returns the name of its interface."""
        os.setns(self._user, os.CLONE_NEWUSER)
        os.setns(self._hosts[host], os.CLONE_NEWNET)
        return f"veth{host}"

    def plug(self, host, *, connected):
        """The packets of a host that is not connected vanish, and nobody is told."""

        def change():
            os.setns(self._user, os.CLONE_NEWUSER)
            os.setns(self._switch, os.CLONE_NEWNET)
            _ip(f"link set dev port{host} {'master switch' if connected else 'nomaster'}")

        _in_child(change)

    def processes(self, host):
        """The ids of all that run there, which only `enter` can have brought about."""
        own, found = os.readlink(f"/proc/self/fd/{self._hosts[host]}"), []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # It has ended, or is another user's.
                if os.readlink(f"/proc/{name}/ns/net") == own:
                    found.append(int(name))
        return found

    def close(self):
        for descriptor in (self._user, self._switch, *self._hosts):
            os.close(descriptor)


def network_or_skip(hosts):
    import pytest  # A benchmark uses the rest without it.

    try:
        return Network(hosts)
    except OSError as error:
        pytest.skip(f"no network namespaces: {error}")


@functools.cache
def require():
    """The two hosts that the tests of one file share. Call it before the ranks are forked."""
    return network_or_skip(2)


def enter(host):
    return require().enter(host)
