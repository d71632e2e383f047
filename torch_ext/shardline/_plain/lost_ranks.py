"""Names the rank whose exit has made one of torch's sends or receives fail."""

import contextlib
import time
from collections.abc import Iterator

import torch.distributed as dist

from shardline._job.health.failure import Failure, Kind, RankState
from shardline._job.rendezvous import pauses
from shardline._runtime.runtime import Runtime

# A process's sockets close a little before its exit shows.
_PATIENCE_S = 0.3


@contextlib.contextmanager
def naming_lost_ranks(runtime: Runtime, operation: str) -> Iterator[None]:
    """Gloo's error has only an address. Any other error passes as it is."""
    try:
        yield
    except dist.DistBackendError:
        raise
    except RuntimeError as error:
        mesh, deadline = runtime.mesh, time.monotonic() + _PATIENCE_S
        for now in pauses():
            if gone := runtime.connection.departed(range(mesh.size)):
                ranks = [RankState(mesh.job_ranks[rank]) for rank in gone]
                failure = Failure(Kind.EXIT, ranks, RankState(mesh.job_rank, operation))
                raise dist.DistBackendError(failure.describe()) from error
            if now >= deadline:
                raise
