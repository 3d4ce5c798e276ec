"""The algorithms of the slots executor, for ranks that share memory.

Every rank has a *slot* that all the others can read. An algorithm is a list of *supersteps*. In
each, a rank first *puts* chunks in its slot. All ranks then pass a barrier, and each *gets* what it
needs straight from the slots of the others. Every rank of a call runs the same number of them.

The buffers and chunks are those of `steps`. Every reduction is a left fold in rank order, so these
algorithms are deterministic.

Origin: the bulk-synchronous model (Valiant, 1990); the one-shot and two-shot all-reduce of GPU
libraries. Cost: one barrier for each superstep and segment.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ringcomm.algorithms.steps import Buffer, Span

_INPUT, _OUTPUT = Span(Buffer.INPUT), Span(Buffer.OUTPUT)


class Operand(NamedTuple):
    """A chunk that `rank` has put; or, with no rank, one of this rank's own."""

    rank: int | None
    span: Span


class Get(NamedTuple):
    """`into` becomes the left fold of `sources`. With one source, that is a copy."""

    into: Span
    sources: Sequence[Operand]


class Superstep(NamedTuple):
    puts: Sequence[Span]
    gets: Sequence[Get]
    width: int = 1
    """How many chunks a slot has room for. Chunk c lies in place c modulo this."""


def chunks(collective: str, size: int, two_shot: bool) -> int:
    """How many chunks the algorithm cuts the array into."""
    per_rank = two_shot or collective in ("all_gather", "gather", "reduce_scatter")
    return size if per_rank else 1


def supersteps(
    collective: str, size: int, rank: int, root: int = 0, two_shot: bool = False
) -> list[Superstep]:
    """With `two_shot`, each rank of an all-reduce reduces one chunk, and then shares it."""
    everyone = range(size)
    match collective:
        case "barrier":
            return [Superstep([], [])]
        case "broadcast" if rank == root:
            return [Superstep([_OUTPUT], [])]
        case "broadcast":
            return [Superstep([], [Get(_OUTPUT, [Operand(root, _OUTPUT)])])]
        case "all_gather":
            return [Superstep([Span(Buffer.INPUT, rank)], _collect(everyone, rank, Buffer.INPUT))]
        case "gather" if rank == root:
            return [Superstep([], _collect(everyone, rank, Buffer.INPUT))]
        case "gather":
            return [Superstep([Span(Buffer.INPUT, rank)], [])]
        case "all_reduce" if two_shot:
            others = [each for each in everyone if each != rank]
            sharing = Superstep([Span(Buffer.OUTPUT, rank)], _collect(others, rank, Buffer.OUTPUT))
            return [_reduce_scatter(size, rank), sharing]
        case "all_reduce":
            return [Superstep([_INPUT], [_fold(everyone, rank, 0)])]
        case "reduce" if rank == root:
            return [Superstep([_INPUT] * (rank >= 2), [_fold(everyone, rank, 0)])]
        case "reduce":
            return [Superstep([_INPUT], [])]
        case "reduce_scatter":
            return [_reduce_scatter(size, rank)]
        case "scan" | "exscan":
            before = range(rank + (collective == "scan"))
            return [Superstep([_INPUT], [_fold(before, rank, 0)] if before else [])]
    raise ValueError(f"{collective} has no supersteps")


def _fold(ranks: Iterable[int], rank: int, chunk: int) -> Get:
    """A rank reads its own operand in place only if it is one of the first two.

    By a later turn the partial result may have overwritten it, so it must have been put.
    """
    span = Span(Buffer.INPUT, chunk)
    sources = [Operand(None if each == rank < 2 else each, span) for each in ranks]
    return Get(Span(Buffer.OUTPUT, chunk), sources)


def _reduce_scatter(size: int, rank: int) -> Superstep:
    puts = [Span(Buffer.INPUT, chunk) for chunk in range(size) if chunk != rank or rank >= 2]
    return Superstep(puts, [_fold(range(size), rank, rank)], size if size > 2 else 1)


def _collect(ranks: Iterable[int], rank: int, buffer: Buffer) -> list[Get]:
    """Each rank's chunk of `buffer`, to the same chunk of the output."""
    return [
        Get(
            Span(Buffer.OUTPUT, each), [Operand(None if each == rank else each, Span(buffer, each))]
        )
        for each in ranks
    ]
