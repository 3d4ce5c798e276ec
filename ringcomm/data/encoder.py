"""From one block of records to its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ringcomm.data.format import DataError
from ringcomm.data.sources import Block, Source
from ringcomm.data.tokenizer import Tokenizer
from ringcomm.support.arrays import Array


@dataclass(frozen=True)
class EncoderSettings:
    tokenizer: Path
    keys: Sequence[str] = ("text",)
    append_eod: bool = False
    eod_token: str | None = None
    max_sequence_length: int | None = None
    add_special_tokens: bool = True
    skip_bad_lines: bool = False


@dataclass
class Tokenized:
    """What one key of one block adds to a dataset."""

    tokens: Array
    lengths: list[int]
    sequences_per_document: list[int]


class Skipped(NamedTuple):
    """The bad lines of one block."""

    lines: int
    first: str | None
    """Where and why. Finding a line's number is slow, so an encoder says this only once."""


class Encoder:
    def __init__(self, settings: EncoderSettings) -> None:
        self._settings = settings
        self._tokenizer = Tokenizer(settings.tokenizer, settings.add_special_tokens)
        self.dtype = self._tokenizer.dtype
        ends = settings.append_eod or settings.eod_token is not None
        self._eod = self._tokenizer.end_of_document(settings.eod_token) if ends else None
        self._has_skipped = False

    def encode(self, source: Source, block: Block) -> tuple[list[Tokenized], Skipped]:
        """The tokens of each key. A bad line is skipped for all keys, or else raises."""
        keys, rows, skipped, first = self._settings.keys, [], 0, None
        for position, record in enumerate(block.records):
            try:
                if (document := source.parse(record)) is not None:
                    rows.append([self._sequences(document, key) for key in keys])
            except ValueError as error:
                if not self._has_skipped:
                    first = f"{source.locate(block, position)}: {error}"
                if not self._settings.skip_bad_lines:
                    raise DataError(first) from None
                self._has_skipped, skipped = True, skipped + 1
        columns = [self._join([row[n] for row in rows]) for n in range(len(keys))]
        return columns, Skipped(skipped, first)

    def _sequences(self, document: dict[str, Any], key: str) -> list[Array]:
        if key not in document:
            raise ValueError(f"there is no key {key!r}, only {list(document)[:10]}")
        value, sequences = document[key], []
        for text in value if isinstance(value, list) else (value,):
            if not isinstance(text, str):
                found = "null" if text is None else type(text).__name__
                raise ValueError(
                    f"{key!r} must be a string or a list of strings, but holds {found}"
                )
            if text and len(tokens := self._encode(text)):
                sequences.append(tokens[: self._settings.max_sequence_length])
        return sequences

    def _encode(self, text: str) -> Array:
        try:
            return self._tokenizer.encode(text)
        except Exception as error:
            text.encode()  # half a surrogate pair is the usual cause, and this says it better
            raise ValueError(f"the tokenizer failed: {error}") from None

    def _join(self, documents: list[list[Array]]) -> Tokenized:
        eod = np.array([] if self._eod is None else [self._eod], np.int64)
        parts = [eod[:0]]
        lengths: list[int] = []
        for sequences in filter(None, documents):
            parts += (*sequences, eod)
            lengths += map(len, sequences)
            lengths[-1] += len(eod)
        tokens = np.concatenate(parts)
        if len(tokens) and tokens.max() > np.iinfo(self.dtype).max:
            raise DataError(f"the tokenizer gave the token {tokens.max()}, beyond its vocabulary")
        return Tokenized(tokens.astype(self.dtype), lengths, list(map(len, documents)))
