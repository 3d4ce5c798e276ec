"""Every algorithm, with what selection, the checker and the docs need to know about it.

In the costs, n is the number of ranks, h the number of hosts, m the most ranks on one host, and
S the size of the array (of the whole, where ranks hold parts). Logarithms are to base 2, rounded
up. Recursive doubling and halving take two more steps, and send up to S more in each, where an
all-reduce, all-gather or reduce-scatter has a number of ranks that is not a power of two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial

from ringcomm.algorithms import (
    chain,
    direct,
    dissemination,
    double_tree,
    fold,
    halving_doubling,
    hierarchical,
    linear,
    ordered,
    pairwise,
    recursive_doubling,
    ring,
    star,
    tree,
)
from ringcomm.algorithms.steps import Rounds, Team


class Order(IntEnum):
    """What a reduction promises about its operands. Each level includes those below it."""

    ANY = 0
    """They may be permuted."""
    RANKS = 1
    """They stay in rank order, bracketed in any way: enough for an op that does not commute."""
    LEFT_FOLD = 2
    """They are combined as `((x0 + x1) + x2) + ...`."""


@dataclass(frozen=True)
class Algorithm:
    collective: str
    name: str
    rounds: Callable[[Team, int], Rounds]
    """The rounds of one rank."""
    chunks: Callable[[Team], int]
    """How many chunks it cuts the array into."""
    steps: str
    """The messages on the longest path."""
    traffic: str
    """The most that one rank sends, or receives."""
    order: Order = Order.ANY
    redundant: bool = False
    """Several ranks compute the same element, so their kernels must agree bit for bit."""
    folds: bool = False
    """It reduces by `Fold`, so it is for 16-bit floats only."""


def _one(team: Team) -> int:
    return 1


def _per_rank(team: Team) -> int:
    return team.size


ALGORITHMS: dict[str, dict[str, Algorithm]] = {}
"""By collective, then by name."""


def _add(
    rounds: Callable[[Team, int], Rounds],
    chunks: Callable[[Team], int],
    steps: str,
    traffic: str,
    order: Order = Order.ANY,
    *,
    name: str = "",
    redundant: bool = False,
) -> None:
    """`rounds` is named after its collective, and its module after the algorithm."""
    collective, name = rounds.__name__, name or rounds.__module__.rpartition(".")[2]
    algorithm = Algorithm(collective, name, rounds, chunks, steps, traffic, order, redundant)
    ALGORITHMS.setdefault(collective, {})[name] = algorithm


_add(ring.all_reduce, _per_rank, "2(n-1)", "2S(n-1)/n")
_add(tree.all_reduce, _one, "2 log n", "S log n", Order.RANKS)
_add(double_tree.all_reduce, lambda team: 2, "3 log n", "2S")
_add(recursive_doubling.all_reduce, _one, "log n", "S log n", Order.RANKS, redundant=True)
_add(halving_doubling.all_reduce, lambda team: fold.vertices(team.size), "2 log n", "2S(n-1)/n")
_add(pairwise.all_reduce, _per_rank, "n", "2S(n-1)/n")
_add(linear.all_reduce, _one, "n", "S(n-1)", Order.LEFT_FOLD)
_add(ordered.all_reduce, _per_rank, "2n", "S(2n-1)/n", Order.LEFT_FOLD)
_add(hierarchical.all_reduce, hierarchical.all_reduce_chunks, "2(h+m-2)", "2S(h-1)/h per host")

_add(chain.reduce, _one, "n-1", "S", name="ring")
_add(tree.reduce, _one, "log n", "S log n", Order.RANKS)
_add(linear.reduce, _one, "n-1", "S(n-1)", Order.LEFT_FOLD)
_add(hierarchical.reduce, _one, "h-1 + log m", "S per host")

_add(chain.broadcast, _one, "n-1", "S", name="ring")
_add(tree.broadcast, _one, "log n", "S log n")
_add(linear.broadcast, _one, "1", "S(n-1)")
_add(hierarchical.broadcast, _one, "h-1 + log m", "S per host")

_add(ring.all_gather, _per_rank, "n-1", "S(n-1)/n")
_add(recursive_doubling.all_gather, _per_rank, "log n", "S(n-1)/n")
_add(pairwise.all_gather, _per_rank, "n-1", "S(n-1)/n")
_add(linear.all_gather, _per_rank, "1", "S(n-1)/n")
_add(star.all_gather, _per_rank, "2", "S(n-1)")
_add(hierarchical.all_gather, _per_rank, "h+m-2", "S(h-1)/h per host")

_add(ring.reduce_scatter, _per_rank, "n-1", "S(n-1)/n")
_add(halving_doubling.reduce_scatter, _per_rank, "log n", "S(n-1)/n")
_add(pairwise.reduce_scatter, _per_rank, "n-1", "S(n-1)/n")
_add(ordered.reduce_scatter, _per_rank, "2n", "S", Order.LEFT_FOLD)
_add(hierarchical.reduce_scatter, _per_rank, "h+m-2", "S(h-1)/h per host")

_add(linear.gather, _per_rank, "1", "S(n-1)/n")
_add(tree.gather, _per_rank, "log n", "S(n-1)/n")

_add(linear.scatter, _per_rank, "1", "S(n-1)/n")
_add(tree.scatter, _per_rank, "log n", "S(n-1)/n")

_add(pairwise.all_to_all, _per_rank, "n-1", "S(n-1)/n")
_add(linear.all_to_all, _per_rank, "1", "S(n-1)/n")

_add(chain.scan, _one, "n-1", "S", Order.LEFT_FOLD, name="ring")
_add(recursive_doubling.scan, _one, "log n", "S log n", Order.RANKS)

_add(chain.exscan, _one, "n-1", "2S", Order.LEFT_FOLD, name="ring")
_add(recursive_doubling.exscan, _one, "1 + log(n-1)", "S(1 + log(n-1))", Order.RANKS)

_add(dissemination.barrier, _one, "log n", "0")
_add(tree.barrier, _one, "2 log n", "0")
_add(linear.barrier, _one, "2", "0")


@cache
def folding(collective: str, spread: bool, by_host: bool) -> Algorithm:
    """The algorithm for 16-bit floats, which cannot be asked for by name."""
    if collective.endswith("scan"):
        rounds = partial(direct.prefixes, collective == "scan")
        return Algorithm(collective, "direct", rounds, _one, "1", "S(n-1)", folds=True)
    how = direct.Direct(collective, spread, by_host)
    traffic = "as the ring" if spread else "S(n-1)"
    return Algorithm(collective, "direct", how.rounds, how.chunks, "2", traffic, folds=True)
