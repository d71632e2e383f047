"""The backend gives torch.distributed's results on every transport."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from backend_calls import (
    KINDS,
    PLAIN,
    POINT_TO_POINT,
    REDUCING,
    ROOTED,
    Call,
    Side,
    possible,
)
from backend_ranks import (
    Suite,
    directory,
    every_layout,
    meet,
    not_nccl,
    on,
    one_host,
    several,
    two_hosts,
)
from backend_values import (
    BITWISE,
    COMPLEX,
    DTYPES,
    FLOATS,
    HUGE,
    LARGE,
    NOT_IN_NCCL,
    OPS,
    assert_equal,
    generator,
    of_rank,
    place,
    reduce_op,
    reduced,
    seeded,
    sum_of_ranks,
    zeros,
)

suite = Suite()


def anywhere(layout):
    return True


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


# Every operation, at every size.


def small(kind, rank, size):
    roots = range(size) if kind in (*ROOTED, "send") else [0]
    for count, root, async_op in itertools.product((0, 1, 1021), roots, (False, True)):
        Call(kind, count, root=root, async_op=async_op, seed=count + root).check()


def large(kind, rank, size):
    count = HUGE if kind in ("broadcast", "all_reduce", "reduce", *POINT_TO_POINT) else LARGE
    Call(kind, count, root=size - 1).check()


for kind in KINDS:
    where = several if kind in POINT_TO_POINT else anywhere
    suite.add(kind, functools.partial(small, kind), where)
    if kind != "barrier" and not kind.endswith("on_device"):
        suite.add(f"{kind}-large", functools.partial(large, kind), where)


@suite.check()
def sizes_around_a_slot(rank, size):
    for count in (2**17 - 1, 2**17, 2**17 + 1, 2**20, 2**20 + 1):
        Call("all_reduce", count // 4 + count % 2, seed=count).check()
        Call("broadcast", count, torch.uint8, seed=count).check()


# Every op and dtype.


def moves(dtype, rank, size):
    for kind in possible(PLAIN, size):
        if kind not in REDUCING:
            Call(kind, 37, dtype, root=size // 2).check()


def reduces(op, dtype, rank, size):
    for kind in ("all_reduce", "reduce", "reduce_scatter_tensor"):
        Call(kind, 131, dtype, op, root=size - 1).check()


def refuses(op, dtype, rank, size):
    tensor, whole = place(seeded(0, 4, dtype)), place(seeded(0, 4 * size, dtype))
    with pytest.raises(ValueError):
        dist.all_reduce(tensor, reduce_op(op))
    with pytest.raises(ValueError):
        dist.reduce(tensor, 0, reduce_op(op))
    with pytest.raises(ValueError):
        dist.reduce_scatter_tensor(tensor, whole, reduce_op(op))
    Call("all_reduce").check()


def is_refused(op, dtype):
    if dtype in COMPLEX:
        return op not in ("SUM", "AVG", "PREMUL_SUM")
    return op in BITWISE if dtype in FLOATS else (op, dtype) == ("AVG", torch.bool)


for dtype in DTYPES:
    where = not_nccl if dtype in NOT_IN_NCCL else anywhere
    suite.add(f"moves-{name_of(dtype)}", functools.partial(moves, dtype), where)
    for op in OPS:
        if op != "PREMUL_SUM" or dtype in FLOATS + COMPLEX:
            check = refuses if is_refused(op, dtype) else reduces
            suite.add(
                f"{check.__name__}-{op}-{name_of(dtype)}",
                functools.partial(check, op, dtype),
                not_nccl if op in BITWISE else where,
            )


@suite.check()
def every_reducing_collective_takes_its_op(rank, size):
    for kind, op in itertools.product(REDUCING, ("MAX", "AVG", "PREMUL_SUM")):
        Call(kind, op=op).check()


@suite.check()
def large_tensors_are_scaled_once(rank, size):
    Call("all_reduce", LARGE, torch.bfloat16, "AVG").check()
    Call("all_reduce", LARGE, op="PREMUL_SUM").check()
    Call("reduce_scatter_tensor", LARGE // 3, torch.int32, "AVG").check()


@suite.check(lambda layout: layout.size == 3)
def one_two_and_three_average_to_two(rank, size):
    class Constant(Side):
        def values(self, rank, part=0, count=None):
            value = -1 if rank == "stale" else rank + 1
            return torch.full((5 if count is None else count,), value, dtype=self.call.dtype)

        def total(self, part=0, count=None):
            return torch.full_like(self.values(0, part, count), 2)

    for kind, dtype in itertools.product(REDUCING, (torch.float32, torch.int64)):
        side = Constant(Call(kind, 5, dtype, "AVG"))
        side.start()
        side.wait()
        side.verify()


@suite.check(several)
def integer_average_truncates_towards_zero(rank, size):
    tensor = place([2 * size - 1, 1 - 2 * size, -1] if rank == 0 else [0, 0, 0])
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert tensor.tolist() == [1, -1, 0]


@suite.check()
def nan_propagates_through_min_and_max(rank, size):
    for op, dtype in itertools.product(("MIN", "MAX"), FLOATS[:4]):
        parts = [seeded(r, 67, dtype).clone() for r in range(size)]
        for r, part in enumerate(parts):
            part[r::9] = torch.nan
        tensor = place(parts[rank])
        dist.all_reduce(tensor, reduce_op(op))
        assert_equal(tensor, reduced(parts, op))


@suite.check(several)
def all_reduce_gives_every_rank_the_same_bits(rank, size):
    for count, dtype in itertools.product((1021, LARGE), (torch.float32, torch.bfloat16)):
        parts = [torch.randn(count, generator=generator(r), device="cpu") for r in range(size)]
        parts = [part.to(dtype) for part in parts]
        tensor = place(parts[rank])
        dist.all_reduce(tensor)
        assert_equal(tensor, reduced(parts), rounded=True)
        name = f"bits-{count}-{name_of(dtype)}"
        bits = tensor.view(torch.uint8).cpu()
        torch.save(bits, directory() / f"{name}-{rank}")
        meet(name)
        assert torch.equal(bits, torch.load(directory() / f"{name}-0"))


@suite.check(not_nccl)
def sparse_all_reduce(rank, size):
    def sparse(r, shape):  # Rank 1 has no entries, and the others repeat an index.
        rows = [] if r == 1 else [r, 5, r]
        indices = torch.tensor([rows], dtype=torch.int64)
        values = of_rank(r, len(rows), *shape[1:])
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)

    for shape in ((6,), (6, 3)):
        tensor = sparse(rank, shape)
        dist.all_reduce(tensor)
        assert tensor.is_sparse
        assert_equal(tensor.to_dense(), sum(sparse(r, shape).to_dense() for r in range(size)))


# Kinds of tensor.


@suite.check(not_nccl)
def strided_tensors(rank, size):
    gaps = []

    def strided(values):
        pairs = place(torch.stack([values, torch.full_like(values, 0.5)], 1))
        gaps.append(pairs[:, 1])
        return pairs[:, 0]

    for kind, async_op in itertools.product(possible(KINDS, size), (False, True)):
        Call(kind, async_op=async_op).check(make=strided)
    assert torch.cat(gaps).eq(0.5).all()


@suite.check(not_nccl)
def ranks_with_different_strides(rank, size):
    def mine():
        tensor = place(of_rank(rank, 3, 5))
        return tensor if rank % 2 else tensor.t().contiguous().t()

    dist.all_reduce(tensor := mine())
    assert_equal(tensor, sum_of_ranks(size, 3, 5))
    dist.broadcast(tensor := mine(), 0)
    assert_equal(tensor, of_rank(0, 3, 5))


@suite.check(not_nccl)
def expanded_input(rank, size):
    whole = place(torch.zeros(size, 4))
    dist.all_gather_into_tensor(whole.view(-1), place(float(rank)).expand(4))
    assert whole.tolist() == [[r] * 4 for r in range(size)]


@suite.check()
def views_at_odd_offsets(rank, size):
    edges = []

    def inside(values):
        padded = place(torch.nn.functional.pad(values, (1, 1), value=77))
        edges.extend([padded[0], padded[-1]])
        return padded[1:-1]

    for kind in possible(PLAIN, size):
        Call(kind, 67, torch.int8).check(make=inside)
    assert torch.stack(edges).eq(77).all()


@suite.check()
def conjugate_views(rank, size):
    def on_even_ranks(values):
        return place(values) if rank % 2 else place(values.conj_physical()).conj()

    # torch itself refuses them in the other collectives.
    for kind in ("reduce", "gather", "reduce_scatter", "reduce_scatter_tensor"):
        Call(kind, dtype=torch.complex64).check(make=on_even_ranks)


@suite.check()
def tensors_that_require_grad(rank, size):
    made = []

    def leaf(values):
        made.append(place(values).requires_grad_())
        return made[-1]

    for kind, async_op in itertools.product(possible(PLAIN, size), (False, True)):
        Call(kind, async_op=async_op).check(make=leaf)
    assert all(tensor.is_leaf and tensor.requires_grad for tensor in made)


@suite.check()
def inference_mode(rank, size):
    with torch.inference_mode():
        for kind, async_op in itertools.product(possible(KINDS, size), (False, True)):
            Call(kind, async_op=async_op).check()


@suite.check()
def scalars(rank, size):
    dist.all_reduce(tensor := place(rank + 1))
    assert tensor.item() == size * (size + 1) // 2
    dist.all_gather(outputs := [place(-1) for _ in range(size)], place(rank))
    assert [output.item() for output in outputs] == list(range(size))


@suite.check()
def stacked_and_concatenated_shapes(rank, size):
    parts = torch.stack([of_rank(r, 2, 3) for r in range(size)])
    for shape in ((size, 2, 3), (size * 2, 3)):
        dist.all_gather_into_tensor(whole := place(torch.zeros(shape)), place(parts[rank]))
        assert_equal(whole, parts.view(shape))
        dist.reduce_scatter_tensor(part := place(torch.zeros(2, 3)), whole)
        assert_equal(part, parts[rank] * size)


@suite.check()
def all_to_all_splits_count_rows(rank, size):
    sent = [of_rank((rank, r), r + 1, 3) for r in range(size)]
    expected = torch.cat([of_rank((r, rank), rank + 1, 3) for r in range(size)])
    output = place(torch.zeros_like(expected))
    dist.all_to_all_single(output, place(torch.cat(sent)), [rank + 1] * size, list(map(len, sent)))
    assert_equal(output, expected)


@suite.check()
def all_to_all_splits_on_some_ranks_only(rank, size):
    for rows in (lambda source: 2, lambda source: source + 1):
        sent = torch.cat([of_rank((rank, r), rows(rank)) for r in range(size)])
        expected = torch.cat([of_rank((r, rank), rows(r)) for r in range(size)])
        output, counts = place(torch.zeros_like(expected)), [rows(r) for r in range(size)]
        output_splits = None if rank % 2 and len(set(counts)) == 1 else counts
        input_splits = None if rank % 2 else [rows(rank)] * size
        dist.all_to_all_single(output, place(sent), output_splits, input_splits)
        assert_equal(output, expected)


# Calls that are wrong within one rank.


def many(length, count=2):
    return [zeros(count) for _ in range(length)]


WRONG = {
    "all_gather-length": lambda n: dist.all_gather(many(n + 1), zeros(2)),
    "all_gather-own-size": lambda n: dist.all_gather(many(n), zeros(3)),
    "all_gather_into_tensor-size": lambda n: dist.all_gather_into_tensor(zeros(n + 1), zeros(1)),
    "all_gather_into_tensor-dtype": lambda n: dist.all_gather_into_tensor(
        zeros(n), zeros(1, torch.int32)
    ),
    "reduce_scatter-length": lambda n: dist.reduce_scatter(zeros(2), many(n + 1)),
    "reduce_scatter-own-size": lambda n: dist.reduce_scatter(zeros(3), many(n)),
    "reduce_scatter_tensor-size": lambda n: dist.reduce_scatter_tensor(zeros(1), zeros(n + 1)),
    "reduce_scatter_tensor-dtype": lambda n: dist.reduce_scatter_tensor(
        zeros(1), zeros(n, torch.int32)
    ),
    "gather-length": lambda n: dist.gather(zeros(2), many(n + 1), 0),
    "gather-size": lambda n: dist.gather(zeros(3), many(n), 0),
    "scatter-length": lambda n: dist.scatter(zeros(2), many(n + 1), 0),
    "scatter-size": lambda n: dist.scatter(zeros(3), many(n), 0),
    "all_to_all-length": lambda n: dist.all_to_all(many(n), many(n + 1)),
    "all_to_all_single-splits-length": lambda n: dist.all_to_all_single(
        zeros(n + 1), zeros(n + 1), [1] * (n + 1), [1] * (n + 1)
    ),
    "all_to_all_single-splits-sum": lambda n: dist.all_to_all_single(
        zeros(n), zeros(n), [1] * n, [2] * n
    ),
    "broadcast-root": lambda n: dist.broadcast(zeros(2), group_src=n),
    "broadcast-negative-root": lambda n: dist.broadcast(zeros(2), group_src=-1),
    "reduce-root": lambda n: dist.reduce(zeros(2), group_dst=n),
    "gather-root": lambda n: dist.gather(zeros(2), group_dst=n),
    "scatter-root": lambda n: dist.scatter(zeros(2), group_src=n),
    "send-peer": lambda n: dist.isend(zeros(2), group_dst=n),
    "recv-peer": lambda n: dist.irecv(zeros(2), group_src=n),
}


def wrong_call(call, rank, size):
    if rank == 0:  # Alone, so a refused call must not count as one of the group's.
        with pytest.raises(ValueError):
            call(size)
    Call("all_reduce").check()


for name, call in WRONG.items():
    suite.add(f"refuses-{name}", functools.partial(wrong_call, call))


@suite.cases(every_layout())
def test_conforms(request, layout, check):
    assert len(suite.results(request, layout, check)) == layout.size


@pytest.mark.cpu_only
def test_hosts_of_very_different_sizes():
    @on(two_hosts(0, 0, 0, 0, 0, 1))
    def _(rank):
        Call("all_reduce", 2 * HUGE).check()
        near_the_limit = torch.full([9], 40000.0, dtype=torch.float16)
        dist.all_reduce(near_the_limit, dist.ReduceOp.AVG)
        assert near_the_limit.tolist() == [40000] * 9


@pytest.mark.cpu_only
def test_an_expanded_tensor_may_be_read_but_not_written():
    @on(one_host(2))
    def _(rank):
        expanded = torch.ones(1).expand(4)
        with pytest.raises(ValueError, match="expanded"):
            dist.all_reduce(expanded)
        dist.broadcast(tensor := torch.zeros(4) if rank else expanded, 0)
        assert tensor.tolist() == [1] * 4
