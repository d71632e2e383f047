"""`shardline rendezvous`: serves the store in which the hosts of jobs meet."""

import argparse
import contextlib
import json
import resource
import signal
import time
from typing import Any

from shardline._cli.launch import settings, store

_EXAMPLE = "example: shardline rendezvous --port 29400"


def add_to(commands: Any) -> None:
    text = "serves the --rdzv_endpoint of `shardline run`, on a machine outside the job"
    parser = commands.add_parser("rendezvous", help=text, description=text, epilog=_EXAMPLE)
    add = parser.add_argument
    add("--port", type=int, default=settings.DEFAULT_PORT, help="default: %(default)s; 0 picks one")
    add("--json", action="store_true", help="prints the port as JSON")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if not 0 <= args.port < 65536:
        raise ValueError(f"--port must be from 0 to 65535, not {args.port}")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    server = store.serve(args.port)
    text = f"serving the rendezvous on port {server.port}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        print(json.dumps({"port": server.port}) if args.json else text, flush=True)
        while True:
            time.sleep(1)  # A signal may come to another thread, and not end the sleep.
    return 0
