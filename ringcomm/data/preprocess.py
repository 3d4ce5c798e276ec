"""Tokenizing a corpus with a group of ranks.

The corpus is a sequence of blocks, and whichever rank is free takes the next. After each batch of
blocks, an all-gather of their lengths tells a rank where its tokens go, and it writes them straight
into the shared file. Blocks are in corpus order, so the result does not depend on the ranks.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ringcomm.config import check_range
from ringcomm.data.encoder import Encoder, EncoderSettings, Skipped, Tokenized
from ringcomm.data.files import find_files
from ringcomm.data.format import DataError, Prefix
from ringcomm.data.sources import Source
from ringcomm.data.tokenizer import locate
from ringcomm.data.writer import PendingDataset
from ringcomm.support.files import write_range

if TYPE_CHECKING:
    from ringcomm.sync import ProcessGroup

_BLOCKS_IN_A_BATCH = 12
"""For each rank. A larger batch makes the wait for the slowest rank's last block matter less."""


class Output(NamedTuple):
    """Sources that make one dataset for each key."""

    prefix: str
    sources: Sequence[Source]


@dataclass(frozen=True)
class Corpus:
    outputs: Sequence[Output]
    settings: EncoderSettings
    run_id: str = field(default_factory=lambda: secrets.token_hex(4))
    """Tells this run's unfinished files from another's."""

    @property
    def size(self) -> int:
        return sum(self.sizes())

    def sizes(self) -> list[int]:
        return [source.size for _, source in self.sources()]

    def sources(self) -> list[tuple[int, Source]]:
        """In order, each with the index of its output."""
        return [(n, source) for n, output in enumerate(self.outputs) for source in output.sources]

    def prefixes(self) -> list[str]:
        """Of every dataset: for each output, one for each key."""
        return [
            f"{output.prefix}_{key.replace('/', '--')}_document"
            for output in self.outputs
            for key in self.settings.keys
        ]

    def discard(self, run_id: str) -> None:
        for prefix in self.prefixes():
            PendingDataset(prefix, np.dtype(np.int32), run_id).discard()


@dataclass
class Total:
    prefix: str
    documents: int = 0
    tokens: int = 0
    bad_lines: int = 0
    """How many were skipped."""
    first_bad_line: str | None = None
    empty_inputs: list[str] = field(default_factory=list)
    """The inputs that gave no document."""


class _Encoded(NamedTuple):
    number: int
    """Its index among all the blocks of the corpus."""
    first: int
    """The number of the dataset that the first column belongs to."""
    columns: list[Tokenized]
    skipped: Skipped
    size: int
    source: int
    """Its source's index among all those of the corpus."""

    def report(self) -> tuple[Any, ...]:
        """All but the tokens."""
        tables = [(column.lengths, column.sequences_per_document) for column in self.columns]
        return self.number, self.first, tables, tuple(self.skipped), self.size, self.source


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
    add_special_tokens: bool = True,
    skip_bad_lines: bool = False,
) -> list[Total]:
    """`ringcomm preprocess --output-prefix` as a collective of a blocking group.

    Returns the prefix and counts of each key's dataset. Rank 0 logs a warning for each file that
    it finds in a folder and does not read, and for each input that has no documents.
    """
    if isinstance(inputs, str | os.PathLike) or isinstance(json_keys, str):
        raise TypeError("inputs and json_keys must be lists")
    if max_sequence_length is not None:
        check_range("max_sequence_length", max_sequence_length, 1, 1 << 30)
    keys = tuple(dict.fromkeys(json_keys))
    if not keys:
        raise ValueError("json_keys is empty")
    files, skipped = _run_on_all(group, find_files, [Path(path) for path in inputs], keys)
    for line in skipped if group.rank == 0 else ():
        logging.getLogger("ringcomm").warning("skipped %s", line)
    found = _run_on_all(group, locate, os.fspath(tokenizer))
    output = Output(bare_prefix(os.fspath(prefix), keys), files)
    settings = EncoderSettings(
        found, keys, append_eod, eod_token, max_sequence_length, add_special_tokens, skip_bad_lines
    )
    totals = preprocess(group, Corpus([output], settings), lambda size, totals: None)
    for label in totals[0].empty_inputs if group.rank == 0 else ():
        logging.getLogger("ringcomm").warning("%s has no documents", label)
    return totals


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
    group: ProcessGroup, corpus: Corpus, progress: Callable[[int, Sequence[Total]], None]
) -> list[Total]:
    """Collective. `progress` gets each batch's share of `corpus.size`, and the totals so far."""
    sizes = _run_on_all(group, corpus.sizes)
    run_id, expected = group.broadcast_object((corpus.run_id, sizes))
    _run_on_all(group, _check_same_input, group.rank, sizes, expected)
    queue = _WorkQueue(group, f"preprocess/{run_id}")
    try:
        encoder = _run_on_all(group, Encoder, corpus.settings)
        datasets = [PendingDataset(prefix, encoder.dtype, run_id) for prefix in corpus.prefixes()]
        totals = [Total(prefix) for prefix in corpus.prefixes()]
        filled: set[int] = set()
        own = datasets if group.rank == 0 else []
        _run_on_all(group, _each, own, PendingDataset.create)
        with contextlib.closing(_batches(corpus, encoder, queue, group.world_size)) as batches:
            while True:
                mine = _run_on_all(group, next, batches, [], where=lambda: queue.latest)
                if (size := _write_batch(group, mine, datasets, totals, filled)) is None:
                    break
                progress(size, totals)
        _note_empty_inputs(corpus, filled, totals)
        for total in totals:
            if total.bad_lines and not any(each.documents for each in totals):
                raise DataError(f"every line is bad; the first is {total.first_bad_line}")
        _run_on_all(group, _each, own, PendingDataset.finish, PendingDataset.publish)
        if group.rank == 0:
            group.store.delete(queue.key)
    except BaseException:
        corpus.discard(run_id)
        raise
    return totals


def _note_empty_inputs(corpus: Corpus, filled: set[int], totals: list[Total]) -> None:
    keys = len(corpus.settings.keys)
    for index, (output, source) in enumerate(corpus.sources()):
        for total in () if index in filled else totals[output * keys : (output + 1) * keys]:
            total.empty_inputs.append(source.label)


def _check_same_input(rank: int, sizes: list[int], expected: list[int]) -> None:
    """Ranks that cut different corpora into blocks would lose some and repeat others."""
    if sizes != expected:
        mine, first = (f"{len(each)} of total size {sum(each):,}" for each in (sizes, expected))
        raise DataError(
            f"rank {rank} sees other inputs than rank 0 ({mine}, against {first}):"
            " all ranks must read the same files, in the same order"
        )


def _each(datasets: list[PendingDataset], *steps: Callable[[PendingDataset], None]) -> None:
    for step, dataset in itertools.product(steps, datasets):
        step(dataset)


def _run_on_all(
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


class _WorkQueue:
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


def _batches(
    corpus: Corpus, encoder: Encoder, queue: _WorkQueue, ranks: int
) -> Generator[list[_Encoded], None, None]:
    """This rank's blocks of each batch. A batch is over when the rank takes a block past it."""
    end = step = _BLOCKS_IN_A_BATCH * ranks
    mine: list[_Encoded] = []
    for index, (number, source) in enumerate(corpus.sources()):
        for block in filter(None, source.blocks(queue)):
            while queue.latest >= end:
                yield mine
                mine, end = [], end + step
            columns, skipped = encoder.encode(source, block)
            first = number * len(columns)
            mine.append(_Encoded(queue.latest, first, columns, skipped, block.size, index))
    yield mine


def _write_batch(
    group: ProcessGroup,
    mine: list[_Encoded],
    datasets: list[PendingDataset],
    totals: list[Total],
    filled: set[int],
) -> int | None:
    """Write one batch's blocks. Returns their size, or `None` if no rank had any.

    The numbers of the sources that gave a document are added to `filled`.
    """
    everyone = group.all_gather_object([block.report() for block in mine])
    reports = sorted(itertools.chain.from_iterable(everyone))
    own, writes = {block.number: block.columns for block in mine}, []
    for block, first, tables, (bad_lines, first_bad_line), _, source in reports:
        for key, (lengths, sequences_per_document) in enumerate(tables):
            dataset, total = datasets[first + key], totals[first + key]
            if block in own:
                writes.append((dataset.bin, total.tokens, own[block][key]))
            if group.rank == 0:
                dataset.index(lengths, sequences_per_document)
            if sequences_per_document:
                filled.add(source)
            total.tokens += sum(lengths)
            total.documents += len(sequences_per_document)
            total.bad_lines += bad_lines
            total.first_bad_line = total.first_bad_line or first_bad_line
    _run_on_all(group, _write, writes)
    return sum(size for *_, size, _ in reports) if reports else None


def _write(writes: list[tuple[Path, int, Tokenized]]) -> None:
    for path, position, column in writes:
        try:
            write_range(path, position * column.tokens.itemsize, column.tokens.data)
        except FileNotFoundError:
            raise DataError(f"{path.parent} must be one folder that all ranks share") from None
        except OSError as error:
            raise DataError(f"cannot write in {path.parent}: {error.strerror}") from None
