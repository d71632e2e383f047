"""Two network namespaces joined by a veth pair, in a user namespace of their own."""

import functools
import multiprocessing
import os
import shutil
import socket
import subprocess
import warnings
from pathlib import Path

import pytest

IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")


def _ip(command):
    done = subprocess.run([IP, *command.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"ip {command}: {done.stderr.strip()}")


def _new_network():
    os.unshare(os.CLONE_NEWNET)
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def _build(reply):
    try:
        uid, gid = os.getuid(), os.getgid()
        os.unshare(os.CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
        Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        networks = [_new_network(), _new_network()]
        first = f"/proc/{os.getpid()}/fd/{networks[0]}"
        _ip(f"link add name veth1 type veth peer name veth0 netns {first}")
        for host, network in enumerate(networks):
            os.setns(network, os.CLONE_NEWNET)
            _ip(f"address add 192.0.2.{host + 1}/24 dev veth{host}")
            _ip(f"link set dev veth{host} up")
            _ip("link set dev lo up")
        socket.send_fds(reply, [b"ok"], [os.open("/proc/self/ns/user", os.O_RDONLY), *networks])
    except OSError as error:
        reply.send(str(error).encode())


@functools.cache
def _namespaces():
    """Descriptors keep the namespaces alive. Without any, the text says why."""
    if IP is None:
        return "the `ip` command is not installed", []
    ours, theirs = socket.socketpair()
    builder = multiprocessing.get_context("fork").Process(target=_build, args=(theirs,))
    with ours:
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            builder.start()
        text, descriptors, _, _ = socket.recv_fds(ours, 4096, 3)
    builder.join()
    assert builder.exitcode == 0
    return text.decode(), descriptors


def require():
    """Before the ranks are forked."""
    text, descriptors = _namespaces()
    if not descriptors:
        pytest.skip(f"no network namespaces: {text}")


def enter(host):
    """In a rank, while it has one thread. Returns the name of its interface."""
    user, *networks = _namespaces()[1]
    os.setns(user, os.CLONE_NEWUSER)
    os.setns(networks[host], os.CLONE_NEWNET)
    return f"veth{host}"
