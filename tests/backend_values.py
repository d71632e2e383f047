"""Seeded tensors that every rank can make, and what reducing them must give."""

import functools
import operator
import zlib

import torch
import torch.distributed as dist

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8]
COMPLEX = [torch.complex64, torch.complex128]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *COMPLEX, *SIGNED, *UNSIGNED, torch.bool]
NOT_IN_NCCL = [torch.int16, torch.uint16, torch.uint32, torch.uint64, *FLOAT8]

BITWISE = ["BAND", "BOR", "BXOR"]
OPS = ["SUM", "PRODUCT", "MIN", "MAX", "AVG", *BITWISE, "PREMUL_SUM"]
FACTOR = 0.5
# Of float32: more than the largest slot from each rank, and a multiple of no slot or vector.
LARGE = 300_007
HUGE = 1_100_003

_COMBINE = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "AVG": operator.add,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
    "PREMUL_SUM": operator.add,
}


def place(values):
    """A copy on torch's default device. Every tensor that a collective gets is made here."""
    return torch.as_tensor(values).to(torch.get_default_device(), copy=True)


def generator(*key):
    return torch.Generator("cpu").manual_seed(zlib.crc32(repr(key).encode()))


@functools.lru_cache(maxsize=64)
def seeded(key, count, dtype=torch.float32, op="SUM"):
    """Shared, on the CPU. Floats are whole numbers that four ranks reduce exactly, in any order."""

    def between(low, high, count=count):
        return torch.randint(low, high + 1, (count,), generator=generator(key), device="cpu")

    if dtype == torch.bool:
        return between(0, 1).bool()
    if dtype.is_complex:
        return between(-999, 999, 2 * count).to(dtype.to_real()).view(dtype)
    if dtype.is_floating_point:
        limit = 2 if dtype in FLOAT8 else 4 if dtype.itemsize == 2 or op == "PRODUCT" else 99999
        return between(-limit, limit).to(dtype)
    if op == "AVG":  # The sum fits.
        return between(-30 if dtype in SIGNED else 0, 30).to(dtype)
    return between(-(2**63), 2**63 - 2).to(dtype)


def reduce_op(op):
    return dist._make_nccl_premul_sum(FACTOR) if op == "PREMUL_SUM" else getattr(dist.ReduceOp, op)


def reduced(parts, op="SUM"):
    dtype = parts[0].dtype
    if dtype == torch.bool:  # Whose + and * are "or" and "and".
        return functools.reduce(_COMBINE[op], parts)
    if dtype.is_floating_point or dtype.is_complex:
        wide = [part.float() if dtype.itemsize < 4 else part for part in parts]
        total = functools.reduce(_COMBINE[op], wide)
        if op == "AVG":
            total = total / len(parts)
        return (total * FACTOR if op == "PREMUL_SUM" else total).to(dtype)
    # torch cannot compare uint64. Flipping the top bit gives it the order of int64.
    flip = -(2**63) if dtype == torch.uint64 and op in ("MIN", "MAX") else 0
    total = functools.reduce(_COMBINE[op], [part.long() ^ flip for part in parts]) ^ flip
    return (total.div(len(parts), rounding_mode="trunc") if op == "AVG" else total).to(dtype)


def assert_equal(actual, expected, *, rounded=False):
    """`rounded` allows for a division that is made before a sum, or by a reciprocal."""
    actual, expected = actual.detach().cpu(), torch.as_tensor(expected).cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual, expected)
    if torch.equal(actual, expected):
        return
    rtol = atol = 0
    if rounded and (actual.is_floating_point() or actual.is_complex()):
        rtol = torch.finfo(actual.dtype).eps
        atol = 0 if actual.dtype in FLOAT8 else 2 * rtol * expected.abs().max().item()
    if actual.dtype in FLOAT8:
        actual, expected = actual.float(), expected.float()
    elif actual.dtype in UNSIGNED:
        actual, expected = actual.long(), expected.long()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def of_rank(rank, *shape):
    return seeded(rank, torch.Size(shape).numel()).view(shape)


def sum_of_ranks(size, *shape):
    return reduced([of_rank(rank, *shape) for rank in range(size)])


def zeros(count, dtype=torch.float32):
    return place(torch.zeros(count, dtype=dtype))
