"""The steps in which every adapter starts a session."""

import contextlib
from collections.abc import Callable, Collection, Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardline._checkpoint.snapshots import check_snapshots
from shardline._job import elastic
from shardline._job.agreement import agree
from shardline._job.default_group import default_timeout_s
from shardline._job.mesh import Mesh
from shardline._job.rendezvous import Rendezvous
from shardline._options import Options
from shardline._replicas.checks import check_replica
from shardline._runtime.runtime import Runtime
from shardline._session.inputs import Inputs
from shardline._session.meshes import find_mesh, named_ranks


class Start:
    """What an adapter fills in within `starting`."""

    inputs: Inputs

    def __init__(self, mesh: Mesh, rendezvous: Rendezvous) -> None:
        self.mesh = mesh
        # The adapter's own, which must be the same on all ranks.
        self.facts: dict[str, str] = {}
        # The adapter replaces it as soon as it has read its settings.
        self.timeout_s = default_timeout_s()
        self.rendezvous = rendezvous

    def take(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        options: Options,
        replaced: Collection[object] = (),
    ) -> None:
        """Makes the `inputs`."""
        check_replica(model, optimizer, options)
        elastic.check_adapter()
        check_snapshots(options, optimizer, self.mesh)
        self.inputs = Inputs(model, optimizer, options, self.mesh, replaced)

    def create_runtime(self) -> Runtime:
        """Collective, after the block."""
        return self.inputs.start(self.rendezvous)


@contextlib.contextmanager
def starting(
    call: str, model: object, given: object, find: Callable[..., Mesh] = find_mesh
) -> Iterator[Start]:
    """Collective over the ranks of the mesh that `find` makes of `model` and the `given` one.

    1. In the block each rank checks what its user has given, and ends with `Start.take`.
    2. At its end the ranks agree on their facts, or on an error of the block. So bad or differing
       inputs raise on every rank, while the model is still unchanged.
    3. `Start.create_runtime` creates the engine, which can now tell how much memory it will take.
    4. `Session` moves the model's weights into it.
    """
    try:
        mesh = find(model, given)
    except Exception as error:
        agree(Rendezvous.of_ranks(named_ranks(given), call), error, default_timeout_s())
        raise
    rendezvous = Rendezvous.of_ranks(mesh.job_ranks, call)
    start = Start(mesh, rendezvous)
    try:
        yield start
        _check_device(given, start.inputs)
    except Exception as error:
        agree(rendezvous, error, start.timeout_s)
        raise
    facts = start.mesh.facts() | start.facts | start.inputs.facts
    agree(rendezvous, facts, start.timeout_s, start.inputs.scoped_facts)


def _check_device(given: object, inputs: Inputs) -> None:
    device = inputs.gpu.device.type if inputs.gpu else "cpu"
    if isinstance(given, DeviceMesh) and given.device_type != device:
        raise ValueError(
            f"the mesh is for {given.device_type!r}, but the model would train on {device!r}. "
            "DS_ACCELERATOR chooses between the two"
        )
