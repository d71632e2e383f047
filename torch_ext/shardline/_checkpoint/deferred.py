"""Tensors that are computed only when they are used, and then forgotten.

A module's `state_dict` and `load_state_dict` handle all weights at once, and may transform each.
Run within a `Deferral`, their operators are only recorded, so that one weight at a time is whole.
Code that needs a value gets it at once, and a tensor that the module keeps becomes a plain one.
"""

import collections
import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardline._params.operators import leaves_of, map_arguments, written_leaves
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import swap_in

# A longer recipe, as an iteration makes, could cost more than it saves.
_MOST_STEPS = 32
# These pass the dispatcher by, or change a tensor's shape. `__set__` is the assignment of `.data`.
_NEED_MEMORY = frozenset(
    {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "apply_", "map_"}
    | {"__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__"}
    | {"t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_", "as_strided_"}
    | {"resize_", "resize_as_", "set_", "__set__"}
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    compute: Callable[[], torch.Tensor]  # Its result is the caller's own.
    like: torch.Tensor  # On the meta device.
    device: torch.device
    origins: frozenset[Hashable] = frozenset()  # The weights that it reads.
    steps: int = 1

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def run(self) -> torch.Tensor:
        """The value, laid out as `like`."""
        with _disable_current_modes(), torch.no_grad():
            value = self.compute().to(self.device)
            if value.stride() == self.like.stride():
                return value
            return torch.empty_like(self.like, device=self.device).copy_(value)


@dataclasses.dataclass
class _Cell:
    """What a deferred tensor shares with its views. A `value` replaces the recipe for good."""

    deferral: "Deferral"
    recipe: Recipe
    value: torch.Tensor | None = None


class Deferred(torch.Tensor):
    _cell: _Cell
    _view: Callable[[torch.Tensor], torch.Tensor]  # From the cell's tensor to this one.

    @staticmethod
    def __new__(
        cls: type["Deferred"], cell: _Cell, view: Callable[[torch.Tensor], torch.Tensor]
    ) -> "Deferred":
        with _disable_current_modes():
            like = view(cell.recipe.like)
        self = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=cell.recipe.device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)
        self._cell, self._view = cell, view
        cell.deferral.alive[id(self)] = self
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first = leaves_of(Deferred, args, kwargs or {})[0]
        return first._cell.deferral.dispatch(func, args, kwargs or {})

    def recipe(self) -> Recipe:
        """Of its present value. Later writes do not change it."""
        if self._cell.value is not None:
            return _constant(self._view(self._cell.value))
        whole, view = self._cell.recipe, self._view
        if view is _itself:
            return whole
        return dataclasses.replace(whole, compute=lambda: view(whole.run()), like=view(whole.like))

    def _computed(self) -> torch.Tensor:
        return self.recipe().run()

    def _value(self, keep: bool) -> torch.Tensor:
        cell = self._cell
        whole = cell.recipe.run() if cell.value is None else cell.value
        cell.value = whole if keep else cell.value
        with _disable_current_modes():
            return self._view(whole)

    def _materialize(self) -> torch.Tensor:
        """If a view or a graph refers to it, it stays a wrapper of the tensor that is returned."""
        value = self._value(keep=True)
        self._cell.deferral.alive.pop(id(self), None)
        if self.grad_fn is not None or self._use_count() > 1:  # type: ignore[attr-defined]
            return value
        with _disable_current_modes():
            swap_in(self, value)
        del self._cell, self._view
        return self


class Deferral:
    """`origin_of` names the weight that a tensor is a view of, if its readers may wait."""

    def __init__(self, origin_of: Callable[[torch.Tensor], Hashable | None] | None = None) -> None:
        self.alive: weakref.WeakValueDictionary[int, Deferred] = weakref.WeakValueDictionary()
        self._origin_of = origin_of
        self._open = False
        # By origin, the views that recipes will read, each in a list that a copy can replace it in.
        self._readers: dict[Hashable, list[list[torch.Tensor]]] = collections.defaultdict(list)

    def tensor(self, recipe: Recipe) -> Deferred:
        return Deferred(_Cell(self, recipe), _itself)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The caller must drop its deferred tensors within the block, or they are computed."""
        self._open = True
        try:
            with _Memory(self), _Recorder(self) if self._origin_of else contextlib.nullcontext():
                yield
        finally:
            self._open = False
        if self.alive:
            gc.collect()  # Computing may be collective, so the ranks must have the same left.
        for key in reversed(list(self.alive)):  # Views go before their bases.
            if (kept := self.alive.get(key)) is not None:
                kept._materialize()

    def recipe_of(self, tensor: torch.Tensor) -> Recipe | None:
        """For a tensor that is deferred, or a view of a weight."""
        if isinstance(tensor, Deferred):
            return tensor.recipe()
        if (origin := self._origin(tensor)) is None and not isinstance(tensor, ShardedTensor):
            return None
        place = [tensor.detach()]
        if origin is not None:
            self._readers[origin].append(place)
        like = torch.empty_like(_meta(tensor))

        def read() -> torch.Tensor:
            return place[0].clone()

        return Recipe(read, like, tensor.device, frozenset([origin]))

    def before_write(self, tensor: torch.Tensor) -> None:
        """Leaves the recipes that read a weight with its present values."""
        for place in self._readers.pop(self._origin(tensor), ()):
            with _disable_current_modes():
                place[0] = place[0].clone()

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        if composite and isinstance(first, Deferred):  # Only inference mode passes these on whole.
            return func.decompose(*args, **kwargs)
        if func.is_view and isinstance(first, Deferred):
            return _view_of(first, func, args[1:], kwargs)
        written = [t for t in written_leaves(func, args, kwargs) if isinstance(t, torch.Tensor)]
        if torch.Tag.inplace_view in func.tags and isinstance(first, Deferred):
            raise RuntimeError(f"{func} cannot reshape a weight of a state_dict in place")
        if not func.is_view and (result := self._defer(func, args, kwargs, written)) is not None:
            return result
        for tensor in written:
            if isinstance(tensor, Deferred):
                tensor._value(keep=True)
            else:
                self.before_write(tensor)
        plain_args, plain_kwargs = map_arguments(
            lambda tensor: tensor._value(keep=False), args, kwargs, Deferred
        )
        result = func(*plain_args, **plain_kwargs)
        return first if written and plain_args and result is plain_args[0] else result

    def _origin(self, tensor: torch.Tensor) -> Hashable | None:
        plain = self._origin_of is None or isinstance(tensor, Deferred)
        return None if plain else self._origin_of(tensor)  # type: ignore[misc]

    def _defer(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[torch.Tensor]
    ) -> torch.Tensor | None:
        tensors = leaves_of(torch.Tensor, args, kwargs)
        waiting = [t for t in tensors if _is_waiting(t) or self._origin(t) is not None]
        if not self._open or not waiting or torch.Tag.nondeterministic_seeded in func.tags:
            return None
        if written and not (len(written) == 1 and written[0] is args[0] and _is_waiting(args[0])):
            return None
        moved = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        try:
            meta_args, meta_kwargs = map_arguments(_meta, args, moved, torch.Tensor)
            like = func(*meta_args, **meta_kwargs)
        except Exception:  # The result's shape depends on values, or the real call will say why.
            return None
        if not isinstance(like, torch.Tensor) or like.layout != torch.strided:
            return None
        if like.dim() == 0 or like.is_complex():  # A conjugate is a view that has only a flag.
            return None
        recipes = {id(t): _constant(t) for t in tensors if not any(t is w for w in waiting)}
        recipes |= {id(t): recipe for t in waiting if (recipe := self.recipe_of(t))}
        steps = 1 + sum(recipes[id(t)].steps for t in tensors)
        device = torch.device(kwargs.get("device") or waiting[0].device)
        if steps > _MOST_STEPS or device.type == "meta":
            return None
        origins = frozenset().union(*(recipe.origins for recipe in recipes.values()))
        inputs = map_arguments(lambda tensor: recipes[id(tensor)], args, kwargs, torch.Tensor)

        def apply(*targets: torch.Tensor) -> torch.Tensor:
            values, options = map_arguments(
                Recipe.run, inputs[0][len(targets) :], inputs[1], Recipe
            )
            return func(*targets, *values, **options)  # type: ignore[no-any-return]

        if not written:
            return self.tensor(Recipe(apply, torch.empty_like(like), device, origins, steps))
        cell, view, before = args[0]._cell, args[0]._view, args[0]._cell.recipe

        def write() -> torch.Tensor:
            whole: torch.Tensor = before.run()
            apply(view(whole))
            return whole

        cell.recipe = dataclasses.replace(before, compute=write, origins=origins, steps=steps)
        return written[0]


class _Recorder(TorchDispatchMode):
    """Shows the deferral the operators on weights too."""

    def __init__(self, deferral: Deferral) -> None:
        super().__init__()
        self._deferral = deferral

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._deferral.dispatch(func, args, kwargs or {})


class _Memory(TorchFunctionMode):
    """Gives memory to the deferred arguments of calls that need it."""

    def __init__(self, deferral: Deferral) -> None:
        super().__init__()
        self._deferral = deferral

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NEED_MEMORY and (name != "__set__" or assigns_data(func)):
            self._deferral.before_write(args[0])
            args = tuple(a._materialize() if isinstance(a, Deferred) else a for a in args)
        return func(*args, **(kwargs or {}))


def assigns_data(func: Any) -> bool:
    """Whether a function that a mode has been given is the assignment of a tensor's `.data`."""
    return bool(func == torch.Tensor.data.__set__)  # type: ignore[attr-defined]


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _is_waiting(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and tensor._cell.value is None


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _constant(tensor: torch.Tensor) -> Recipe:
    with _disable_current_modes():
        copy = tensor.detach().clone()
        return Recipe(copy.clone, _meta(copy), copy.device)


def _view_of(base: Deferred, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cell, earlier = base._cell, base._view

    def apply(whole: torch.Tensor) -> Any:
        return func(earlier(whole), *args, **kwargs)

    # Autograd cannot make an inference tensor a view of an ordinary one.
    with torch.inference_mode(base.is_inference()):
        if isinstance(parts := apply(cell.recipe.like), torch.Tensor):
            return Deferred(cell, apply)
        views = [lambda whole, i=i: apply(whole)[i] for i in range(len(parts))]
        return [Deferred(cell, view) for view in views]
