"""Runs `shardline run` on hosts that are network namespaces, and takes them away.

    with Cluster(tmp_path, hosts=3) as cluster:
        for host in (0, 1):
            cluster.run(host, "--num_nodes=2", train)
        cluster.wait_until(lambda: (tmp_path / "step 3").exists())
        cluster.kill(1)
        cluster.run(2, "--num_nodes=2", train)
        cluster.finish()

`train` is a function without arguments, or a script's path and its arguments. A function makes
the launcher and its ranks forks of this process, which saves their imports. With a script all are
real commands. The rendezvous is on one more host.
"""

import atexit
import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from backend_network import address, network_or_skip

PORT = 29400
_SET_SIGNAL_AT_PARENTS_DEATH = 1
# Shorter waits than the defaults. A host still counts as lost only after 5 s.
QUICK = "last_call_timeout=1,keep_alive_interval=0.5,keep_alive_max_attempt=10,join_timeout=120"


def this_host():
    """In a rank: the number of its host in the Cluster, or 0 outside one."""
    return int(os.environ.get("CLUSTER_HOST", "0"))


def own_directory():
    """In a rank: its host's directory, which is also its working directory."""
    return Path(os.environ["CLUSTER_DIRECTORY"])


class _Fork:
    """Calls `body` in a child, and then looks like a subprocess.Popen."""

    def __init__(self, body):
        sys.stdout.flush()
        sys.stderr.flush()
        self.returncode = None
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid:
            return
        code = 1
        try:
            os.setsid()
            atexit._clear()
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            code = body() or 0
        except SystemExit as stop:
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.01)
        return self.returncode


def _files():
    return {int(name) for name in os.listdir("/proc/self/fd")}


def _fork_ranks(train):
    """Makes this process's agent start `train` in forks, in place of a script."""
    import torch
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    inherited = {number for number in _files() if os.path.exists(f"/proc/self/fd/{number}")}

    def rank(variables):
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in _files() - inherited - {nothing}:  # The launcher's, which `exec` closes.
            os.dup2(nothing, number)
        os.environ.update(variables)
        torch.set_num_threads(1)
        train()

    SubprocessHandler._popen = lambda self, args, env: _Fork(lambda: rank(env))


def _shardline(*arguments):
    from shardline._cli.main import main

    return main(list(map(str, arguments)))


class Cluster:
    """Hosts are numbered from 0. Each has a directory and a log. The test is skipped without them.

    The hosts of a job's first round get their ranks in the order of their numbers. A replacement
    may take a new number, or that of a host that was killed.
    """

    def __init__(self, directory, hosts, *, rendezvous=True, network=network_or_skip):
        self._network = network(hosts + 1)
        self._directory = Path(directory)
        self._launchers = {}
        self._stores = []
        self.outside = hosts  # The rendezvous's host.
        self.endpoint = f"{address(self.outside)}:{PORT}"
        if rendezvous:
            self.serve()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for host in range(self.outside + 1):
            self.kill(host, keep_directory=True)
            if kind is not None:
                print(f"----- host {host}\n{self.log(host)[-8000:]}")
        for store in self._stores:
            store.wait()
        self._network.close()

    def serve(self):
        """Starts `shardline rendezvous`, as after `kill(cluster.outside)`."""
        self._stores.append(self._fork(self.outside, lambda: _shardline("rendezvous")))

    def run(self, host, flags, train, *arguments, meet=True):
        """Starts `shardline run`. `meet` adds the endpoint and QUICK, which `flags` may replace."""
        flags = flags.split()
        if meet:
            flags = [f"--rdzv_endpoint={self.endpoint}", f"--rdzv_conf={QUICK}", *flags]
        if not callable(train):
            command = [sys.executable, "-m", "shardline", "run", *flags, train, *arguments]
            path = os.pathsep.join(map(os.path.abspath, sys.path))
            return self.start(host, command, {"PYTHONPATH": path})

        def launch():
            _fork_ranks(train)
            return _shardline("run", *flags, "--module", train.__name__)

        return self._launch(host, launch)

    def start(self, host, command, variables):
        """Any command, as the host's launcher."""
        words = list(map(str, command))
        return self._launch(host, lambda: os.execvpe(words[0], words, os.environ | variables))

    def _launch(self, host, body):
        assert host not in self._launchers or self._launchers[host].poll() is not None
        self._launchers[host] = self._fork(host, body)
        return self._launchers[host]

    def _fork(self, host, body):
        directory = self.directory(host)
        (directory / "tmp").mkdir(parents=True, exist_ok=True)
        with open(self._log(host), "a") as log:

            def enter():
                for number in (1, 2):
                    os.dup2(log.fileno(), number)
                sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115
                self._network.enter(host)
                ctypes.CDLL(None).prctl(_SET_SIGNAL_AT_PARENTS_DEATH, int(signal.SIGTERM))
                name = f"host{host}".encode()  # It does not resolve.
                os.unshare(os.CLONE_NEWUTS)
                assert ctypes.CDLL(None).sethostname(name, len(name)) == 0
                sys.path[:] = map(os.path.abspath, sys.path)
                os.chdir(directory)
                os.environ.pop("GLOO_SOCKET_IFNAME", None)
                os.environ.update(CLUSTER_HOST=str(host), CLUSTER_DIRECTORY=str(directory))
                os.environ.update(TMPDIR=str(directory / "tmp"), OMP_NUM_THREADS="1")
                tempfile.tempdir = None
                return body()

            child = _Fork(enter)
        self.wait_until(lambda: child.pid in self.processes(host) or child.poll() is not None)
        return child

    def directory(self, host):
        return self._directory.absolute() / f"host{host}"

    def _log(self, host):
        return self._directory / f"host{host}.log"

    def log(self, host):
        """All that was printed there, also before a kill."""
        return self._log(host).read_text(errors="replace") if self._log(host).exists() else ""

    def launcher(self, host):
        """It has `pid`, `poll` and `wait`."""
        return self._launchers[host]

    def processes(self, host):
        return self._network.processes(host)

    def ranks(self, host):
        """The ids of its ranks' processes, the oldest first."""
        found = []
        for pid in sorted(self.processes(host)):
            with contextlib.suppress(OSError):
                parent = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
                is_guard = b"guard.py" in Path(f"/proc/{pid}/cmdline").read_bytes()
                if parent == self._launchers[host].pid and not is_guard:
                    found.append(pid)
        return found

    def kill_rank(self, host, index=0):
        """Returns whether there was one."""
        victims = self.ranks(host)[index : index + 1]
        _signal(victims, signal.SIGKILL)
        return bool(victims)

    def kill(self, host, *, silently=False, keep_directory=False):
        """All its processes at once. After `silently`, no other host hears of it until `plug`."""
        if silently:
            self.plug(host, connected=False)
        _signal(self.processes(host), signal.SIGSTOP)  # None may react to another's death.
        self.wait_until(lambda: not _signal(self.processes(host), signal.SIGKILL))
        if launcher := self._launchers.pop(host, None):
            launcher.wait()
        if not keep_directory:
            shutil.rmtree(self.directory(host), ignore_errors=True)

    def plug(self, host, *, connected=True):
        self._network.plug(host, connected=connected)

    def wait_until(self, condition, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)

    def exit_codes(self):
        """By host, of the launchers that `kill` has not taken. None for one that runs."""
        return {host: launcher.poll() for host, launcher in self._launchers.items()}

    def wait(self, timeout_s=180):
        """For the launchers to end. Checks that nothing is left, and returns `exit_codes`."""
        self.wait_until(lambda: None not in self.exit_codes().values(), timeout_s)
        for host in self._launchers:
            with contextlib.suppress(AssertionError):
                self.wait_until(lambda host=host: not self.processes(host), 20)
            assert self.processes(host) == [], f"processes are left on host {host}"
            files = [path.name for path in (self.directory(host) / "tmp").iterdir()]
            assert [name for name in files if not name.startswith("torchinductor")] == []
        return self.exit_codes()

    def finish(self, timeout_s=180):
        """As `wait`, for a job that must succeed."""
        self.wait_until(
            lambda: any(codes := self.exit_codes().values()) or None not in codes, timeout_s
        )
        assert not any(self.exit_codes().values()), self.exit_codes()
        self.wait()


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return pids
