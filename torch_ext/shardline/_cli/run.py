"""`shardline run`: DeepSpeed's launcher flags, for torchrun."""

import argparse
import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from typing import Any

import torch

from shardline import _native
from shardline._alias.environment import variables as alias_variables
from shardline._cli.as_deepspeed import become
from shardline._job import kept_memory
from shardline._job.gpu import gpu_by_default
from shardline._util.logging import logger
from shardline._util.paths import expand

_EXAMPLE = "example: shardline run --num_gpus 2 train.py --deepspeed ds_config.json"
_NO_SSH = "no host is reached by ssh"
_NO_BINDING = "each rank takes its share of the processors; use taskset or numactl for more"
# With whether each takes a value.
_WITHOUT_EFFECT = {
    "no_ssh_check": (False, _NO_SSH),
    "force_multi": (False, _NO_SSH),
    "launcher": (True, _NO_SSH),
    "launcher_args": (True, _NO_SSH),
    "ssh_port": (True, _NO_SSH),
    "bind_cores_to_rank": (False, _NO_BINDING),
    "bind_core_list": (True, _NO_BINDING),
    "save_pid": (False, "torchrun takes over this command's process id"),
}

Hosts = dict[str, list[int]]  # The slots of each.


def add_to(commands: Any) -> None:
    text = "starts a script on several ranks through torchrun, with Shardline for DeepSpeed"
    parser = commands.add_parser("run", help=text, description=text, epilog=_EXAMPLE)
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, help="ranks on each host; default: all GPUs")
    add("--num_nodes", type=int, help="hosts; run this command on each, with --node_rank")
    add("--node_rank", type=int, help="this host's number, from 0")
    add("--master_addr", help="the address of host 0; default: the first of the host file")
    add("--master_port", type=int, help="its port; default: 29500, or a free one on one host")
    add("-H", "--hostfile", help="lines such as 'worker-1 slots=4'")
    add("-i", "--include", help="the slots to use, such as localhost:0,2")
    add("-e", "--exclude", help="the slots to leave out")
    add("--no_ssh", action="store_true", help="always so")
    add("--module", action="store_true", help="runs the script as `python -m` does")
    add("--no_python", action="store_true", help="runs a program that is not Python's")
    add("--no_local_rank", action="store_true", help="does not pass --local_rank to the script")
    add("--enable_each_rank_log", metavar="DIRECTORY", help="sends each rank's output there")
    add("--max_restarts", type=int, default=0, help="starts all ranks again when one fails")
    for name, (takes_value, _) in _WITHOUT_EFFECT.items():
        add(f"--{name}", action="store" if takes_value else "store_true", help=argparse.SUPPRESS)
    add("--json", action="store_true", help="prints the command instead of running it")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    gpus = torch.cuda.device_count() if gpu_by_default() else 0
    flags, variables = for_torchrun(args, gpus, os.environ)
    variables |= alias_variables(os.environ)
    for name, (_, reason) in _WITHOUT_EFFECT.items():
        if getattr(args, name):
            logger.warning("--%s has no effect: %s", name, reason)
    for path in ("/job/hostfile" * (not args.hostfile), ".deepspeed_env", "~/.deepspeed_env"):
        if os.path.exists(os.path.expanduser(path)):
            logger.warning("%s is not read: %s", path, _NO_SSH)
    command = [sys.executable, "-m", "torch.distributed.run", *flags]
    if not args.json:
        ranks = int(flags[0].partition("=")[2])
        become(command, variables | kept_memory.create(ranks))
    print(json.dumps({"command": command, "variables": variables}, indent=1))
    return 0


def for_torchrun(
    args: argparse.Namespace, gpus: int, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Its arguments, and the variables to set."""
    if not (args.module or args.no_python or os.path.exists(args.script)):
        raise ValueError(f"there is no script {args.script!r}")
    visible = list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    hosts = _choose(args, gpus)
    nodes = args.num_nodes or len(hosts)
    node = _node_rank(args, hosts, nodes)
    slots = list(hosts.values())[node if args.hostfile else 0]
    flags = [f"--nproc-per-node={len(slots)}", f"--max-restarts={args.max_restarts}"]
    if nodes == 1 and args.master_port is None and args.master_addr is None:
        flags.append("--standalone")
    else:
        first = "127.0.0.1" if nodes == 1 else args.hostfile and next(iter(hosts))
        if not (address := args.master_addr or first):
            raise ValueError("several hosts need --master_addr")
        flags += [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={address}"]
        flags.append(f"--master-port={args.master_port or 29500}")
    if args.enable_each_rank_log:
        flags += [f"--log-dir={expand(args.enable_each_rank_log)}", "--redirects=3"]
    flags += ["--module"] * args.module + ["--no-python"] * args.no_python
    # torchrun fills it in for each rank.
    local_rank = [] if args.no_local_rank else ["--local_rank=${local_rank}"]
    variables = {}
    if not gpus and "OMP_NUM_THREADS" not in environment:  # torchrun would give each rank one.
        variables["OMP_NUM_THREADS"] = str(max(_native.usable_cpus() // len(slots), 1))
    if gpus and (args.include or args.exclude):
        if max(slots) >= gpus:
            raise ValueError(f"there is no GPU {max(slots)}: this host shows {gpus}")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(
            (visible or list(map(str, range(gpus))))[s] for s in slots
        )
    elif 0 < gpus < len(slots):
        raise ValueError(f"{len(slots)} ranks need as many GPUs, and this host shows {gpus}")
    return [*flags, "--", args.script, *local_rank, *args.arguments], variables


def _choose(args: argparse.Namespace, gpus: int) -> Hosts:
    for name in ("num_gpus", "num_nodes"):
        if (count := getattr(args, name)) == -1:  # DeepSpeed's default.
            setattr(args, name, None)
        elif count is not None and (count < 1 or args.include or args.exclude):
            raise ValueError(f"--{name} must be at least 1, and excludes --include and --exclude")
    if args.include and args.exclude:
        raise ValueError("give --include or --exclude, not both")
    hosts = _read_hosts(args.hostfile) if args.hostfile else {"localhost": list(range(gpus or 1))}
    if args.include:
        hosts = _named(args.include, hosts)
    elif args.exclude:
        out = _named(args.exclude, hosts)
        hosts = {h: [s for s in slots if s not in out.get(h, ())] for h, slots in hosts.items()}
    hosts = {h: list(range(args.num_gpus)) if args.num_gpus else s for h, s in hosts.items() if s}
    if not hosts or (args.hostfile and len(hosts) < (args.num_nodes or 0)):
        raise ValueError(f"only {len(hosts)} host(s) have slots")
    return dict(list(hosts.items())[: args.num_nodes])


def _read_hosts(path: str) -> Hosts:
    hosts: Hosts = {}
    with open(expand(path)) as file:
        for line in filter(None, (line.partition("#")[0].strip() for line in file)):
            if not (match := re.fullmatch(r"(\S+)\s+slots=(\d{1,4})", line)) or match[1] in hosts:
                raise ValueError(f"{path!r} has {line!r}, which is no new 'HOST slots=N'")
            hosts[match[1]] = list(range(int(match[2])))
    return hosts


def _named(text: str, hosts: Hosts) -> Hosts:
    named: Hosts = {}
    for entry in text.split("@"):
        match = re.fullmatch(r"([^:]+)(?::(\d+(?:,\d+)*))?", entry)
        if not match or match[1] not in hosts:
            raise ValueError(f"{entry!r} is no HOST or HOST:0,1 with one of {', '.join(hosts)}")
        named[match[1]] = (
            sorted(set(map(int, match[2].split(",")))) if match[2] else hosts[match[1]]
        )
    return {host: named[host] for host in hosts if host in named}


def _node_rank(args: argparse.Namespace, hosts: Hosts, nodes: int) -> int:
    node = args.node_rank
    if node is None or node < 0:
        own = {socket.gethostname(), socket.gethostname().partition(".")[0]}
        node = 0 if nodes == 1 else next((i for i, host in enumerate(hosts) if host in own), None)
        if node is None or (nodes > 1 and not args.no_ssh):
            raise ValueError(
                f"{_NO_SSH}: run this command on each of the {nodes} hosts with --node_rank, or "
                "start the script with srun or mpirun"
            )
    if node >= nodes:
        raise ValueError(f"--node_rank is {node}, but the {nodes} host(s) are counted from 0")
    return int(node)
