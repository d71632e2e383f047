"""Lets `save_pretrained` of transformers and of PEFT take a sharded model.

transformers' own makes every weight of a file whole at once, and a file takes up to 50 GB. Here it
writes all but the weights. They get the names and the layout that it would have given them, and
one is whole at a time. PEFT's gathers only the adapter. If the ranks have different parts of the
model, they first put it together in a temporary file.
"""

import collections
import contextlib
import functools
import importlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.mapped_state import is_split, mapped_state_dict
from shardline._checkpoint.model_state import identity, plain_name
from shardline._checkpoint.open_checkpoint import CHUNK_ELEMENTS, Array, is_array
from shardline._checkpoint.weights_file import Add, Contents, replacing, weights_file
from shardline._job.mesh import Mesh
from shardline._params.handle import find_handle
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import memory_of
from shardline._util.fail_together import fail_together
from shardline._util.freed_memory import Trimmer
from shardline._util.profiling import in_range

_Tensors = dict[str, torch.Tensor]
_Convert = Callable[[_Tensors], _Tensors]

_LAYER = re.compile(r"(.*?\.\d+\.)?")


def take_over_saving() -> None:
    """For those of the two libraries that are loaded. A model of no session is saved as before."""
    kinds = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}
    for home, name in kinds.items():
        kind = getattr(sys.modules.get(home), name, None)
        if kind is not None and not hasattr(kind.save_pretrained, "reads_shards"):
            kind.save_pretrained = _taken_over(kind.save_pretrained, name == "PreTrainedModel")


def _taken_over(stock: Callable[..., Any], streams: bool) -> Callable[..., Any]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        handle = next(filter(None, (find_handle(id(param)) for param in model.parameters())), None)
        session: Any = handle and handle.owner()
        if session is None:
            return stock(model, *args, **kwargs)
        call = signature.bind(model, *args, **kwargs)
        given = call.arguments | kwargs
        if is_split(session) and not given.get("distributed_checkpoint"):
            return _save_split(stock, model, call, session, streams)
        # Where rank 0 brings gathered weights, the other ranks pass None or do not come.
        state = given.get("state_dict") or {}
        gathers = "state_dict" not in given or _has_shards(state)
        alone = session.scopes.is_served or not session.scopes.is_idle
        together = gathers and not alone and not session.scopes.needs_no_gather(model)
        serving = _serving(session) if together else contextlib.nullcontext()
        with serving, _with_a_writer(model, session.runtime.mesh):
            call.apply_defaults()
            if streams and _is_usual(model, call.arguments):
                return _stream(stock, model, call, session)
            return stock(model, *args, **kwargs)

    save_pretrained.reads_shards = True  # type: ignore[attr-defined]
    return save_pretrained


def _with_a_writer(model: Any, mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """transformers lets only the job's rank 0 write. A mesh without it has its first rank do so."""
    if 0 in mesh.job_ranks or not hasattr(type(model), "should_save_on_this_rank"):
        return contextlib.nullcontext()
    return mock.patch.object(model, "should_save_on_this_rank", lambda main: main and not mesh.rank)


def _save_split(
    stock: Callable[..., Any], model: Any, call: inspect.BoundArguments, session: Any, streams: bool
) -> Any:
    """Collective, unless the caller has the whole `state_dict` already, or has none to give."""
    is_given = "state_dict" in call.arguments | call.kwargs
    call.apply_defaults()
    keywords = call.arguments if streams else call.arguments["kwargs"]
    state, ranks = keywords.get("state_dict"), AllRanks(session.runtime, "save_pretrained")
    memories = {memory_of(handle.param) for handle in session.handles}
    tensors = filter(torch.is_tensor, (state or {}).values())
    gathers = not is_given or any(memory_of(tensor) in memories for tensor in tensors)
    if gathers:
        only_adapters = not streams and call.arguments.get("save_embedding_layers") is not True
        state = mapped_state_dict(session, only_adapters, model, state)
        call.arguments["is_main_process"] = True
    elif state is None and ranks.is_first:
        raise ValueError(
            "the ranks have different parts of this model, so call `save_pretrained` on every rank "
            "without `state_dict`, or give it the whole one"
        )
    # transformers would gather its own tensor-parallel weights, and wait for the other ranks.
    alone: dict[str, Any] = {
        "should_save_on_this_rank": lambda main: main and ranks.is_first,
        "gather_sharded_state_dict_for_save": lambda _, state, *args, **kwargs: state,
        "barrier_after_gathered_checkpoint_save": lambda *args: None,
    }
    with ranks.together() if gathers else contextlib.nullcontext():
        if not state:
            return None
        keywords["state_dict"] = state
        with mock.patch.dict(vars(model), alone):
            if streams and _is_usual(model, call.arguments):
                return _stream(stock, model, call, session)
            return stock(*call.args, **call.kwargs)


@contextlib.contextmanager
def _serving(session: Any) -> Iterator[None]:
    """Collective."""
    try:
        session.settle_weights()
        session.runtime.native.agree(None, False, "the start of save_pretrained")
    except RuntimeError as error:
        error.add_note(
            "Call `save_pretrained` on every rank. Rank 0 writes the files. Or, if the whole model "
            "fits in memory, enter zero.GatheredParameters on all ranks and then save on one."
        )
        raise
    with fail_together(session.runtime.native, "save_pretrained"), session.serving():
        yield


def _stream(
    stock: Callable[..., Any], model: Any, call: inspect.BoundArguments, session: Any
) -> Any:
    given, state = call.arguments, call.arguments["state_dict"]
    if writes := getattr(model, "should_save_on_this_rank", bool)(given["is_main_process"]):
        state = model.state_dict() if state is None else state
        may_gather = session.scopes.is_served or session.scopes.needs_no_gather(model)
        if not _are_arrays(state) or (_has_shards(state) and not may_gather):
            return stock(*call.args, **call.kwargs)
    given["state_dict"] = {}
    bars = importlib.import_module("transformers.utils.logging")
    with mock.patch.object(bars, "tqdm", bars.EmptyTqdm):  # Its bar would count no files.
        result = stock(*call.args, **call.kwargs)
    if writes:
        _save_weights(model, state, given)
    return result


@contextlib.contextmanager
def streaming_files() -> Iterator[None]:
    """Has safetensors' `save_file` stream too, which the Trainer calls for any other model."""
    files = importlib.import_module("safetensors.torch")
    stock = files.save_file

    def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        if metadata != {"format": "pt"} or not _are_arrays(tensors):
            stock(tensors, filename, metadata=metadata)
            return
        with weights_file(Path(filename), _contents(tensors)) as add:
            _write(add, tensors)

    with mock.patch.object(files, "save_file", save_file):
        yield


def _is_usual(model: Any, given: Mapping[str, Any]) -> bool:
    """A quantizer and an adapter choose the entries themselves."""
    return (
        not any(getattr(model, name, None) for name in ("hf_quantizer", "_hf_peft_config_loaded"))
        and not any(given.get(name) for name in ("push_to_hub", "distributed_checkpoint"))
        and given.get("safe_serialization", True)
    )


def _are_arrays(state: Mapping[str, Any]) -> bool:
    return bool(state) and all(map(is_array, state.values()))


def _has_shards(state: Mapping[str, Any]) -> bool:
    return any(isinstance(value, ShardedTensor) for value in state.values())


@in_range("save_weights")
def _save_weights(model: Any, given_state: _Tensors, given: Mapping[str, Any]) -> None:
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    state = {plain_name(key): value for key, value in given_state.items()}
    state = _untied(model, {name: value for name, value in state.items() if name not in ignored})
    home = sys.modules.get("transformers.core_model_loading")
    revert = getattr(home, "revert_weight_conversion", None)
    converts = revert is not None and given.get("save_original_format")
    convert: _Convert = functools.partial(revert, model) if revert and converts else dict
    stored, renamed, layers = _plan(state, convert)

    directory, variant = Path(given["save_directory"]), given.get("variant")
    stem = f"model.{variant}" if variant else "model"
    split = importlib.import_module("huggingface_hub").split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=given["max_shard_size"] or sys.maxsize,
    )
    with contextlib.ExitStack() as stack:
        adders = {
            file: stack.enter_context(
                weights_file(directory / file, _contents({name: stored[name] for name in names}))
            )
            for file, names in split.filename_to_tensors.items()
        }

        def add(name: str, chunks: Any) -> None:
            adders[split.tensor_to_filename[name]](name, chunks)

        _write(add, renamed)
        for layer in layers:
            _write(add, convert({name: _whole(value) for name, value in layer.items()}))

    index = directory / ".".join(filter(None, ("model.safetensors.index", variant, "json")))
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        text = json.dumps({"metadata": metadata, "weight_map": split.tensor_to_filename}, indent=2)
        with replacing(index) as file:
            file.write(text.encode() + b"\n")
    # What an earlier save has left, `from_pretrained` might take instead.
    (directory / f"{stem}.safetensors" if split.is_sharded else index).unlink(missing_ok=True)


def _untied(model: Any, state: _Tensors) -> _Tensors:
    """Without the further names of a weight that `from_pretrained` ties again."""
    patterns = [
        f"{prefix}.{pattern}" if prefix else pattern
        for prefix, module in model.named_modules()
        for pattern in getattr(module, "_tied_weights_keys", None) or ()
    ]
    twins = collections.defaultdict(list)
    for name, value in state.items():
        twins[identity(value)].append(name)
    left_out: set[str] = set()
    for names in (names for names in twins.values() if len(names) > 1):
        tied = [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
        left_out.update(tied[len(tied) == len(names) :])
    return {name: value for name, value in state.items() if name not in left_out}


def _plan(state: _Tensors, convert: _Convert) -> tuple[_Tensors, _Tensors, list[_Tensors]]:
    """The files' entries on the meta device, the weights that go in unchanged, and the others.

    The others, such as fused experts, are converted to the layout of the model's original files one
    layer at a time. Where that cannot be done the model's own layout is stored, which loads too.
    """
    like = {n: torch.empty(v.shape, dtype=v.dtype, device="meta") for n, v in state.items()}
    names = {id(value): name for name, value in like.items()}
    with contextlib.suppress(Exception):  # A conversion may need values, or several layers.
        stored = convert(dict(like))
        same = {key: names[id(value)] for key, value in stored.items() if id(value) in names}
        layers: dict[str, _Tensors] = collections.defaultdict(dict)
        for name in sorted(state.keys() - same.values()):
            layers[next(_LAYER.finditer(name))[0]][name] = state[name]
        shapes = {key: stored[key].shape for key in same}
        for layer in layers.values():
            shapes |= {k: v.shape for k, v in convert({n: like[n] for n in layer}).items()}
        if shapes == {key: value.shape for key, value in stored.items()}:
            return stored, {key: state[name] for key, name in same.items()}, [*layers.values()]
    return like, state, []


def _contents(tensors: _Tensors) -> Contents:
    arrays = {name: Array(value.dtype, list(value.shape)) for name, value in tensors.items()}
    return Contents([*arrays], arrays, {}, {}, {})


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=isinstance(tensor, ShardedTensor))


def _write(add: Add, tensors: _Tensors) -> None:
    trimmer = Trimmer()
    for name, value in tensors.items():
        trimmer.note(value.nbytes)
        add(name, _whole(value).reshape(-1).split(CHUNK_ELEMENTS))
