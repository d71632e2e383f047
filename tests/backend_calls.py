"""Every operation of torch.distributed, as a call that knows its inputs and its right results."""

import dataclasses
import functools
import warnings

import torch
import torch.distributed as dist
from backend_values import assert_equal, place, reduce_op, reduced, seeded

KINDS = {}


@dataclasses.dataclass(frozen=True)
class Call:
    kind: str
    count: int = 7
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    root: int = 0  # Within the group.
    async_op: bool = False
    seed: int = 0

    def check(self, group=None, make=place):
        side = Side(self, group, make)
        side.start()
        side.wait()
        side.verify()


class Side:
    """One rank's side of a call. `make` turns values into the tensors that it passes."""

    def __init__(self, call, group=None, make=place):
        self.call, self.group, self._make = call, group, make
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.is_root, self.root = self.rank == call.root, self.in_job(call.root)
        self.op = reduce_op(call.op)
        self.works, self._expected = [], []
        self._start = KINDS[call.kind](self)

    def start(self):
        works = self._start()
        self.works = works if isinstance(works, list) else [works] if works is not None else []

    def wait(self):
        for work in self.works:
            work.wait()

    def verify(self):
        for index, (tensor, expected) in enumerate(self._expected):
            try:
                assert_equal(tensor, expected, rounded=self.call.op == "AVG")
            except AssertionError as error:
                error.add_note(f"in tensor {index} of {self.call}")
                raise

    def in_job(self, rank):
        return dist.get_global_rank(self.group or dist.group.WORLD, rank % self.size)

    def values(self, rank, part=0, count=None):
        call = self.call
        count = call.count if count is None else count
        return seeded((call.seed, rank, part), count, call.dtype, call.op)

    def total(self, part=0, count=None):
        return reduced([self.values(rank, part, count) for rank in self.ranks], self.call.op)

    def uneven(self, *ranks):
        """A count that depends on the ranks, and is zero for some."""
        step = (1 + sum((i + 1) * rank for i, rank in enumerate(ranks))) % 3
        return step * (self.call.count // 2 + 1)

    def tensor(self, before, after):
        self._expected.append((self._make(before), after))
        return self._expected[-1][0]

    def input(self, values):
        return self.tensor(values, values)

    def output(self, values):
        return self.tensor(self.values("stale", count=len(values)), values)

    def bind(self, function, *args, **kwargs):
        kwargs.update(group=self.group, async_op=self.call.async_op)
        return functools.partial(function, *args, **kwargs)


def _kind(prepare):
    KINDS[prepare.__name__] = prepare
    return prepare


@_kind
def barrier(s):
    return s.bind(dist.barrier)


@_kind
def broadcast(s):
    return s.bind(dist.broadcast, s.tensor(s.values(s.rank), s.values(s.call.root)), s.root)


@_kind
def all_reduce(s):
    return s.bind(dist.all_reduce, s.tensor(s.values(s.rank), s.total()), s.op)


@_kind
def reduce(s):
    mine = s.values(s.rank)
    return s.bind(dist.reduce, s.tensor(mine, s.total() if s.is_root else mine), s.root, s.op)


@_kind
def all_gather(s):
    outputs = [s.output(s.values(rank)) for rank in s.ranks]
    return s.bind(dist.all_gather, outputs, s.input(s.values(s.rank)))


@_kind
def all_gather_uneven(s):
    parts = [s.values(rank, count=s.uneven(rank)) for rank in s.ranks]
    return s.bind(dist.all_gather, [s.output(part) for part in parts], s.input(parts[s.rank]))


def _gather_pair(s, part=0, count=None):
    parts = [s.values(rank, part, count) for rank in s.ranks]
    return s.output(torch.cat(parts)), s.input(parts[s.rank])


@_kind
def all_gather_into_tensor(s):
    return s.bind(dist.all_gather_into_tensor, *_gather_pair(s))


@_kind
def all_gather_in_place(s):
    before = [s.values(rank if rank == s.rank else "stale") for rank in s.ranks]
    whole = s.tensor(torch.cat(before), torch.cat([s.values(rank) for rank in s.ranks]))
    mine = whole.narrow(0, s.rank * s.call.count, s.call.count)
    return s.bind(dist.all_gather_into_tensor, whole, mine)


@_kind
def reduce_scatter(s):
    inputs = [s.input(s.values(s.rank, part)) for part in s.ranks]
    return s.bind(dist.reduce_scatter, s.output(s.total(s.rank)), inputs, s.op)


@_kind
def reduce_scatter_uneven(s):
    inputs = [s.input(s.values(s.rank, part, s.uneven(part))) for part in s.ranks]
    return s.bind(dist.reduce_scatter, s.output(s.total(s.rank, s.uneven(s.rank))), inputs, s.op)


def _scatter_pair(s, part=0, count=None):
    whole = torch.cat([s.values(s.rank, (part, rank), count) for rank in s.ranks])
    return s.output(s.total((part, s.rank), count)), s.input(whole)


@_kind
def reduce_scatter_tensor(s):
    return s.bind(dist.reduce_scatter_tensor, *_scatter_pair(s), s.op)


@_kind
def reduce_scatter_in_place(s):
    before = [s.values(s.rank, part) for part in s.ranks]
    after = [s.total(part) if part == s.rank else before[part] for part in s.ranks]
    whole = s.tensor(torch.cat(before), torch.cat(after))
    mine = whole.narrow(0, s.rank * s.call.count, s.call.count)
    return s.bind(dist.reduce_scatter_tensor, mine, whole, s.op)


@_kind
def gather(s):
    outputs = [s.output(s.values(rank)) for rank in s.ranks] if s.is_root else None
    return s.bind(dist.gather, s.input(s.values(s.rank)), outputs, s.root)


@_kind
def scatter(s):
    inputs = [s.input(s.values(rank)) for rank in s.ranks] if s.is_root else None
    return s.bind(dist.scatter, s.output(s.values(s.rank)), inputs, s.root)


def _exchanged(s, count=lambda source, target: None):
    received = [s.values(rank, s.rank, count(rank, s.rank)) for rank in s.ranks]
    return received, [s.values(s.rank, rank, count(s.rank, rank)) for rank in s.ranks]


@_kind
def all_to_all(s):
    received, sent = _exchanged(s)
    return s.bind(dist.all_to_all, list(map(s.output, received)), list(map(s.input, sent)))


@_kind
def all_to_all_uneven(s):
    received, sent = _exchanged(s, s.uneven)
    return s.bind(dist.all_to_all, list(map(s.output, received)), list(map(s.input, sent)))


@_kind
def all_to_all_single(s):
    received, sent = map(torch.cat, _exchanged(s))
    return s.bind(dist.all_to_all_single, s.output(received), s.input(sent))


@_kind
def all_to_all_single_uneven(s):
    received, sent = _exchanged(s, s.uneven)
    tensors = s.output(torch.cat(received)), s.input(torch.cat(sent))
    return s.bind(dist.all_to_all_single, *tensors, list(map(len, received)), list(map(len, sent)))


@_kind
def all_to_all_single_in_place(s):
    received, sent = map(torch.cat, _exchanged(s))
    tensor = s.tensor(sent, received)
    return s.bind(dist.all_to_all_single, tensor, tensor)


def _pieces(s):
    """The part and count of each tensor in a coalesced call."""
    return list(enumerate([s.call.count, 3, 0, s.call.count // 2 + 1]))


def _reduced_pieces(s):
    return [s.tensor(s.values(s.rank, *piece), s.total(*piece)) for piece in _pieces(s)]


def _deprecated(start):
    def quietly():
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return start()

    return quietly


@_kind
def all_reduce_coalesced(s):
    return _deprecated(s.bind(dist.all_reduce_coalesced, _reduced_pieces(s), s.op))


@_kind
def all_gather_coalesced(s):
    inputs = [s.input(s.values(s.rank, *piece)) for piece in _pieces(s)]
    outputs = [[s.output(s.values(rank, *piece)) for piece in _pieces(s)] for rank in s.ranks]
    return _deprecated(s.bind(dist.all_gather_coalesced, outputs, inputs))


def _managed(function, arguments, with_device, s):
    calls = arguments(s)
    device = calls[0][0].device if with_device else None

    def start():
        with dist._coalescing_manager(s.group, device, s.call.async_op) as manager:
            for call in calls:
                function(*call, group=s.group)
        return manager

    return start


for _name, _arguments in {
    "all_reduce": lambda s: [(tensor, s.op) for tensor in _reduced_pieces(s)],
    "all_gather_into_tensor": lambda s: [_gather_pair(s, *piece) for piece in _pieces(s)],
    "reduce_scatter_tensor": lambda s: [(*_scatter_pair(s, *piece), s.op) for piece in _pieces(s)],
}.items():
    _prepare = functools.partial(_managed, getattr(dist, _name), _arguments)
    KINDS[f"{_name}_managed"] = functools.partial(_prepare, False)
    KINDS[f"{_name}_managed_on_device"] = functools.partial(_prepare, True)

COLLECTIVES = list(KINDS)
ROOTED = ["broadcast", "reduce", "gather", "scatter"]
REDUCING = [kind for kind in COLLECTIVES if "reduce" in kind]


@_kind
def send(s):
    """From the root to the next rank. The others do nothing."""
    options = {"group": s.group, "tag": s.call.seed}
    if s.is_root:
        function = dist.isend if s.call.async_op else dist.send
        return functools.partial(function, s.input(s.values(0)), s.in_job(s.rank + 1), **options)
    if s.rank != (s.call.root + 1) % s.size:
        return lambda: None
    tensor = s.output(s.values(0))
    if s.call.async_op:
        return functools.partial(dist.irecv, tensor, s.root, **options)

    def receive():
        assert dist.recv(tensor, s.root, **options) == s.root

    return receive


@_kind
def ring(s):
    """Every rank sends before it receives."""
    sent, received = s.input(s.values(s.rank)), s.output(s.values((s.rank - 1) % s.size))
    batch = [
        dist.P2POp(dist.isend, sent, s.in_job(s.rank + 1), s.group, s.call.seed),
        dist.P2POp(dist.irecv, received, s.in_job(s.rank - 1), s.group, s.call.seed),
    ]
    return functools.partial(dist.batch_isend_irecv, batch)


POINT_TO_POINT = ["send", "ring"]


PLAIN = [*ROOTED, "all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter"]
PLAIN += ["reduce_scatter_tensor", "all_to_all", "all_to_all_single", *POINT_TO_POINT]


def possible(kinds, size):
    return [kind for kind in kinds if size > 1 or kind not in POINT_TO_POINT]
