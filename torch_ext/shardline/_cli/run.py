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
from shardline._cli.launch import settings
from shardline._job import elastic, kept_memory
from shardline._job.gpu import gpu_by_default
from shardline._util.logging import logger
from shardline._util.paths import expand

_EXAMPLE = "example: shardline run --num_gpus 2 train.py --deepspeed ds_config.json"
_RESTARTS = 10  # With a rendezvous endpoint.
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
    "save_pid": (False, "this command's own process is torchrun's agent"),
}

Hosts = dict[str, list[int]]  # The slots of each.
# This host's place among them, and the flags and variables by which it meets the others.
Meeting = tuple[int, list[str], dict[str, str]]


def add_to(commands: Any) -> None:
    text = "starts a script on several ranks through torchrun, with Shardline for DeepSpeed"
    parser = commands.add_parser("run", help=text, description=text, epilog=_EXAMPLE)
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, help="ranks on each host; default: all GPUs")
    add("--num_nodes", help="hosts, each with this command: N, MIN:MAX, or a list such as 2,4,8")
    add("--rdzv_endpoint", metavar="HOST[:PORT]", help="where they meet, in place of --node_rank")
    add("--rdzv_id", help="the job's name there")
    add("--rdzv_conf", metavar="KEY=VALUE,...", help=f"any of {', '.join(settings.KEYS)}")
    add("--local_addr", help="this host's address; default: the one that leads to the endpoint")
    add("--elastic_training", action="store_true", help="meets at --master_addr and --master_port")
    add("--min_elastic_nodes", type=int, default=-1, help="with it, MIN; default: 1")
    add("--max_elastic_nodes", type=int, default=-1, help="with it, MAX; default: --num_nodes")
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
    restarts = f"starts all ranks again when one fails; default: 0, or {_RESTARTS} with an endpoint"
    add("--max_restarts", type=int, help=restarts)
    for name, (takes_value, _) in _WITHOUT_EFFECT.items():
        add(f"--{name}", action="store" if takes_value else "store_true", help=argparse.SUPPRESS)
    add("--json", action="store_true", help="prints the flags as a torchrun command, and runs none")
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
    if not args.json:
        from shardline._cli.launch import agent  # Other commands need not import torchrun.

        ranks = int(flags[0].partition("=")[2])
        for name in (
            elastic.VARIABLE,
            elastic.RENDEZVOUS_VARIABLE,
        ):  # Of a job that has started this one.
            os.environ.pop(name, None)
        os.environ.update(variables | kept_memory.create(ranks))
        return agent.run(flags)
    command = [sys.executable, "-m", "torch.distributed.run", *flags]
    print(json.dumps({"command": command, "variables": variables}, indent=1))
    return 0


def for_torchrun(
    args: argparse.Namespace, gpus: int, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Its arguments, and the variables to set."""
    if not (args.module or args.no_python or os.path.exists(args.script)):
        raise ValueError(f"there is no script {args.script!r}")
    visible = list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    counts = _host_counts(args)
    hosts = _choose(args, gpus, counts[-1] if counts else None)
    counts = counts or [len(hosts)]
    endpoint = _endpoint(args, hosts)
    node, meeting, variables = (
        _at_endpoint(args, endpoint, hosts, counts) if endpoint else _by_rank(args, hosts, counts)
    )
    slots = list(hosts.values())[node if args.hostfile else 0]
    restarts = _RESTARTS * bool(endpoint) if args.max_restarts is None else args.max_restarts
    if restarts < 0:
        raise ValueError(f"--max_restarts must be at least 0, not {restarts}")
    flags = [f"--nproc-per-node={len(slots)}", f"--max-restarts={restarts}", *meeting]
    if args.rdzv_conf:
        if not endpoint and (not restarts or "--standalone" in meeting):
            raise ValueError("--rdzv_conf needs --rdzv_endpoint, or --master_addr with restarts")
        flags.append(f"--rdzv-conf={args.rdzv_conf}")
        settings.check(args.rdzv_conf)
    flags += [f"--local-addr={args.local_addr}"] * bool(args.local_addr)
    if args.enable_each_rank_log:
        flags += [f"--log-dir={expand(args.enable_each_rank_log)}", "--redirects=3"]
    flags += ["--module"] * args.module + ["--no-python"] * args.no_python
    # torchrun fills it in for each rank.
    local_rank = [] if args.no_local_rank else ["--local_rank=${local_rank}"]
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


def _host_counts(args: argparse.Namespace) -> list[int]:
    """Those that the job may have, in rising order, if a flag says. DeepSpeed's default is -1."""
    text = "" if args.num_nodes in (None, "-1") else args.num_nodes
    least, most = args.min_elastic_nodes, args.max_elastic_nodes
    if args.elastic_training and not re.search("[:,]", text):
        if most == -1 and not text and not args.hostfile:
            raise ValueError("--elastic_training needs --max_elastic_nodes")
        most = most if most != -1 else text or len(_read_hosts(args.hostfile))
        text = f"{1 if least == -1 else least}:{most}"
    elif (least, most) != (-1, -1):
        raise ValueError(
            "--min_elastic_nodes and --max_elastic_nodes need --elastic_training, and exclude a "
            "range in --num_nodes"
        )
    counts = []
    if ends := re.fullmatch(r"(\d{1,4}):(\d{1,4})", text):
        counts = list(range(int(ends[1]), int(ends[2]) + 1))
    elif re.fullmatch(r"\d+(,\d+)*", text):
        counts = sorted(set(map(int, text.split(","))))
    if text and (not counts or counts[0] < 1):
        raise ValueError(
            f"--num_nodes must be at least 1, as N, as MIN:MAX or as a list such as 2,4,8, and not "
            f"{text!r}"
        )
    return counts


def _endpoint(args: argparse.Namespace, hosts: Hosts) -> str | None:
    if args.rdzv_endpoint is not None:
        if args.master_addr or args.master_port is not None:
            raise ValueError("--rdzv_endpoint replaces --master_addr and --master_port")
        return str(args.rdzv_endpoint)
    if not args.elastic_training:
        return None
    if not (address := args.master_addr or (args.hostfile and next(iter(hosts)))):
        raise ValueError("--elastic_training needs --master_addr or --rdzv_endpoint")
    return settings.join_endpoint(address, args.master_port or 29500)


def _at_endpoint(
    args: argparse.Namespace, endpoint: str, hosts: Hosts, counts: list[int]
) -> Meeting:
    if args.node_rank is not None and args.node_rank >= 0:
        raise ValueError("hosts that meet at an endpoint get their numbers there: omit --node_rank")
    if len({tuple(slots) for slots in hosts.values()}) > 1:
        raise ValueError("hosts that meet at an endpoint all need the same slots")
    endpoint = settings.join_endpoint(*settings.split_endpoint(endpoint))
    name = args.rdzv_id or settings.DEFAULT_NAME
    if not re.fullmatch(r"[\w.:@+-]+", name):
        raise ValueError(f"--rdzv_id may have letters, digits and any of _.:@+-, but is {name!r}")
    flags = [f"--nnodes={counts[0]}:{counts[-1]}", "--rdzv-backend=c10d"]
    flags += [f"--rdzv-endpoint={endpoint}", f"--rdzv-id={name}"]
    variables = {elastic.RENDEZVOUS_VARIABLE: f"{endpoint} {name}"}
    if len(counts) > 1:
        variables[elastic.VARIABLE] = ",".join(map(str, counts))
    return 0, flags, variables


def _by_rank(args: argparse.Namespace, hosts: Hosts, counts: list[int]) -> Meeting:
    if len(counts) > 1 or args.rdzv_id:
        what = "--rdzv_id" if args.rdzv_id else "a range of hosts"
        raise ValueError(f"{what} needs --rdzv_endpoint")
    nodes = counts[0]
    node = _node_rank(args, hosts, nodes)
    if nodes == 1 and args.master_port is None and args.master_addr is None:
        return node, ["--standalone"], {}
    first = "127.0.0.1" if nodes == 1 else args.hostfile and next(iter(hosts))
    if not (address := args.master_addr or first):
        raise ValueError("several hosts need --master_addr")
    flags = [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={address}"]
    return node, [*flags, f"--master-port={args.master_port or 29500}"], {}


def _choose(args: argparse.Namespace, gpus: int, nodes: int | None) -> Hosts:
    if args.num_gpus == -1:  # DeepSpeed's default.
        args.num_gpus = None
    # At an endpoint, no host file needs to say how many hosts there are.
    listed = nodes if args.hostfile or not (args.rdzv_endpoint or args.elastic_training) else None
    for name, count in (("num_gpus", args.num_gpus), ("num_nodes", listed)):
        if count is not None and (count < 1 or args.include or args.exclude):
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
    if not hosts or (args.hostfile and len(hosts) < (nodes or 0)):
        raise ValueError(f"only {len(hosts)} host(s) have slots")
    return dict(list(hosts.items())[:nodes])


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
                f"{_NO_SSH}: run this command on each of the {nodes} hosts with --node_rank or "
                "--rdzv_endpoint, or start the script with srun or mpirun"
            )
    if node >= nodes:
        raise ValueError(f"--node_rank is {node}, but the {nodes} host(s) are counted from 0")
    return int(node)
