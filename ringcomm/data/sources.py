"""Corpora, cut into blocks at the same offsets by every rank, so that each can take its own."""

import codecs
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from ringcomm.data.compressed import decompressed
from ringcomm.data.format import DataError
from ringcomm.data.tokenizer import require
from ringcomm.errors import DistributedError
from ringcomm.support import limits

BLOCK_BYTES = limits.MIB
BLOCK_ROWS = 500
IS_AN_ARRAY = "is one JSON array, not one object a line: convert it with `jq -c '.[]'`"
_ARRAY = re.compile(rb'\s*\[\s*[{"\]]')
_SAMPLE_BYTES = 4 * limits.KIB


class Block(NamedTuple):
    number: int
    """Its index in its source."""
    records: Sequence[Any]
    """Still to be parsed."""
    size: int
    """Its part of the source's `size`, for showing progress."""


class Source(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def size(self) -> int: ...

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        """Take one flag for each block, and yield the block if it is true, or else `None`."""

    def parse(self, record: Any) -> dict[str, Any] | None:
        """`None` for a record that is no document. Raises `ValueError` for a bad one."""

    def locate(self, block: Block, position: int) -> str:
        """Where a record is, in words. It may be slow."""


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DistributedError:
        raise
    except Exception as error:  # each format's library has its own kinds
        raise DataError(f"{path} cannot be read: {error}") from None


@dataclass(frozen=True)
class JsonLines:
    """One JSON object a line, plain or compressed. A block ends at a line's end."""

    path: Path

    @property
    def label(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        with _reading(self.path), self.path.open("rb") as raw, decompressed(raw) as file:
            if is_array(file):
                raise DataError(f"{self.path} {IS_AN_ARRAY}")
            yield from _cut(file, raw, is_mine)

    def parse(self, record: bytes) -> dict[str, Any] | None:
        try:
            line = record.removeprefix(codecs.BOM_UTF8).decode()
            if not line or line.isspace():
                return None
            document = json.loads(line)
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {error.start + 1} is not UTF-8: save it as UTF-8") from None
        except json.JSONDecodeError as error:
            raise ValueError(
                f"expected one JSON object a line, but at column {error.colno}: {error.msg}"
            ) from None
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        if not isinstance(document, dict):
            raise ValueError(f"expected one JSON object a line, not {type(document).__name__}")
        return document

    def locate(self, block: Block, position: int) -> str:
        earlier = itertools.islice(self.blocks(itertools.repeat(True)), block.number)
        return f"{self.path}:{sum(len(b.records) for b in earlier if b) + position + 1}"


def is_array(file: Any) -> bool:
    """Whether a file starts as one JSON array, and not as lines of which the first is a list."""
    start = file.peek(_SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
    first, _, rest = start.strip().partition(b"\n")
    return bool(_ARRAY.match(start)) and not (first.strip().endswith(b"]") and rest)


def _cut(file: Any, raw: BinaryIO, is_mine: Iterator[bool]) -> Iterator[Block | None]:
    number = start = 0
    while file.peek(1):
        if next(is_mine):
            lines = (file.read(BLOCK_BYTES) + file.readline()).splitlines()
            yield Block(number, lines, raw.tell() - start)
        else:
            if file.seekable():
                file.seek(BLOCK_BYTES, os.SEEK_CUR)
            else:
                file.read(BLOCK_BYTES)
            file.readline()
            yield None
        number, start = number + 1, raw.tell()


@dataclass(frozen=True)
class Parquet:
    """A Parquet file, of which only the columns `keys` are read. A record is a numbered row."""

    path: Path
    keys: Sequence[str]

    @property
    def label(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        parquet = require("pyarrow.parquet", "data")
        with _reading(self.path), parquet.ParquetFile(self.path) as file:
            _check_columns(self.label, self.keys, file.schema_arrow.names)
            end, rows, size = 0, file.metadata.num_rows, self.size
            batches = file.iter_batches(BLOCK_ROWS, columns=list(self.keys), use_threads=False)
            for number, batch in enumerate(batches):
                start, end = end, end + len(batch)
                if next(is_mine):
                    records = list(enumerate(batch.to_pylist(), start))
                    yield Block(number, records, size * end // rows - size * start // rows)
                else:
                    yield None

    def parse(self, record: tuple[int, dict[str, Any]]) -> dict[str, Any]:
        return record[1]

    def locate(self, block: Block, position: int) -> str:
        return f"{self.path}, row {block.records[position][0]}"


def _check_columns(label: str, keys: Sequence[str], columns: list[str]) -> None:
    if missing := [key for key in keys if key not in columns]:
        raise DataError(f"{label} has no column {missing[0]!r}, only {columns}")


@dataclass(frozen=True)
class Rows:
    """One split of a Hugging Face dataset, which is memory-mapped."""

    label: str
    dataset: Any

    @property
    def size(self) -> int:
        return len(self.dataset)

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        for number, start in enumerate(range(0, self.size, BLOCK_ROWS)):
            if next(is_mine):
                columns = self.dataset[start : start + BLOCK_ROWS]
                values = zip(*columns.values(), strict=True)
                rows = [dict(zip(columns, row, strict=True)) for row in values]
                yield Block(number, rows, len(rows))
            else:
                yield None

    def parse(self, record: dict[str, Any]) -> dict[str, Any]:
        return record

    def locate(self, block: Block, position: int) -> str:
        return f"{self.label}, row {block.number * BLOCK_ROWS + position}"


def load_rows(
    dataset: str, subset: str | None, split: str, keys: Sequence[str], limit: int | None
) -> Rows:
    """A split from the hub, from a folder of data files, or from a `save_to_disk` folder."""
    datasets = require("datasets", "datasets")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local folder's use
    label = f"{dataset}, split {split}"
    try:
        if Path(dataset, "dataset_dict.json").exists():
            rows = datasets.load_from_disk(dataset)[split]
        elif Path(dataset, "state.json").exists():
            rows = datasets.load_from_disk(dataset)
        else:
            # A bare name such as "parquet" would mean all files of that format below this folder.
            path = os.path.abspath(dataset) if os.path.isdir(dataset) else dataset
            rows = datasets.load_dataset(path, subset, split=split)
    except Exception as error:  # as many kinds as it has file formats and transports
        raise DataError(f"{label} cannot be loaded: {error.__cause__ or error}") from None
    _check_columns(label, keys, rows.column_names)
    rows = rows.select_columns(list(keys)).with_format(None)
    return Rows(label, rows if limit is None else rows.select(range(min(limit, len(rows)))))
