"""Plays the launchers of a job whose ranks are restarted, on hosts that may be replaced."""

import os

import torch
from ranks import as_torchrun, on_ranks

from shardline._job import kept_memory


class Job:
    """`hosts` has the host of each rank. Each has its memory and a directory until it is lost."""

    def __init__(self, directory, hosts):
        self.directory, self.hosts, self._variables, self._lives = directory, hosts, {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lose(*self._variables)

    def files(self, host):
        return [int(word) for word in self._variables[host].split()[2:]]

    def disk(self, host):
        return self.directory / f"host{host}-{self._lives.get(host, 0)}"

    def lose(self, *hosts):
        for host in hosts:
            for file in self.files(host):
                os.close(file)
            del self._variables[host]
            self._lives[host] = self._lives.get(host, 0) + 1

    def attempt(self, body):
        """Runs `body(rank)` in its host's directory. The ranks are killed once all return."""
        for host in set(self.hosts) - set(self._variables):
            self._variables[host] = kept_memory.create(self.hosts.count(host))[kept_memory.VARIABLE]
            self.disk(host).mkdir(exist_ok=True)

        def main(rank):
            as_torchrun()
            host = self.hosts[rank]
            name, launcher, *files = self._variables[host].split()
            # On GPUs, LOCAL_RANK names the card.
            own = files[3 * self.hosts[:rank].count(host) :][:3] * len(self.hosts)
            os.environ[kept_memory.VARIABLE] = " ".join([name, launcher, *own])
            os.chdir(self.disk(host))
            body(rank)

        on_ranks(len(self.hosts))(main)


def assert_same_files(first, second):
    torch.testing.assert_close(torch.load(first), torch.load(second), rtol=0, atol=0)
