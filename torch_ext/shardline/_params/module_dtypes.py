"""Which of a model's tensors a 16-bit precision casts."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm

_CASTABLE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def packed_params(model: nn.Module) -> set[int]:
    """The ids of the frozen parameters whose elements may be bytes of a code, and no numbers."""
    return {id(p) for m in model.modules() for p in m.parameters(False) if _is_packed(m, p)}


def uncast_params(model: nn.Module) -> set[int]:
    """The ids of the parameters that keep their dtype."""
    kept: set[int] = set()
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        # Buffers keep their dtype, and torch wants batch norm's weights to match its statistics.
        if _has_statistics(module):
            kept.update(map(id, own.values()))
        quantized = [p for p in own.values() if p.dtype not in _CASTABLE or _is_packed(module, p)]
        kept.update(map(id, quantized))
        if quantized:  # Their scales are a part of their values.
            kept.update(id(p) for name, p in own.items() if "scale" in name and not p.requires_grad)
    return kept


def cast_companions(model: nn.Module) -> None:
    """Gives the buffers that torch multiplies with a weight that weight's dtype."""
    for buffer, weight in _companions(model):
        if buffer.is_floating_point() and buffer.dtype != weight.dtype:
            buffer.data = buffer.data.to(weight.dtype)


def _companions(model: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight = getattr(module, f"{hook.name}_orig")
                yield from ((getattr(module, f"{hook.name}_{end}"), weight) for end in "uv")
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            stock = [m for m in module if type(m).__module__ == nn.utils.parametrizations.__name__]
            for weight in list(module.parameters(recurse=False))[:1]:
                yield from ((buffer, weight) for step in stock for buffer in step.buffers())


def _has_statistics(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # Its class is lost.
        return {"running_mean", "running_var"} <= dict(module.named_buffers(recurse=False)).keys()
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.running_mean is not None


def _is_packed(module: nn.Module, param: torch.Tensor) -> bool:
    """A layer of torch's computes with its weights as they are, whatever their class."""
    if param.requires_grad or isinstance(module, torch.jit.ScriptModule):
        return False
    packages = {kind.__module__.partition(".")[0] for kind in type(param).__mro__}
    subclass = not packages <= {"torch", "shardline", "builtins"}
    forward = type(module).forward
    origin = getattr(forward, "__module__", None) or ""
    stock = forward is not nn.Module.forward and origin.startswith("torch.nn.")
    return hasattr(param, "quant_state") or (subclass and not stock)


def cast_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Batch norm's statistics keep the dtype of its parameters, as its kernels demand."""
    for module in model.modules():
        if not isinstance(module, nn.modules.batchnorm._NormBase):
            for buffer in module.buffers(recurse=False):
                if buffer.is_floating_point():
                    buffer.data = buffer.data.to(dtype)
