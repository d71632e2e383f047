"""Tensor methods, `out=` forms and the ways around the dispatcher, on a sharded weight.

Each gives PyTorch's result, writes and aliases, or an error that names the weight. A crash ends the
rank, which fails the test too.
"""

import functools
import io
import random
import warnings

import pytest
import torch
from parity import Pair, regression
from ranks import EVERY_SETUP, on_ranks, setups
from torch import nn
from torch.utils.dlpack import to_dlpack

import shardline

SIDE = 6
SHARE = 1 if EVERY_SETUP else 0.25
# Their results are no function of the values, or they change the tensor's type or its place.
NOT_ABOUT_VALUES = {
    *("new", "new_empty", "new_empty_strided", "data_ptr", "const_data_ptr", "is_set_to"),
    *("untyped_storage", "storage_type", "as_subclass", "cuda", "pin_memory"),
}
# They change the shape or the storage, or hand out the memory.
MAY_REFUSE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "unsqueeze_", "as_strided_", "set_"),
    *("resize_", "resize_as_", "share_memory_", "numpy", "storage"),
}


def argument_lists(other):
    index = torch.tensor([4, 1])
    pairs = torch.arange(SIDE).expand(2, SIDE)
    yield from ((), (1,), (0.5,), (0, 1), (other,), (other, other), ((2, -1),), (0, 1, 2))
    yield from ((other, 0.5), (torch.eye(SIDE) > 0, 2.0), (0, index, 2.0), (0, index, other[:2]))
    yield from ((0, pairs, other), ((index,), other[:2]), (index,), (abs,), (other, max))


def tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def effects(call, first, arguments, weights):
    """The results, and the weights both after the call and after a write to the results."""
    torch.default_generator.manual_seed(0)
    results = tensors_in(call(first, *arguments))
    seen = [tensor.clone().to_dense() for tensor in (*results, *weights)]
    for result in results:
        if result.layout == torch.strided and result.is_floating_point() and all(result.stride()):
            result.add_(1)
    return seen + [weight.clone() for weight in weights]


def into(function, out, *arguments):
    if function(*arguments).shape != out.shape:
        raise ValueError("these arguments would resize `out`")
    return function(*arguments, out=out)


def calls(chance):
    """Every in-place method, and a seeded share of the others and of their `out=` forms."""
    for name in sorted(set(dir(torch.Tensor)) - NOT_ABOUT_VALUES):
        method, function = getattr(torch.Tensor, name), getattr(torch, name, None)
        if callable(method) and name[0] != "_" and (name[-1] == "_" or chance.random() < SHARE):
            yield name, lambda first, *rest, name=name: getattr(first, name)(*rest)
            if callable(function) and name[-1] != "_":
                yield f"{name} with out", functools.partial(into, function)

    def normalise(function, training):
        batch = torch.arange(12.0 * SIDE).view(4, SIDE, 3)
        return lambda first: function(batch, first[0], first[1], None, None, training)

    for training in (True, False):
        yield "batch_norm", normalise(nn.functional.batch_norm, training)
        yield "instance_norm", normalise(nn.functional.instance_norm, training)
    yield "dropout", lambda first: torch.dropout(first, 0.5, False)
    yield "atleast_3d", torch.atleast_3d
    yield "conj", lambda first: torch.view_as_complex(first.view(-1, 2)).conj().imag
    yield (
        "sparse",
        lambda first: torch.sparse_coo_tensor([range(SIDE)], first, check_invariants=True),
    )


@setups(stages=[3], ranks=[1], paths=["copying"], tiers=False, gpu=False)
def test_methods_give_pytorchs_result_or_name_the_weight(setup):
    @on_ranks(setup.ranks, stress=False)
    def _(rank):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        model = nn.ParameterDict({name: torch.rand(SIDE, SIDE) for name in ("first", "second")})
        start = [param.detach().clone() for param in model.values()]
        shardline.initialize(model=model, config=setup.config())
        chance, compared, refused = random.Random(0), 0, set()
        plain, ours = [value.clone() for value in start], list(model.values())
        # The lists have the same form for both, and hold views of the second weight.
        lists = list(zip(*(argument_lists(w[1].data) for w in (plain, ours)), strict=True))

        def attempt(call, arguments, weights):
            torch._foreach_copy_(weights, start)
            return effects(call, weights[0].data, arguments, weights)

        for name, call in calls(chance):
            # Only inference mode brings composite operators to the weight whole.
            mode = chance.choice([torch.no_grad, torch.inference_mode])
            for for_plain, for_ours in chance.sample(lists, len(lists)):
                with mode():
                    try:
                        expected = attempt(call, for_plain, plain)
                    except Exception:
                        continue
                    try:
                        found = attempt(call, for_ours, ours)
                    except RuntimeError as error:
                        refused.add((name, str(error).split(",")[0]))
                    else:
                        message = f"{name} under {mode.__name__}: {{}}".format
                        torch.testing.assert_close(found, expected, equal_nan=True, msg=message)
                        compared += 1
                break
        assert compared > 200
        assert refused <= {(name, "'first' is sharded") for name in MAY_REFUSE}

        # A result of another shape cannot go into a weight.
        for size in (2, 100):
            with pytest.raises(RuntimeError, match=r"'first' is sharded, and the result of"):
                torch.ones(size, out=ours[0].data)


@setups(stages=[3], ranks=[2], paths=["copying"], tiers=False)
def test_no_way_to_the_memory_crashes(setup):
    @on_ranks(setup.ranks)
    def _(rank):
        pair = Pair(setup.config())
        pair.engine.backward(regression(pair.engine, 0))
        weight, plain = pair.model[2].weight, torch.zeros(29, 37)
        for tensor in (weight.data, weight.grad):
            storage = tensor.untyped_storage()
            for action in (
                lambda t=tensor: setattr(plain, "data", t),
                lambda t=tensor: plain.set_(t),
                lambda t=tensor: torch.from_dlpack(t),
                lambda s=storage: torch.save(s, io.BytesIO()),
                *(storage.clone, storage.float, storage.share_memory_, storage.data_ptr),
            ):
                with pytest.raises(RuntimeError, match=r"'2\.weight' is sharded"):
                    action()
            for action in (lambda t=tensor: to_dlpack(t), lambda s=storage: plain.set_(s)):
                with pytest.raises(RuntimeError):
                    action()
            assert not hasattr(tensor, "__cuda_array_interface__")
        assert plain.count_nonzero() == 0
        # Operators that keep their input must not keep the memory of its gather.
        kept = [torch.sparse_coo_tensor([range(29)], weight.data, check_invariants=True)]
        with torch.inference_mode():
            kept.append(torch.dropout(weight, 0.5, False))
        regression(pair.engine, 0)
        assert all(torch.equal(tensor.to_dense(), weight) for tensor in kept)
        layer = pair.model[2]
        for script in (torch.jit.script(layer), torch.jit.trace(layer, plain, check_trace=False)):
            with pytest.raises(RuntimeError, match=r"'2\.weight' is sharded, and TorchScript"):
                torch.jit.save(script, io.BytesIO())
        corner = weight.data[0, 0]
        assert f"{corner:.3f}" == f"{torch.tensor([corner]).item():.3f}"
        for param in pair.model.parameters():
            expected = param.detach().clone() - param.grad.clone()
            param.data = param.data - param.grad
            assert torch.equal(param, expected)
