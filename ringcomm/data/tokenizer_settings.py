"""The files beside a `tokenizer.json`, read as transformers' `AutoTokenizer` reads them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringcomm.data.format import DataError

FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "added_tokens.json")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_OVERRIDES = [
    # The setting, and the part of the tokenizer, its type and its field that the setting replaces.
    ("add_prefix_space", "pre_tokenizer", "ByteLevel", "add_prefix_space"),
    ("do_lower_case", "normalizer", "BertNormalizer", "lowercase"),
    ("strip_accents", "normalizer", "BertNormalizer", "strip_accents"),
    ("tokenize_chinese_chars", "normalizer", "BertNormalizer", "handle_chinese_chars"),
]


class TokenizerSettings:
    def __init__(self, tokenizer: Path) -> None:
        self._files = [_read(tokenizer.with_name(name)) for name in FILES]
        self._config, special_tokens, _, self._legacy_tokens = self._files
        if "added_tokens_decoder" in self._config:  # it replaces the two older files
            self._legacy_tokens = {}
        else:
            self._config = self._config | special_tokens
        self.split_special_tokens = bool(self._config.get("split_special_tokens"))

    def override(self, description: dict[str, Any]) -> None:
        """Change the content of `tokenizer.json` as a model's own tokenizer class would."""
        if self._config.get("tokenizer_class") not in _GENERIC_CLASSES:
            for setting, part, kind, field in _OVERRIDES:
                if setting in self._config and (description.get(part) or {}).get("type") == kind:
                    description[part][field] = self._config[setting]

    def added_tokens(self, description: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Arguments for an `AddedToken`, for each token to add, in the order of their ids."""
        known = {token["content"] for token in description.get("added_tokens", ())}
        special = [_token(each) | {"special": True} for each in self._special_tokens()]
        numbered = self._config.get("added_tokens_decoder", {})
        for number in sorted(numbered, key=int):
            known.add(numbered[number]["content"])
            yield _token(numbered[number])
        by_content = {token["content"]: token for token in special}
        legacy = sorted(self._legacy_tokens, key=self._legacy_tokens.__getitem__)
        for token in [*(by_content.get(text, _token(text)) for text in legacy), *special]:
            if token["content"] not in known:
                known.add(token["content"])
                yield token

    def _special_tokens(self) -> list[Any]:
        config = self._config
        others = [name for name in config if name.endswith("_token") and name not in _NAMED]
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        tokens = [config.get(name) for name in (*_NAMED, *others)]
        tokens += extra.values() if isinstance(extra, dict) else extra
        return [token for token in tokens if token and isinstance(token, str | dict)]

    def end_of_sequence(self) -> str | int | None:
        for settings in (self._config, *self._files[1:3]):
            match settings:
                case {"eos_token": str(token) | {"content": str(token)}}:
                    return token
                case {"eos_token_id": int(number) | [int(number), *_]}:
                    return number
        return None


def _token(token: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(token, str):
        return {"content": token}
    return {name: token[name] for name in ("content", *_FLAGS) if name in token}


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise DataError(f"{path} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise DataError(f"{path} must hold a JSON object, not {type(settings).__name__}")
    return settings
