"""DeepSpeed's leaf modules, each of which becomes one unit. Mark them before `initialize`."""

from collections.abc import Callable, Sequence

from torch import nn

from shardline._params.units import LEAF, LEAF_PARENT, names_class


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(LEAF))


def z3_leaf_parameter(model: nn.Parameter) -> bool:
    """Whether `initialize` has found the parameter inside a leaf module."""
    return bool(vars(model).get(LEAF_PARENT))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)[LEAF] = flag


def _set_by_class(
    model: nn.Module, classes: Sequence[type | str], flag: bool, raise_if_not_found: bool
) -> list[nn.Module]:
    if isinstance(classes, str) or not all(isinstance(kind, type | str) for kind in classes):
        raise ValueError(f"`leaf_module_classes` must list classes or their names, not {classes!r}")
    kinds = tuple(kind for kind in classes if isinstance(kind, type))
    found = [m for m in model.modules() if isinstance(m, kinds) or names_class(classes, type(m))]
    if not found and raise_if_not_found:
        raise ValueError(f"the model has no module of {list(classes)}")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules of those classes."""
    return _set_by_class(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules of those classes."""
    return _set_by_class(model, leaf_module_classes, False, raise_if_not_found)


def _set_by_text(
    model: nn.Module,
    texts: Sequence[str],
    fits: Callable[[str, str], bool],
    flag: bool,
    raise_if_not_found: bool,
) -> tuple[list[nn.Module], list[str]]:
    named = list(model.named_modules())
    found = {id(m): m for text in texts for name, m in named if fits(name, text)}
    missing = [text for text in texts if not any(fits(name, text) for name, _ in named)]
    if missing and raise_if_not_found:
        raise ValueError(f"the model has no module for {missing}")
    for module in found.values():
        set_z3_leaf_module(module, flag)
    return list(found.values()), missing


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Takes names as `named_modules` gives them. Returns the modules, and the names with none."""
    return _set_by_text(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """The same for the ends of names."""
    return _set_by_text(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)
