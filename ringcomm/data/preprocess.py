"""Tokenizing a corpus with a group of ranks.

The corpus is one row of blocks, and whichever rank is free takes the next. After each round of
blocks, an all-gather of their lengths tells a rank where its tokens go, and it writes them straight
into the shared file. Blocks land in corpus order, so the result does not depend on the ranks.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ringcomm.config import check_integer
from ringcomm.data.encoder import Encoder, Piece, Recipe
from ringcomm.data.format import DataError, Prefix
from ringcomm.data.sources import JsonLines, Source, find_files
from ringcomm.data.tokenizer import locate
from ringcomm.data.writer import Draft

if TYPE_CHECKING:
    from ringcomm.sync import ProcessGroup

_BLOCKS_A_ROUND = 12
"""For each rank. At the end of a round, a rank waits for up to one block of another's."""


class Output(NamedTuple):
    """Sources that make one dataset for each key."""

    prefix: str
    sources: Sequence[Source]


@dataclass(frozen=True)
class Job:
    outputs: Sequence[Output]
    recipe: Recipe
    mark: str = field(default_factory=lambda: secrets.token_hex(4))
    """Tells this run's unfinished files from another's."""

    @property
    def weight(self) -> int:
        return sum(self.weights())

    def weights(self) -> list[int]:
        return [source.weight for output in self.outputs for source in output.sources]

    def prefixes(self) -> list[str]:
        """Of every dataset: for each output, one for each key."""
        return [
            f"{output.prefix}_{key.replace('/', '--')}_document"
            for output in self.outputs
            for key in self.recipe.keys
        ]

    def discard(self, mark: str) -> None:
        for prefix in self.prefixes():
            Draft(prefix, np.dtype(np.int32), mark).discard()


@dataclass
class Total:
    prefix: str
    documents: int = 0
    tokens: int = 0


class _Encoded(NamedTuple):
    number: int
    """Its place among all the blocks of the job."""
    first: int
    """The number of the dataset that the first piece belongs to."""
    pieces: list[Piece]
    weight: int

    def report(self) -> tuple[int, int, list[tuple[list[int], list[int]]], int]:
        """All but the tokens."""
        tables = [(piece.lengths, piece.sequences_per_document) for piece in self.pieces]
        return self.number, self.first, tables, self.weight


def tokenize_corpus(
    group: ProcessGroup,
    inputs: Sequence[Prefix],
    prefix: Prefix,
    tokenizer: Prefix,
    *,
    json_keys: Sequence[str] = ("text",),
    append_eod: bool = False,
    eod_token: str | None = None,
    max_sequence_length: int | None = None,
) -> list[Total]:
    """`ringcomm preprocess --output-prefix` as a collective of a blocking group.

    Returns the prefix and counts of each key's dataset.
    """
    if isinstance(inputs, str | os.PathLike) or isinstance(json_keys, str):
        raise TypeError("inputs and json_keys must be lists")
    if max_sequence_length is not None:
        check_integer("max_sequence_length", max_sequence_length, 1, 1 << 30)
    keys = tuple(dict.fromkeys(json_keys))
    files = _together(group, find_files, [Path(path) for path in inputs])
    found = _together(group, locate, os.fspath(tokenizer))
    output = Output(bare_prefix(os.fspath(prefix), keys), [JsonLines(path) for path in files])
    recipe = Recipe(found, keys, append_eod, eod_token, max_sequence_length)
    return preprocess(group, Job([output], recipe), lambda weight, totals: None)


def bare_prefix(prefix: str, keys: Sequence[str]) -> str:
    """`prefix` without the ending that each dataset's name is about to be given."""
    suffixes = [f"_{key}_document" for key in (*keys, "text")]
    bare = prefix.removesuffix(max(filter(prefix.endswith, suffixes), key=len, default=""))
    if os.path.basename(bare) in ("", ".", ".."):
        raise DataError(
            f"the output prefix {prefix!r} gives the files no name of their own:"
            f" try {os.path.join(bare, 'corpus')!r}"
        )
    return bare


def preprocess(
    group: ProcessGroup, job: Job, progress: Callable[[int, Sequence[Total]], None]
) -> list[Total]:
    """Collective. `progress` is given each round's share of `job.weight`, and the totals so far."""
    weights = _together(group, job.weights)
    mark, expected = group.broadcast_object((job.mark, weights))
    _together(group, _check_same_input, group.rank, weights, expected)
    claims = _Claims(group, f"preprocess/{mark}")
    try:
        encoder = _together(group, Encoder, job.recipe)
        drafts = [Draft(prefix, encoder.dtype, mark) for prefix in job.prefixes()]
        totals = [Total(prefix) for prefix in job.prefixes()]
        own = drafts if group.rank == 0 else []
        _together(group, _each, own, Draft.create)
        with contextlib.closing(_rounds(job, encoder, claims, group.world_size)) as rounds:
            while True:
                mine = _together(group, next, rounds, [], where=lambda: claims.latest)
                if (weight := _place(group, mine, drafts, totals)) is None:
                    break
                progress(weight, totals)
        _together(group, _each, own, Draft.finish, Draft.publish)
        if group.rank == 0:
            group.store.delete(claims.key)
    except BaseException:
        job.discard(mark)
        raise
    return totals


def _check_same_input(rank: int, weights: list[int], expected: list[int]) -> None:
    """Ranks that cut different corpora into blocks would lose some and repeat others."""
    if weights != expected:
        mine, first = (f"{len(each)} of total size {sum(each):,}" for each in (weights, expected))
        raise DataError(
            f"rank {rank} sees other inputs than rank 0 ({mine}, against {first}):"
            " all ranks must read the same files, in the same order"
        )


def _each(drafts: list[Draft], *steps: Callable[[Draft], None]) -> None:
    for step, draft in itertools.product(steps, drafts):
        step(draft)


def _together(
    group: ProcessGroup, step: Callable[..., Any], *args: Any, where: Callable[[], int] = int
) -> Any:
    """Run `step`. If it fails anywhere, every rank raises the error whose `where` is lowest."""
    result = fault = None
    try:
        result = step(*args)
    except (DataError, OSError) as error:
        fault = where(), group.rank, str(error).encode(errors="backslashreplace").decode()
    if faults := list(filter(None, group.all_gather_object(fault))):
        raise DataError(min(faults)[-1])
    return result


class _Claims:
    """Says for each block in turn whether it is this rank's, by a counter that the ranks share."""

    def __init__(self, group: ProcessGroup, key: str) -> None:
        self._store, self.key, self._numbers = group.store, key, itertools.count()
        self.latest = -1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bool:
        number = next(self._numbers)
        if self.latest < number:
            self.latest = self._store.add(self.key, 1) - 1
        return number == self.latest


def _rounds(
    job: Job, encoder: Encoder, claims: _Claims, ranks: int
) -> Generator[list[_Encoded], None, None]:
    """This rank's blocks in each round. It learns that a round is over by taking a later block."""
    end = size = _BLOCKS_A_ROUND * ranks
    mine: list[_Encoded] = []
    for number, output in enumerate(job.outputs):
        for source in output.sources:
            for block in filter(None, source.blocks(claims)):
                while claims.latest >= end:
                    yield mine
                    mine, end = [], end + size
                pieces = encoder.encode(source, block)
                mine.append(_Encoded(claims.latest, number * len(pieces), pieces, block.weight))
    yield mine


def _place(
    group: ProcessGroup, mine: list[_Encoded], drafts: list[Draft], totals: list[Total]
) -> int | None:
    """Write one round's blocks. Returns their weight, or `None` if no rank had any."""
    everyone = group.all_gather_object([block.report() for block in mine])
    reports = sorted(itertools.chain.from_iterable(everyone))
    own, places = {block.number: block.pieces for block in mine}, []
    for block, first, tables, _ in reports:
        for key, (lengths, sequences_per_document) in enumerate(tables):
            draft, total = drafts[first + key], totals[first + key]
            if block in own:
                places.append((draft.bin, total.tokens, own[block][key]))
            if group.rank == 0:
                draft.index(lengths, sequences_per_document)
            total.tokens += sum(lengths)
            total.documents += len(sequences_per_document)
    _together(group, _write, places)
    return sum(weight for *_, weight in reports) if reports else None


def _write(places: list[tuple[Path, int, Piece]]) -> None:
    for path, position, piece in places:
        try:
            with path.open("r+b") as file:
                file.seek(position * piece.tokens.itemsize)
                file.write(piece.tokens.data)
        except FileNotFoundError:
            raise DataError(f"{path.parent} must be one folder that all ranks share") from None
        except OSError as error:
            raise DataError(f"cannot write in {path.parent}: {error.strerror}") from None
