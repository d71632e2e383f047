"""What a session starts from, checked by one rank before anything changes."""

from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardline._job.gpu import choose_gpu
from shardline._job.rendezvous import Rendezvous
from shardline._optim import optimizers
from shardline._options import Options
from shardline._params.adoption import making_room
from shardline._params.inventory import survey
from shardline._params.scopes import release_scopes
from shardline._params.sharded_tensor import init_handle
from shardline._params.units import find_units, leaf_modules
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import ParamType


class Inputs:
    """Raises ValueError for a model or an optimizer that cannot train with `options`.

    An adapter starts a session in four steps:

    1. Each rank makes its `Inputs`, and checks whatever else its user has given.
    2. The ranks `agree` on `facts` and the adapter's own, or on an error of step 1. So bad or
       differing inputs raise on every rank, while the model is still unchanged.
    3. `start` creates the engine, which can now tell how much memory it is going to take.
    4. `Session` moves the model's weights into it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        options: Options,
        ranks: int,
        replaced: Collection[object] = (),
    ) -> None:
        """`replaced` are sessions with its weights, which the adapter closes before `start`."""
        self.model = model
        self.optimizer = optimizer
        self.options = options
        self.gpu = choose_gpu(model, options)
        release_scopes(model)
        self.inventory = survey(model, options, ranks, replaced)
        self.units = find_units(model, options.leaves)
        # What must be the same on all ranks.
        self.facts = {
            "the device": "a GPU" if self.gpu else "the CPU",
            **self.inventory.facts,
            **optimizers.describe(optimizer, model),
            **{
                f"the leaf module {name!r}": "marked"
                for name in leaf_modules(model, options.leaves)
            },
        }

    def param_specs(self) -> list[dict[str, Any]]:
        """Each is a ParamSpec of the engine's options.proto."""
        groups = self.optimizer.param_groups if self.optimizer else []
        optimized = {id(param) for group in groups for param in group["params"]}
        return [
            {
                "name": entry.name,
                "type": ParamType(entry.stored[0]),
                "numel": entry.stored[1],
                "trainable": entry.param.requires_grad and id(entry.param) in optimized,
                # TorchScript and cuDNN use their addresses.
                "whole": entry.scripted or (self.gpu is not None and entry.recurrent),
                "unit": self.units.of_params[id(entry.param)],
            }
            for entry in self.inventory.entries
        ]

    def start(self, rendezvous: Rendezvous) -> Runtime:
        """Collective over the ranks of `rendezvous`, which will share the model."""
        model = {"params": self.param_specs(), "moments": optimizers.count_moments(self.optimizer)}
        if self.gpu is None:
            return Runtime(rendezvous, self.options, None, model, 0)
        with making_room(self.model, self.inventory, self._weight_bytes(rendezvous.size), self.gpu):
            on_gpu = (p for p in self.model.parameters() if p.is_cuda and not init_handle(p))
            return Runtime(rendezvous, self.options, self.gpu, model, sum(p.nbytes for p in on_gpu))

    def _weight_bytes(self, ranks: int) -> int:
        """About what the engine's weights take of a rank's GPU."""
        stored = (entry.stored for entry in self.inventory.entries)
        whole = sum(dtype.itemsize * numel for dtype, numel in stored)
        return whole // ranks if self.options.stage == 3 and not self.options.auto_stage else whole
