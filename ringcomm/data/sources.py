"""Corpora, cut into blocks at the same offsets by every rank, so that each can take its own."""

import codecs
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ringcomm.data.format import DataError
from ringcomm.data.tokenizer import require
from ringcomm.support import limits

BLOCK_BYTES = limits.MIB
BLOCK_ROWS = 500
_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Block(NamedTuple):
    number: int
    """Its index in its source."""
    records: Sequence[Any]
    """Still to be parsed."""
    size: int
    """Its part of the source's `size`, for showing progress."""


class Source(Protocol):
    @property
    def size(self) -> int: ...

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        """Take one flag for each block, and yield the block if it is true, or else `None`."""

    def parse(self, record: Any) -> dict[str, Any] | None:
        """`None` for a record that is no document. Raises `ValueError` for a bad one."""

    def locate(self, block: Block, position: int) -> str:
        """Where a record is, in words. It may be slow."""


@dataclass(frozen=True)
class JsonLines:
    """A file of one JSON object a line. A block ends at the first line end past its size."""

    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def blocks(self, is_mine: Iterator[bool]) -> Iterator[Block | None]:
        try:
            with self.path.open("rb") as raw:
                zipped = self.path.suffix.lower() == ".gz"
                yield from _cut(gzip.GzipFile(fileobj=raw) if zipped else raw, raw, is_mine)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{self.path} cannot be read: {error}") from None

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


def _cut(
    file: gzip.GzipFile | io.BufferedReader, raw: io.BufferedReader, is_mine: Iterator[bool]
) -> Iterator[Block | None]:
    number = start = 0
    while file.peek(1):
        if next(is_mine):
            lines = (file.read(BLOCK_BYTES) + file.readline()).splitlines()
            yield Block(number, lines, raw.tell() - start)
        else:
            file.seek(BLOCK_BYTES, os.SEEK_CUR)
            file.readline()
            yield None
        number, start = number + 1, raw.tell()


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


def find_files(paths: Sequence[Path]) -> list[Path]:
    """The files themselves, and for a folder the JSON Lines files below it, sorted."""
    files = []
    for path in paths:
        if path.is_dir():
            files += _files_below(path)
        elif path.is_file():
            files.append(path)
        else:
            raise DataError(f"{path} {'is not a regular file' if path.exists() else 'is missing'}")
    return files


def _files_below(folder: Path) -> list[Path]:
    """A plain `.json` beside real JSON Lines files is metadata, not corpus."""
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    ]
    if not found:
        raise DataError(f"{folder} holds no {', '.join(_SUFFIXES)} files, plain or gzipped")
    return [path for path in found if path.suffix.lower() != ".json"] or found


def output_names(files: Sequence[Path]) -> list[str]:
    """A name for each file: its stem; or, where two share one, as much of the path as differs."""
    whole = [Path(os.path.abspath(path)) for path in files]
    common = os.path.commonpath([path.parent for path in whole])
    paths = ["--".join(path.relative_to(common).parts) for path in whole]
    for names in ([_stem(path.name) for path in whole], list(map(_stem, paths)), paths):
        if len({name.casefold() for name in names}) == len(names):
            return names
    raise DataError(f"{max(paths, key=paths.count)} is given twice, so its outputs would collide")


def _stem(name: str) -> str:
    return Path(Path(name).stem if name.lower().endswith(".gz") else name).stem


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
            rows = datasets.load_dataset(dataset, subset, split=split)
    except Exception as error:  # as many kinds as it has file formats and transports
        raise DataError(f"{label} cannot be loaded: {error.__cause__ or error}") from None
    if missing := [key for key in keys if key not in rows.column_names]:
        raise DataError(f"{label} has no column {missing[0]!r}, only {rows.column_names}")
    rows = rows.select_columns(list(keys)).with_format(None)
    return Rows(label, rows if limit is None else rows.select(range(min(limit, len(rows)))))
