"""DeepSpeed's Muon, which orthogonalises the momentum of matrices and leaves the rest to AdamW."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._optim.optimizers import needs

__all__ = ["MuonWithAuxAdam"]

_MUON_DEFAULTS = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0, "ns_method": "gram"}
_ADAM_DEFAULTS = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}
# Each Newton-Schulz step maps a singular value s to s * (_A + _B * s**2 + _C * s**4).
_A, _B, _C = 3.4445, -4.7750, 2.0315
# The steps, in runs. The method "gram" forms the Gram matrix anew for each, or fp16 would drift.
_RUNS = (2, 3)


class MuonWithAuxAdam(Optimizer):
    """Each group says with `use_muon` which update it takes."""

    def __init__(self, param_groups: Any) -> None:
        super().__init__(param_groups, {})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "use_muon" not in param_group:
            raise ValueError("each of Muon's parameter groups must say `use_muon`: True or False")
        group: dict[str, Any] = _MUON_DEFAULTS if param_group["use_muon"] else _ADAM_DEFAULTS
        group = group | param_group
        if group["use_muon"] and group["ns_method"] not in ("gram", "standard"):
            raise ValueError(
                f"`ns_method` must be 'gram' or 'standard', not {group['ns_method']!r}"
            )
        super().add_param_group(group)
        if group["use_muon"] and any(param.dim() < 2 for param in group["params"]):
            del self.param_groups[-1]
            raise ValueError("a group with `use_muon` can hold only matrices and filters")

    def _shardline_is_elementwise(self, group: dict[str, Any]) -> bool:
        """AdamW's parameters, the embedding among them, stay on their shards."""
        return not group["use_muon"]

    @needs("tensors")
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                direction, lr = _muon if group["use_muon"] else _adam, float(group["lr"])
                for param in group["params"]:
                    if param.grad is not None:
                        change = direction(param.grad, self.state[param], group)
                        param.mul_(1 - lr * group["weight_decay"]).sub_(change, alpha=lr)
        return loss


def _adam(gradient: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    if not state:
        state.update(step=0, **{k: torch.zeros_like(gradient) for k in ("exp_avg", "exp_avg_sq")})
    state["step"] += 1
    beta1, beta2 = group["betas"]
    mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
    square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
    return torch.div(mean, square.sqrt_().add_(group["eps"]))


def _muon(gradient: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> torch.Tensor:
    if not state:
        state["momentum_buffer"] = torch.zeros_like(gradient)
    beta = group["momentum"]
    ahead = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - beta), beta)  # Nesterov's.
    matrices = ahead.flatten(1) if ahead.dim() == 4 else ahead  # A convolution's filters are rows.
    result = _orthogonalised(matrices, group["ns_method"] == "gram")
    result *= max(1, gradient.size(-2) / gradient.size(-1)) ** 0.5
    return result.to(gradient.dtype).reshape(gradient.shape)


def _orthogonalised(matrices: torch.Tensor, by_gram: bool) -> torch.Tensor:
    """Brings the singular values close to 1."""
    dtype = torch.float16 if by_gram else torch.bfloat16
    if by_gram and matrices.is_cpu:  # Most have no fast fp16.
        dtype = torch.float32
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x.to(torch.float32 if by_gram else dtype)  # Only once it is scaled does it fit into fp16.
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)).to(dtype)
    if by_gram and x.size(-2) < x.size(-1):
        for steps in _RUNS:
            x = _product_of_steps(x @ x.mT, steps) @ x
    else:
        for _ in range(sum(_RUNS)):
            x = _A * x + _higher_terms(x @ x.mT) @ x
    result: torch.Tensor = x.mT if tall else x
    return result


def _higher_terms(gram: torch.Tensor) -> torch.Tensor:
    return _B * gram + _C * gram @ gram


def _product_of_steps(gram: torch.Tensor, steps: int) -> torch.Tensor:
    """The square matrix by which these steps would multiply a matrix that has this Gram matrix."""
    terms = _higher_terms(gram)
    product = terms.clone()
    product.diagonal(dim1=-2, dim2=-1).add_(_A)
    for _ in range(steps - 1):
        for _side in range(2):
            gram = _A * gram + terms @ gram
        terms = _higher_terms(gram)
        product = _A * product + terms @ product
    return product


def from_config(model: nn.Module) -> Callable[..., MuonWithAuxAdam]:
    """What the config's type "Muon" builds. Its arguments are the config's `params`."""
    for_adam = {
        id(param)
        for name, param in model.named_parameters()
        if param.dim() < 2 or "embed" in name.lower() or "lm_head" in name.lower()
    }

    def Muon(
        params: list[Any],
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        ns_method: Literal["gram", "standard"] = "gram",
    ) -> MuonWithAuxAdam:
        kinds = (
            (True, "muon-params", muon_lr, {"momentum": momentum, "ns_method": ns_method}),
            (False, "adam-params", adam_lr, {"betas": betas, "eps": eps}),
        )
        groups = []
        for given in params if params and isinstance(params[0], dict) else [{"params": params}]:
            members = [given["params"]] if torch.is_tensor(given["params"]) else [*given["params"]]
            for use_muon, name, own_lr, settings in kinds:
                own = [
                    p for p in members if p.requires_grad and (id(p) not in for_adam) == use_muon
                ]
                rate = lr if own_lr is None else own_lr
                group: dict[str, Any] = {"name": name, "weight_decay": weight_decay, **settings}
                group |= ({} if rate is None else {"lr": rate}) | given
                groups += [group | {"params": own, "use_muon": use_muon}] if own else []
        return MuonWithAuxAdam(groups)

    return Muon
