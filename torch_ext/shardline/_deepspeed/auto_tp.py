"""`tensor_parallel.autotp_size` and `tp_model_init`, which apply transformers' own plan."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardline._config.config import Config
from shardline._deepspeed.parallelism import Parallelism
from shardline._job.agreement import agree
from shardline._job.default_group import default_timeout_s
from shardline._job.distributed import init_distributed
from shardline._job.gpu import choose_gpu
from shardline._job.rendezvous import Rendezvous
from shardline._params.parts import region_of
from shardline._params.tensors import is_distributed
from shardline._session.meshes import named_ranks
from shardline._session.tensor_plan import TensorPlan

# The new parameters by the `id` of those that they replace.
_Replaced = dict[int, nn.Parameter]


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None, **kwargs: Any
) -> nn.Module:
    """Splits a model of transformers in place, over each run of `tp_size` ranks, and returns it.

    Every rank calls it, before making the optimizer. A `tp_group` names the ranks instead. The
    weights take their dtype from the config of `initialize`, and not from `dtype`.
    """
    init_distributed(verbose=False)
    group = kwargs.pop("tp_group", None)
    if kwargs:
        raise TypeError(f"tp_model_init takes no argument {next(iter(kwargs))!r}")
    sizes = {"tensor_parallel": {"autotp_size": tp_size}}
    parallelism = Parallelism(sizes, None if group is None else _OneGroup(group))
    _split(model, parallelism, None, config or {"train_micro_batch_size_per_gpu": 1})
    return model


class _OneGroup:
    """An `mpu` that has only tensor ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.get_model_parallel_group = lambda: group


def split_as_asked(
    model: Any, parallelism: Parallelism, mesh: Any, optimizer: Any, params: Any
) -> Any:
    """Collective, if the config asks for tensor ranks. Returns what stands for `params` now.

    The `optimizer` gets the new parameters too.
    """
    if parallelism.tensor_size == 1 or not isinstance(model, nn.Module):
        return params
    kept = list(model.parameters())  # Their ids must stay theirs.
    params = params if params is None else _renewed(params, {})  # Generators see the old ones.
    replaced = _split(model, parallelism, mesh, parallelism.config)
    for group in getattr(optimizer, "param_groups", ()):
        group["params"][:] = _renewed(group["params"], replaced)
    state = getattr(optimizer, "state", {})
    for old in (param for param in kept if id(param) in replaced and param in state):
        new = replaced[id(old)]
        state[new] = {key: _like(new, value) for key, value in state.pop(old).items()}
    return params if params is None else _renewed(params, replaced)


def _split(model: Any, parallelism: Parallelism, given: Any, config: Any) -> _Replaced:
    """A model that is split already stays as it is."""
    is_split = any(is_distributed(p) or hasattr(p, "partition_dim") for p in model.parameters())
    if is_split or parallelism.tensor_size == 1:
        return {}
    ranks = named_ranks(given)
    try:
        mesh = parallelism.find_mesh(model, given)
        ranks = mesh.job_ranks
        options = Config(config, mesh.samples, is_job=True).options
        plan, gpu = TensorPlan(model, mesh.tensor_size), choose_gpu(model, options)
    except Exception as error:
        agree(Rendezvous.of_ranks(ranks, "autotp"), error, default_timeout_s())
        raise
    shapes = {f"parameter {n!r}": f"{list(p.shape)} {p.dtype}" for n, p in model.named_parameters()}
    agree(Rendezvous.of_ranks(ranks, "autotp"), mesh.facts() | shapes, options.timeout_s)
    return plan.apply(mesh.tensor_job_ranks, gpu.device if gpu else torch.device("cpu"))


def _renewed(items: Iterable[Any], replaced: _Replaced) -> list[Any]:
    """For parameters, pairs of a name and one, or groups of them."""

    def renew(item: Any) -> Any:
        if isinstance(item, dict) and "params" in item:
            own = item["params"]
            return item | {"params": _renewed([own] if torch.is_tensor(own) else own, replaced)}
        return tuple(map(renew, item)) if isinstance(item, tuple) else replaced.get(id(item), item)

    return list(map(renew, items))


def _like(param: Any, state: Any) -> Any:
    """Optimizer state of the whole parameter, split as that is now."""
    if not torch.is_tensor(state) or state.shape != param.shape:
        return state
    region = region_of(param)
    split = torch.empty_like(param, dtype=state.dtype, requires_grad=False)
    split._local_tensor.copy_(region.cut(state) if region else state)  # type: ignore[attr-defined]
    return split
