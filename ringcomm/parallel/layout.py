"""Ranks laid out on a grid, and Megatron's groups as lines and planes through two such grids."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ringcomm.config import check_range
from ringcomm.errors import ConfigurationError
from ringcomm.support import limits

Groups = list[list[int]]

_DENSE = {
    "tp": "tp",
    "cp": "cp",
    "dp": "dp",
    "pp": "pp",
    "mp": "tp-pp",
    "tp_cp": "tp-cp",
    "dp_cp": "dp-cp",
    "tp_dp_cp": "tp-dp-cp",
}
_EXPERT = {"ep": "ep", "expt_tp": "tp", "expt_dp": "dp", "tp_ep": "tp-ep", "tp_ep_pp": "tp-ep-pp"}
_DERIVED = (
    "embd",
    "pos_embd",
    "hcp",
    "intra_dp_cp",
    "intra_expt_dp",
    "inter_dist_opt",
    "intra_dist_opt",
)
FIELDS = (*_DENSE, *_EXPERT, *_DERIVED)
_AXES = ("tp", "cp", "ep", "dp", "pp")


class Grid:
    """Ranks numbered along named axes, the first varying fastest: `Grid(tp=2, dp=4)`."""

    def __init__(self, **sizes: int) -> None:
        _check_sizes(sizes)
        self.sizes = sizes
        self.world_size = math.prod(sizes.values())
        check_range(_product(sizes), self.world_size, 1, limits.WORLD_SIZE)

    @classmethod
    def balanced(cls, world_size: int, *axes: str) -> Self:
        """The most nearly square grid of `world_size` ranks, as `MPI_Dims_create` gives.

        Earlier axes are at least as long as later ones.
        """
        _check_sizes({"world_size": world_size})
        if not axes or len(set(axes)) < len(axes) or not all(isinstance(a, str) for a in axes):
            raise ConfigurationError(f"give each axis a name of its own, not {axes!r}")
        options = _factorizations(world_size, len(axes), world_size)
        best = min(options, key=lambda sizes: (sizes[0] - sizes[-1], sizes))
        return cls(**dict(zip(axes, best, strict=True)))

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{axis}={size}' for axis, size in self.sizes.items())})"

    def ranks(self, *axes: str) -> Groups:
        """The groups of ranks that differ only along `axes`: `("tp", "dp")`, or `"tp-dp"`.

        Members ascend, and groups are ordered by their lowest member.
        """
        chosen = {axis for joined in axes for axis in joined.split("-")}
        if unknown := chosen - self.sizes.keys():
            raise ConfigurationError(f"{self} has no axis {min(unknown)!r}")
        slowest_first = list(self.sizes)[::-1]
        cube = np.arange(self.world_size).reshape([self.sizes[axis] for axis in slowest_first])
        chosen_last = sorted(range(cube.ndim), key=lambda i: slowest_first[i] in chosen)
        members = math.prod(self.sizes[axis] for axis in chosen)
        groups: Groups = cube.transpose(chosen_last).reshape(-1, members).tolist()
        return groups

    def coordinates(self, rank: int) -> dict[str, int]:
        """Where `rank` lies along each axis."""
        check_range("rank", rank, 0, self.world_size - 1)
        position = {}
        for axis, size in self.sizes.items():
            rank, position[axis] = divmod(rank, size)
        return position

    def shift(
        self, rank: int, axis: str, by: int = 1, periodic: bool = False
    ) -> tuple[int | None, int | None]:
        """`(src, dst)`: the ranks `by` steps before and after `rank` along `axis`.

        Past an edge it is `None`, unless the axis is `periodic`. This is `MPI_Cart_shift`.
        """
        if axis not in self.sizes:
            raise ConfigurationError(f"{self} has no axis {axis!r}")
        here, size, by = self.coordinates(rank)[axis], self.sizes[axis], operator.index(by)
        stride = math.prod(list(self.sizes.values())[: list(self.sizes).index(axis)])

        def neighbour(there: int) -> int | None:
            return rank + (there % size - here) * stride if periodic or 0 <= there < size else None

        return neighbour(here - by), neighbour(here + by)


class ParallelLayout:
    """Megatron's groups for a world: dense layers on one grid, expert layers on another.

    `dp` and `edp`, the data-parallel sizes of the two, are what the other axes leave over.
    """

    def __init__(
        self,
        world_size: int,
        tp: int = 1,
        cp: int = 1,
        pp: int = 1,
        ep: int = 1,
        etp: int | None = None,
        order: str = "tp-cp-ep-dp-pp",
        hcp: Sequence[int] | None = None,
        optimizer_instances: int = 1,
    ) -> None:
        etp = tp if etp is None else etp
        _check_sizes({"world_size": world_size, "optimizer_instances": optimizer_instances})
        self.world_size, self.order = world_size, order
        self.optimizer_instances = optimizer_instances
        self.tp, self.cp, self.pp, self.ep, self.etp = tp, cp, pp, ep, etp
        self.hcp = None if hcp is None else tuple(hcp)
        self.dp = _left_over(world_size, tp=tp, cp=cp, pp=pp)
        self.edp = _left_over(world_size, etp=etp, ep=ep, pp=pp)
        self.dense = _arrange(order, tp=tp, cp=cp, dp=self.dp, pp=pp)
        self.expert = _arrange(order, tp=etp, ep=ep, dp=self.edp, pp=pp)
        self._check_fit()

    def _check_fit(self) -> None:
        if self.dense.ranks("pp") != self.expert.ranks("pp"):
            raise ConfigurationError(
                f"dense layers on {self.dense} and experts on {self.expert} would have different"
                f" pipeline groups: put pp last in order={self.order!r}"
            )
        for name, size in (("dp * cp", self.dp * self.cp), ("edp", self.edp)):
            if size % self.optimizer_instances:
                raise ConfigurationError(
                    f"{name} = {size} is not a multiple of"
                    f" optimizer_instances = {self.optimizer_instances}"
                )
        if self.hcp is not None and (levels := self._levels()).world_size != self.cp:
            raise ConfigurationError(
                f"the levels of hcp must multiply to cp = {self.cp}, but"
                f" {' * '.join(map(str, self.hcp))} = {levels.world_size}"
            )

    def __repr__(self) -> str:
        names = ("tp", "cp", "pp", "ep", "etp", "order", "hcp", "optimizer_instances")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"ParallelLayout({self.world_size}, {settings})"

    def ranks(self, field: str) -> Any:
        """Every group of Megatron's `field`, as lists of ranks; for `hcp`, such a list a level.

        `None` for `hcp` if none was asked for, and for `inter_dist_opt` with one instance.
        """
        if field in _DENSE:
            return self.dense.ranks(_DENSE[field])
        if field in _EXPERT:
            return self.expert.ranks(_EXPERT[field])
        instances = self.optimizer_instances
        match field:
            case "embd":
                return [sorted({stages[0], stages[-1]}) for stages in self.ranks("pp")]
            case "pos_embd":
                return [stages[:1] for stages in self.ranks("pp")]
            case "hcp":
                if self.hcp is None:
                    return None
                levels = self._levels()
                return [_subdivide(self.ranks("cp"), levels, level) for level in levels.sizes]
            case "intra_dp_cp":
                return self._by_instance("dp_cp", "intra")
            case "intra_expt_dp":
                return self._by_instance("expt_dp", "intra")
            case "inter_dist_opt":
                return self._by_instance("expt_dp", "inter") if instances > 1 else None
            case "intra_dist_opt":
                return np.sort(np.reshape(self.ranks("tp_ep_pp"), (instances, -1))).tolist()
        raise ConfigurationError(f"unknown group {field!r}: use {', '.join(FIELDS)}")

    def _levels(self) -> Grid:
        return Grid(**{f"hcp[{level}]": size for level, size in enumerate(self.hcp or ())})

    def _by_instance(self, field: str, axis: str) -> Groups:
        groups, instances = self.ranks(field), self.optimizer_instances
        return _subdivide(groups, Grid(intra=len(groups[0]) // instances, inter=instances), axis)


def _factorizations(number: int, count: int, largest: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `number` as `count` factors that descend from at most `largest`."""
    if number == 1:
        yield (1,) * count
    elif count:
        for first in range(2, min(number, largest) + 1):
            if number % first == 0:
                for rest in _factorizations(number // first, count - 1, first):
                    yield first, *rest


def _subdivide(groups: Groups, grid: Grid, axis: str) -> Groups:
    """Lay each group's members out on `grid`, and take the lines along `axis`."""
    lines = grid.ranks(axis)
    return sorted([group[i] for i in line] for group in groups for line in lines)


def _check_sizes(sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        check_range(name, size, 1, limits.WORLD_SIZE)


def _product(sizes: Mapping[str, int]) -> str:
    return f"{' * '.join(sizes)} = {' * '.join(map(str, sizes.values()))}"


def _left_over(world_size: int, **sizes: int) -> int:
    _check_sizes(sizes)
    used = math.prod(sizes.values())
    if world_size % used:
        raise ConfigurationError(
            f"world_size = {world_size} is not a multiple of {_product(sizes)} = {used}"
        )
    return world_size // used


def _arrange(order: str, **sizes: int) -> Grid:
    named = order.lower().split("-")
    if not set(named) <= set(_AXES) or len(set(named)) < len(named):
        raise ConfigurationError(
            f"order={order!r} must name each of {', '.join(_AXES)} at most once, joined by '-'"
        )
    for axis, size in sizes.items():
        if size > 1 and axis not in named:
            raise ConfigurationError(f"{axis} = {size}, but order={order!r} leaves it out")
    return Grid(**{axis: sizes[axis] for axis in (*named, *sizes) if axis in sizes})
