"""A Hugging Face tokenizer, through the `tokenizers` package alone."""

import importlib
import json
from pathlib import Path
from types import ModuleType

import numpy as np

from ringcomm.data.format import DataError, token_dtype
from ringcomm.data.tokenizer_settings import FILES, TokenizerSettings
from ringcomm.errors import ConfigurationError
from ringcomm.support.arrays import Array


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(f"{error}: pip install 'ringcomm[{extra}]'") from None


def locate(name: str) -> Path:
    """The `tokenizer.json` of a folder or of a model on the hub, with its settings beside it."""
    path = Path(name)
    if not path.exists():
        hub = require("huggingface_hub", "data")
        try:
            path = Path(hub.snapshot_download(name, allow_patterns=["tokenizer.json", *FILES]))
        except Exception as error:  # the hub's client has no common base for its errors
            raise DataError(
                f"the tokenizer {name!r} is not a folder, nor could it be downloaded: {error}"
            ) from None
    if path.is_dir() and not (path := path / "tokenizer.json").exists():
        raise DataError(
            f"{name} has no tokenizer.json: write one with transformers'"
            " AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)"
        )
    return path


class Tokenizer:
    """Encodes on the calling thread, and ignores any padding or truncation in the file."""

    def __init__(self, path: Path, add_special_tokens: bool = True) -> None:
        self._path, self._settings = path, TokenizerSettings(path)
        self._options = {"add_special_tokens": add_special_tokens}
        tokenizers = require("tokenizers", "data")
        self._compiled = hasattr(tokenizers, "CompiledTokenizer")  # 1.0; transformers pins 0.x
        try:
            description = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
            self._settings.override(description)
            self._inner = tokenizers.Tokenizer.from_str(json.dumps(description))
            added = self._settings.added_tokens(description)
            self._inner.add_tokens([tokenizers.AddedToken(**token) for token in added])
            if self._compiled:
                self._inner = self._inner.compile()
                self._options["encode_special_tokens"] = self._settings.split_special_tokens
            else:
                self._inner.encode_special_tokens = self._settings.split_special_tokens
        except Exception as error:  # 0.x raises the base class
            raise DataError(f"{path} is not a tokenizer: {error}") from None
        self.vocab_size: int = max(self._inner.get_vocab().values(), default=0) + 1
        self.dtype = token_dtype(self.vocab_size)

    def encode(self, text: str) -> Array:
        encoding = self._inner.encode(text, **self._options)
        if self._compiled:
            return np.from_dlpack(encoding.ids_dlpack)
        return np.array(encoding.ids, np.int64)

    def end_of_document(self, token: str | None) -> int:
        """The id of `token`, or else of the end-of-sequence token that the settings name."""
        named = self._settings.end_of_sequence() if token is None else token
        found = self._inner.token_to_id(named) if isinstance(named, str) else named
        if type(found) is not int or not 0 <= found < self.vocab_size:
            fault = "names no end-of-sequence token" if named is None else f"has no {named!r}"
            raise DataError(f"the tokenizer {self._path} {fault}: choose one with --eod-token")
        return found
