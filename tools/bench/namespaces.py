"""Makes network namespaces without privileges."""

import os
import subprocess
from pathlib import Path


def run(command: str) -> None:
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    subprocess.run(command.split(), check=True, timeout=60, env=os.environ | path)


def become_root() -> None:
    """Of a new user namespace. The process must have one thread."""
    uid, gid = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
    Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def new_network() -> int:
    """Enters one, and returns the descriptor that keeps it alive."""
    os.unshare(os.CLONE_NEWNET)
    return os.open("/proc/self/ns/net", os.O_RDONLY)
