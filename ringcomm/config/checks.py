"""Reading settings from text, and refusing a bad value with an error that names the setting."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from ringcomm.config.backend import Backend
from ringcomm.errors import ConfigurationError

T = TypeVar("T")
Parsers = Mapping[str, Callable[[str], object]]
_GENERATED = "generated-"


class HasParameters(Protocol):
    """What the settings of one backend are read from: a `BackendConfig`."""

    backend: Backend
    tcp_port: int
    parameters: dict[str, str]


def parse_flag(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def parse_setting(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigurationError(f"{name}={text!r} is not valid: {error}") from None


def parse_parameters(parameters: Mapping[str, str], prefix: str, known: Parsers) -> dict[str, Any]:
    """The values of the parameters that start with `prefix`, by the rest of their names."""
    ours = [name for name in parameters if name.startswith(prefix)]
    refuse_unknown("parameter", ours, (prefix + name for name in known))
    return {
        name: parse_setting(prefix + name, str(parameters[prefix + name]), parse)
        for name, parse in known.items()
        if prefix + name in ours
    }


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigurationError(f"{name} must be True or False, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    if value is True or not (isinstance(value, int | float) and value > 0):
        raise ConfigurationError(f"{name} must be a positive number, not {value!r}")


def generate_token() -> str:
    """A token for a job whose user has given none."""
    return _GENERATED + os.urandom(32).hex()


def is_generated(token: str | None) -> bool:
    """Whether a launcher has made the token, which no other job can then know."""
    return (token or "").startswith(_GENERATED)


def check_token(token: object) -> None:
    if token is not None and not (isinstance(token, str) and token):
        raise ConfigurationError("token must be a string that is not empty")


def check_range(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ConfigurationError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def refuse_unknown(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    known = sorted(known)
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(known)}"
            raise ConfigurationError(f"unknown {what} {name!r}: {hint}")
