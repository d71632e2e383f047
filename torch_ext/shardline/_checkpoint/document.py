"""Python values as JSON. Reading builds only types that are listed here or that torch trusts.

A value that JSON lacks is an object with the key "$", as docs/checkpoint-format.md specifies.
"""

import argparse
import base64
import collections
import ctypes
import io
import json
import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import torch

_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
_TORCH_DTYPES = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}


def bytes_of(tensor: torch.Tensor) -> bytes:
    plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return bytes((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


def dumps(value: Any) -> bytes:
    """A value that cannot be stored is a ValueError that says where it is."""
    try:
        return json.dumps(_encode(value, ""), allow_nan=False).encode()
    except RecursionError:
        raise ValueError("cannot save a value that contains itself") from None


def loads(text: bytes) -> Any:
    try:
        return json.loads(text, object_hook=_decode)
    except (KeyError, TypeError, RecursionError, RuntimeError, pickle.UnpicklingError) as error:
        raise ValueError(f"a stored value is malformed: {error!r}") from None


def _encode(value: Any, where: str) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list or _NAMES.get(kind) in _SEQUENCES:
        items = [_encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
        return items if kind is list else {"$": _NAMES[kind], "value": items}
    if kind in _NAMES:
        pairs = [
            (_encode(key, where), _encode(item, f"{where}[{key!r}]" if where else str(key)))
            for key, item in value.items()
        ]
        if kind is dict and all(type(key) is str and key != "$" for key in value):
            return dict(pairs)
        return {"$": _NAMES[kind], "value": pairs}
    if kind is argparse.Namespace:
        return {"$": "namespace", "value": _encode(vars(value), where)}
    if (leaf := _encode_leaf(value)) is not None:
        return leaf
    if isinstance(value, str):  # As torch.__version__ is.
        return str.__str__(value)
    if kind is collections.defaultdict or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return _encode(dict(value) if isinstance(value, dict) else tuple(value), where)
    if (archive := _archive(value)) is not None:
        return {"$": "torch", "value": base64.b64encode(archive).decode()}
    raise ValueError(
        f"cannot save {where}, which is a {kind.__module__}.{kind.__qualname__}: loading it would "
        "run code. Use numbers, strings, bytes, tensors, arrays, and lists and dicts of those, "
        "or trust its class with torch.serialization.add_safe_globals"
    )


def _archive(value: Any) -> bytes | None:
    """For what torch reads without running code, such as a sparse or a quantized tensor."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        _unarchive(file.getvalue())
    except Exception:  # Pickling calls the value's own methods.
        return None
    return file.getvalue()


def _unarchive(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _encode_leaf(value: Any) -> dict[str, Any] | None:
    def array(name: str, dtype: str, data: bytes) -> dict[str, Any]:
        text = base64.b64encode(data).decode()
        return {"$": name, "dtype": dtype, "shape": list(value.shape), "value": text}

    if type(value) is bytes:
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if type(value) is io.BytesIO:
        return {"$": "buffer", "value": base64.b64encode(value.getvalue()).decode()}
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not (value.is_quantized or value.is_meta)
        return array("tensor", str(value.dtype), bytes_of(value.clone())) if plain else None
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        name = "array" if isinstance(value, numpy.ndarray) else "scalar"
        return array(name, value.dtype.str, value.tobytes())
    texts = {"float": float, "dtype": torch.dtype, "device": torch.device, "path": PurePath}
    found = (name for name, kind in texts.items() if isinstance(value, kind))
    return next(({"$": name, "value": str(value)} for name in found), None)


def _tensor(entry: dict[str, Any]) -> torch.Tensor:
    data, dtype = bytearray(base64.b64decode(entry["value"])), _TORCH_DTYPES[entry["dtype"]]
    flat = (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )
    return flat.view(entry["shape"]).clone()


def _array(entry: dict[str, Any]) -> Any:
    import numpy

    flat = numpy.frombuffer(base64.b64decode(entry["value"]), numpy.dtype(str(entry["dtype"])))
    return flat.reshape(entry["shape"]).copy()


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "dtype": _TORCH_DTYPES.__getitem__,
    "device": torch.device,
    "path": Path,
    "buffer": lambda text: io.BytesIO(base64.b64decode(text)),
    "torch": lambda text: _unarchive(base64.b64decode(text)),
    "namespace": lambda fields: argparse.Namespace(**fields),
}


def _decode(entry: dict[str, Any]) -> Any:
    if "$" not in entry:
        return entry
    name, value = entry["$"], entry["value"]
    if name == "tensor":
        return _tensor(entry)
    if name in ("array", "scalar"):
        return _array(entry) if name == "array" else _array(entry)[()]
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(value))
    return (_SEQUENCES.get(name) or _LEAVES[name])(value)
