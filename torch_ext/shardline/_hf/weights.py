"""The state dict that `save_pretrained` gets."""

from typing import Any

from torch import nn

from shardline._session.session import Session
from shardline._util.fail_together import fail_together


def whole_state_dict(session: Session[Any]) -> dict[str, Any]:
    """Collective. Rank 0 gets it in host memory. Of a PEFT model it has only what PEFT may save."""
    model, first = session.model, session.runtime.rank == 0
    with fail_together(session.runtime.native, "the check of parameters"):
        session.write_guard.check()
    session.settle_weights()
    entries = model.state_dict(keep_vars=True)
    left_out = _frozen_base(model, entries)
    copies: dict[int, Any] = {}
    for handle in session.handles:
        if id(handle.param) not in left_out:
            with handle.held() as whole:
                if first:
                    copies[id(handle.param)] = whole.view(handle.shape).to("cpu", copy=True)
    kept = {name: value for name, value in entries.items() if first and id(value) not in left_out}
    return {name: copies.get(id(value), value) for name, value in kept.items()}


def is_peft(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _frozen_base(model: Any, entries: dict[str, Any]) -> set[int]:
    if not is_peft(model):
        return set()
    # It saves embeddings that were resized.
    layers = (
        getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")
    )
    needed = {id(param) for layer in layers if layer is not None for param in layer.parameters()}
    needed |= {id(v) for name, v in entries.items() if {*model.peft_config} & {*name.split(".")}}
    return {id(param) for param in model.parameters() if not param.requires_grad} - needed
