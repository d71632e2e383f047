"""Works out a whole grid of ranks from the lines that go through one of them."""

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# The job's numbers for the ranks along one dimension of a mesh. This rank is one of them.
Line = tuple[int, ...]


class Grid:
    """A rank knows only its own slice of a DeviceMesh, and its own process groups.

    The other slices are the same pattern, moved along the ranks of the root mesh. Ranks compare
    what they have worked out, so groups that follow no such pattern are an error at the start.
    """

    def __init__(self, order: Iterable[int], rank: int) -> None:
        """`order` has the ranks of the root mesh, and `rank` is this one."""
        self.order = list(order)
        self._rank = rank
        self._places = {rank: place for place, rank in enumerate(self.order)}

    @classmethod
    def around(cls, meshes: Iterable[DeviceMesh], ranks: Iterable[int]) -> "Grid":
        """That of the first mesh whose root has all `ranks`, or else that of the job."""
        needed, orders = set(ranks), (root_of(mesh).mesh.flatten().tolist() for mesh in meshes)
        order = next((o for o in orders if needed <= set(o)), range(dist.get_world_size()))
        return cls(order, dist.get_rank())

    def span(self, lines: Sequence[Line]) -> Line:
        """All ranks that steps along `lines` reach. Those of the last line are neighbours."""
        own = self._places[self._rank]
        places = [own]
        for line in lines:
            places = [place + self._places[rank] - own for place in places for rank in line]
        if len(set(places)) < len(places) or not 0 <= min(places) <= max(places) < len(self.order):
            groups = " and ".join(str(list(line)) for line in lines if len(line) > 1)
            raise ValueError(f"the groups of the ranks {groups} are not dimensions of one mesh")
        return tuple(self.order[place] for place in places)

    def copies(self, line: Line, within: Iterable[int]) -> list[Line]:
        """Divides the ranks `within` into groups that have the pattern of `line`."""
        first = min(self._places[rank] for rank in line)
        steps = [self._places[rank] - first for rank in line]
        free = {self._places[rank] for rank in within}
        count, found = len(free), []
        for start in sorted(free):
            places = [start + step for step in steps]
            if free.issuperset(places):
                free.difference_update(places)
                found.append(tuple(self.order[place] for place in places))
        if free or line not in found:
            raise ValueError(f"{count} ranks do not divide into groups like the ranks {list(line)}")
        return found

    def across(self, line: Line) -> Line:
        """The ranks that have this one's place in each copy of `line`."""
        return tuple(copy[line.index(self._rank)] for copy in self.copies(line, self.order))


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def lines_of(mesh: DeviceMesh) -> list[Line]:
    """One for each dimension of a mesh that has this rank."""
    own, ranks = mesh.get_coordinate() or [], mesh.mesh
    return [
        tuple(ranks.movedim(dim, -1)[(*own[:dim], *own[dim + 1 :])].tolist())
        for dim in range(mesh.ndim)
    ]


def coordinates(mesh: DeviceMesh, dim: int, job_ranks: Sequence[int]) -> tuple[int, ...]:
    """Where each of `job_ranks` is along `dim` of its own slice of the mesh's root."""
    line = lines_of(mesh)[dim]
    grid = Grid.around([mesh], [*line, *job_ranks])
    found = {rank: at for copy in grid.copies(line, grid.order) for at, rank in enumerate(copy)}
    return tuple(found[rank] for rank in job_ranks)
