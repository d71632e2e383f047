"""The state dict that `save_pretrained` gets."""

from typing import Any

from torch import nn

from shardline._checkpoint.model_state import ModelState
from shardline._session.session import Session
from shardline._util.fail_together import fail_together


def whole_state_dict(session: Session[Any]) -> dict[str, Any]:
    """Collective. Rank 0 gets it in host memory. Of a PEFT model it has only what PEFT may save."""
    with fail_together(session.runtime.native, "the check of parameters"):
        model, first = ModelState.of_source(session), session.runtime.rank == 0
    session.settle_weights()
    left_out = _frozen_base(session, model)
    state: dict[str, Any] = {}
    for name, handle in model.entries().handles.items():
        if name not in left_out:
            with handle.held() as whole:
                if first:
                    state[name] = whole.view(handle.shape).to("cpu", copy=True)
    for name, recipe in model.derived.items():
        if name not in left_out:
            value = recipe.run()
            if first:
                state[name] = value.cpu()
    state |= {name: state[to] for name, to in model.ties.items() if to in state}
    state |= model.buffers | model.others
    return {key: state[name] for name, key in model.keys.items() if first and name not in left_out}


def is_peft(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _frozen_base(session: Session[Any], state: ModelState) -> set[str]:
    model: Any = session.model
    if not is_peft(model):
        return set()
    # It saves embeddings that were resized.
    layers = (
        getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")
    )
    needed = {id(param) for layer in layers if layer is not None for param in layer.parameters()}
    handles = state.handles | {name: state.handles[first] for name, first in state.ties.items()}
    needed |= {id(h.param) for n, h in handles.items() if {*model.peft_config} & {*n.split(".")}}
    kept = {name for name, handle in handles.items() if id(handle.param) in needed}
    kept |= {name for name in state.keys if {*model.peft_config} & {*name.split(".")}}
    return state.frozen(session.trained) - kept
