"""Tokenizing a corpus with a group of ranks.

The corpus is one row of blocks, dealt round the ranks. In each round every rank has one block's
tokens; an all-gather of their lengths tells it where they go, and it writes them straight into the
shared file. Blocks land in corpus order, so the result does not depend on the number of ranks.
A rank encodes a few blocks ahead on a thread, and so does not idle while a slower one catches up.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ringcomm.config import check_integer
from ringcomm.data.encoder import Encoder, Piece, Recipe
from ringcomm.data.format import DataError, Prefix
from ringcomm.data.sources import JsonLines, Source, find_files
from ringcomm.data.tokenizer import locate
from ringcomm.data.writer import Draft

if TYPE_CHECKING:
    from ringcomm.sync import ProcessGroup

_BLOCKS_AHEAD = 6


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
        return sum(source.weight for output in self.outputs for source in output.sources)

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
    first: int
    """The number of the dataset that the first piece belongs to."""
    pieces: list[Piece]
    weight: int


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
    mark = group.broadcast_object(job.mark)
    try:
        encoder = _together(group, Encoder, job.recipe)
        drafts = [Draft(prefix, encoder.dtype, mark) for prefix in job.prefixes()]
        totals = [Total(prefix) for prefix in job.prefixes()]
        own = drafts if group.rank == 0 else []
        _together(group, _each, own, Draft.create)
        with contextlib.closing(_ahead(_encode(job, encoder, group))) as blocks:
            while (weight := _round(group, blocks, drafts, totals)) is not None:
                progress(weight, totals)
        _together(group, _each, own, Draft.finish, Draft.publish)
    except BaseException:
        job.discard(mark)
        raise
    return totals


def _each(drafts: list[Draft], *steps: Callable[[Draft], None]) -> None:
    for step, draft in itertools.product(steps, drafts):
        step(draft)


def _together(group: ProcessGroup, step: Callable[..., Any], *args: Any) -> Any:
    """Run `step`. If it fails anywhere, every rank raises the lowest such rank's error."""
    result = fault = None
    try:
        result = step(*args)
    except (DataError, OSError) as error:
        fault = str(error).encode(errors="backslashreplace").decode()
    if fault := next(filter(None, group.all_gather_object(fault)), None):
        raise DataError(fault)
    return result


def _encode(job: Job, encoder: Encoder, group: ProcessGroup) -> Generator[_Encoded, None, None]:
    turns = (number % group.world_size == group.rank for number in itertools.count())
    for number, output in enumerate(job.outputs):
        for source in output.sources:
            for block in filter(None, source.blocks(turns)):
                pieces = encoder.encode(source, block)
                yield _Encoded(number * len(pieces), pieces, block.weight)


def _ahead(blocks: Iterator[_Encoded]) -> Generator[_Encoded | None, None, None]:
    """`blocks`, computed early on a thread, and then `None` for ever."""
    pool = ThreadPoolExecutor(1, "ringcomm-encode")
    try:
        queue = deque(pool.submit(next, blocks, None) for _ in range(_BLOCKS_AHEAD))
        while True:
            queue.append(pool.submit(next, blocks, None))
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _round(
    group: ProcessGroup, blocks: Iterator[_Encoded | None], drafts: list[Draft], totals: list[Total]
) -> int | None:
    """Place one block from each rank. Returns their weight, or `None` if there were none left."""
    mine = _together(group, next, blocks) or _Encoded(0, [], 0)
    tables = [(piece.lengths, piece.sequences_per_document) for piece in mine.pieces]
    reports = group.all_gather_object((mine.first, tables, mine.weight))
    places = []
    for rank, (first, theirs, _) in enumerate(reports):
        for number, (lengths, sequences_per_document) in enumerate(theirs, first):
            draft, total = drafts[number], totals[number]
            if rank == group.rank:
                places.append((draft.bin, total.tokens, mine.pieces[number - first]))
            if group.rank == 0:
                draft.index(lengths, sequences_per_document)
            total.tokens += sum(lengths)
            total.documents += len(sequences_per_document)
    _together(group, _write, places)
    return sum(weight for *_, weight in reports) if any(t for _, t, _ in reports) else None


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
