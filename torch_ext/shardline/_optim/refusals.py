"""Finds out, before training starts, whether an optimizer needs what the engine cannot give it.

It reads the optimizer's code, since a trial step would have the optimizer's side effects.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer, SparseAdam

from shardline._optim.step_call import has_wrapper

_DIFFERENTIATING = ("autograd.grad", "autograd.backward", ".backward")
# An all-reduce of statistics leaves the ranks alike. These give each its own share of the state.
_DIVIDING = ("all_gather", "all_gather_into_tensor", "broadcast", "reduce_scatter_tensor")


def reason_to_refuse(optimizer: Optimizer) -> str | None:
    """Completes the sentence "the optimizer ..."."""
    step = inspect.unwrap(type(optimizer).step)
    if isinstance(optimizer, SparseAdam):
        return "needs sparse gradients"
    if step.__module__.startswith("torch.optim.") and step.__qualname__.startswith("LBFGS"):
        return "evaluates the model itself"
    if step.__module__.startswith("torch.optim.") and step is not inspect.unwrap(Optimizer.step):
        return None
    body = _body(step)
    if any(isinstance(statement, ast.Raise) for statement in body):
        return "has no `step`, and updates the weights in some other way"
    demands = _has_required_argument(step) or any(map(_demands_closure, body))
    if demands and not has_wrapper(optimizer):  # A wrapper may supply it.
        return "needs a closure, to evaluate the model itself"
    for call in _calls_from(optimizer, "step", set()):
        if call.endswith(_DIFFERENTIATING):
            return f"computes further gradients in its step, with {call}"
        if call.rpartition(".")[2] in _DIVIDING:
            return f"divides its work among the ranks by itself, with {call}"
    return None


def _body(function: Any) -> list[ast.stmt]:
    """It is empty if the source is not at hand."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    return definition.body if isinstance(definition, ast.FunctionDef) else []


def _has_required_argument(step: Any) -> bool:
    try:
        inspect.signature(step).bind(None)
    except TypeError:
        return True
    return False


def _demands_closure(statement: ast.stmt) -> bool:
    """Whether one of the step's outermost statements fails without a closure."""
    if isinstance(statement, ast.If):
        absent = ast.unparse(statement.test) in ("closure is None", "not closure")
        return absent and isinstance(statement.body[-1], ast.Raise)
    if isinstance(statement, ast.Assert):
        return ast.unparse(statement.test) in ("closure is not None", "closure")
    if isinstance(statement, ast.With):
        return any(map(_demands_closure, statement.body))
    value = statement.value if isinstance(statement, ast.Assign | ast.Expr) else None
    text = "" if value is None else ast.unparse(value)
    return text == "closure()" or "closure or self." in text  # The latter has one in store.


def _calls_from(optimizer: Optimizer, name: str, seen: set[str]) -> Iterator[str]:
    """What a method may call, itself or through the optimizer's other methods."""
    seen.add(name)
    for base in type(optimizer).__mro__:
        if name not in vars(base) or base.__module__.startswith("torch.optim."):
            continue
        waiting: list[ast.AST] = [*_body(inspect.unwrap(vars(base)[name]))]
        while waiting:
            node = waiting.pop()
            is_off = isinstance(node, ast.If) and _is_turned_off(optimizer, node.test)
            waiting += node.orelse if is_off else ast.iter_child_nodes(node)  # type: ignore[attr-defined]
            if isinstance(node, ast.Call):
                yield (call := ast.unparse(node.func))
                if call.startswith("self.") and call.removeprefix("self.") not in seen:
                    yield from _calls_from(optimizer, call.removeprefix("self."), seen)


def _is_turned_off(optimizer: Optimizer, test: ast.expr) -> bool:
    """Whether a condition requires an option, in an attribute or in the groups, that is False."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(_is_turned_off(optimizer, value) for value in test.values)
    if isinstance(test, ast.Attribute) and ast.unparse(test.value) == "self":
        return vars(optimizer).get(test.attr) is False
    if isinstance(test, ast.Subscript) and isinstance(key := test.slice, ast.Constant):
        return all(group.get(str(key.value)) is False for group in optimizer.param_groups)
    return False
